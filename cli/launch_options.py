"""The options that start vLLM engines, and the `LaunchConfig` that they fill."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import click
from click.core import ParameterSource

from rubricd.errors import StartupError
from rubricd.launcher.engines.config import LaunchConfig
from rubricd.runtime.config_file import ConfigFile, read_config_file
from rubricd.runtime.engines import FAMILIES, VLLM_VERSION, list_engines

# For each role, the flag that names running servers. The role itself is its protocol's flag.
_URL_FLAGS = {"generator": "rubric_url", "judge": "judge_url", "grader": "grader_url"}


def _parse_families(
    ctx: click.Context, param: click.Parameter, values: tuple[str, ...]
) -> tuple[str, ...]:
    names = [name for value in values for name in value.lower().replace(",", " ").split()]
    for name in names:
        if name not in FAMILIES:
            raise click.BadParameter(f"{name!r} is not one of {', '.join(FAMILIES)}")
    return tuple(family for family in FAMILIES if family in names)


def _parse_gpus(ctx: click.Context, param: click.Parameter, value: str | None) -> tuple[int, ...]:
    if value is None:
        return ()
    texts = value.replace(",", " ").split()
    indexes = tuple(int(text) for text in texts if text.isdecimal() and len(text) < 5)
    if not texts or len(set(indexes)) < len(texts):
        raise click.BadParameter(f"must be distinct GPU indexes, such as 0,1, not {value!r}")
    return indexes


def _parse_checkpoints(
    ctx: click.Context, param: click.Parameter, values: tuple[str, ...]
) -> dict[str, str]:
    checkpoints = {}
    for value in values:
        family, _, source = value.partition("=")
        if family not in FAMILIES or not source:
            raise click.BadParameter(f"must be rever=SOURCE or huatuo=SOURCE, not {value!r}")
        checkpoints[family] = source
    return checkpoints


_OPTIONS: dict[str, dict[str, Any]] = {
    "launch": {
        "multiple": True,
        "metavar": "|".join(FAMILIES),
        "callback": _parse_families,
        "help": "Download these models and run them on this machine's GPUs. Repeatable.",
    },
    "gpus": {
        "metavar": "0,1",
        "callback": _parse_gpus,
        "help": "The GPUs for --launch, counted within CUDA_VISIBLE_DEVICES.  [default: all idle]",
    },
    "quantization": {
        "type": click.Choice(["fp8"]),
        "help": "Quantize the launched models. It changes rewards: check with `rubricd compare`.",
    },
    "checkpoint": {
        "multiple": True,
        "metavar": "FAMILY=SOURCE",
        "callback": _parse_checkpoints,
        "help": "For --launch: a directory, REPOSITORY[@REVISION] or @REVISION. Repeatable.",
    },
    "vllm": {
        "metavar": "PATH",
        "help": f"The `vllm` executable for --launch.  [default: installs vLLM {VLLM_VERSION}]",
    },
    "dry_run": {"is_flag": True, "help": "Print the commands that --launch would run, and exit."},
}


def launch_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options. With --dry-run, `command` does not run, so it touches no file."""

    @functools.wraps(command)
    def run_command(**flags: Any) -> None:
        _check_flags(flags)
        if not flags["dry_run"]:
            return command(**flags)
        from rubricd.launcher.engines.command import format_dry_run

        config_file = read_config_file(flags["config"]) if flags["config"] else ConfigFile()
        launch = build_launch_config(flags, config_file)
        assert launch
        click.echo("\n".join(format_dry_run(launch)))

    decorated: Callable[..., None] = run_command
    for name, attributes in reversed(_OPTIONS.items()):
        option = click.option(_format_flag(name), envvar=f"RUBRICD_{name.upper()}", **attributes)
        decorated = option(decorated)
    return decorated


def build_launch_config(flags: Mapping[str, Any], config_file: ConfigFile) -> LaunchConfig | None:
    if not flags["launch"]:
        return None
    for engine in list_engines(flags["launch"]):
        if flags[url_flag := _URL_FLAGS[engine.role]]:
            raise StartupError(
                f"--launch {engine.family} and {_format_flag(url_flag)} are both given; "
                "use one or the other"
            )
    return LaunchConfig(
        families=flags["launch"],
        gpus=flags["gpus"],
        quantization=flags["quantization"],
        engine_args=config_file.engine_args,
        vllm=flags["vllm"],
        checkpoints=flags["checkpoint"],
        protocols={role: flags[role] for role in _URL_FLAGS},
        rever_prompts=None if has_default_value("rever_prompts") else flags["rever_prompts"],
    )


def has_default_value(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is ParameterSource.DEFAULT


def _check_flags(flags: Mapping[str, Any]) -> None:
    """Refuse flags that would have no effect. A variable may be set for other commands."""
    get_source = click.get_current_context().get_parameter_source
    for name in _OPTIONS:
        is_explicit = name == "dry_run" or get_source(name) is ParameterSource.COMMANDLINE
        if flags[name] and is_explicit and not flags["launch"]:
            raise StartupError(f"{_format_flag(name)} needs --launch {' or '.join(FAMILIES)}")
    for family in flags["checkpoint"]:
        if (
            family not in flags["launch"]
            and get_source("checkpoint") is ParameterSource.COMMANDLINE
        ):
            raise StartupError(f"--checkpoint {family}=SOURCE needs --launch {family}")


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
