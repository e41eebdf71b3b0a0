"""The options that several commands share, and the settings that they fill."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

from rubricd.cli.launch_options import launch_options
from rubricd.launcher.local_model.process import DEFAULT_MODEL
from rubricd.rubrics import limits, validation
from rubricd.rubrics.errors import StatusError
from rubricd.runtime.config_file import ConfigFile, read_config_file
from rubricd.runtime.settings import (
    BackendConfig,
    FrontendSettings,
    ProcessSettings,
    WorkerSettings,
)
from rubricd.workers.protocols import list_protocol_names

Decorator = Callable[[Any], Any]
Flags = Mapping[str, Any]

SECONDS = click.FloatRange(min=0, min_open=True, max=1e7)


class _AddressType(click.types.StringParamType):
    """A string whose environment variable holds several values, separated by commas or spaces."""

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        return rv.replace(",", " ").split()


def option(*names: str, **attributes: Any) -> Decorator:
    """A click option with its RUBRICD_* variable."""
    long_name = next(name for name in names if name.startswith("--")).partition("/")[0]
    variable = "RUBRICD_" + long_name.removeprefix("--").replace("-", "_").upper()
    return click.option(*names, envvar=variable, show_default=True, **attributes)


def combine_options(*decorators: Decorator) -> Decorator:
    def apply_decorators(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


def build_settings[S: ProcessSettings](settings_class: type[S], flags: Flags) -> S:
    names = {field.name for field in dataclasses.fields(settings_class)}
    return settings_class(**{name: flags[name] for name in names if flags.get(name) is not None})


def read_config(flags: Flags) -> ConfigFile:
    return read_config_file(flags["config"]) if flags["config"] else ConfigFile()


def build_worker_settings(flags: Flags, config: ConfigFile) -> WorkerSettings:
    """Each URL flag is shorthand for a backend that is named after its protocol."""
    flag_backends = [
        BackendConfig(
            name=flags[protocol_flag],
            protocol=flags[protocol_flag],
            urls=flags[f"{prefix}_url"],
            is_generator=protocol_flag == "generator",
            model=flags[f"{prefix}_model"],
            api_key=flags["api_key"],
            is_preferred=True,
        )
        for protocol_flag, prefix in (("generator", "rubric"), ("judge",) * 2, ("grader",) * 2)
        if flags[f"{prefix}_url"]
    ]
    backends = tuple(
        dataclasses.replace(backend, rever_prompts=flags["rever_prompts"])
        for backend in (*flag_backends, *config.backends)
    )
    return dataclasses.replace(build_settings(WorkerSettings, flags), backends=backends)


def _make_address_option(name: str, metavar: str, help: str) -> Decorator:
    return option(name, type=_AddressType(), multiple=True, metavar=metavar, help=help)


def _validate_header_value(
    ctx: click.Context, param: click.Parameter, value: str | None
) -> str | None:
    value = value and value.strip()  # a file of secrets usually ends in a newline
    if value and not (value.isascii() and value.isprintable()):
        raise click.BadParameter("must be printable ASCII")
    return value


def check_namespace(ctx: click.Context, param: click.Parameter, name: str | None) -> str | None:
    try:
        validation.check_namespace(name or "")
    except StatusError as error:
        raise click.BadParameter(str(error)) from None
    return name


def _make_log_level_option(default: str) -> Decorator:
    levels = click.Choice(["debug", "info", "warning", "error"], case_sensitive=False)
    return option("--log-level", type=levels, default=default, help="debug logs each request.")


backends = combine_options(
    option("--config", metavar="FILE", help="A TOML file of named judges and engine arguments."),
    _make_address_option("--rubric-url", "URL", "The rubric generator. Repeat it for replicas."),
    _make_address_option("--judge-url", "URL", "The judge. Repeat it for replicas."),
    _make_address_option("--grader-url", "URL", "The Huatuo grader. Repeat it for replicas."),
    *(
        option(f"--{role}-model", metavar="NAME", help=f"Which model, if --{role}-url has several.")
        for role in ("rubric", "judge", "grader")
    ),
    option(
        "--judge",
        type=click.Choice(list_protocol_names("judge")),
        default="rever",
        help="How to ask the model at --judge-url. checklist suits any instruct model.",
    ),
    option(
        "--grader",
        type=click.Choice(list_protocol_names("grader")),
        default="huatuo",
        help="How to ask the model at --grader-url. onepo cuts answers as OnePO's trainer does.",
    ),
    option(
        "--generator",
        type=click.Choice(list_protocol_names("generator")),
        default="rever",
        help="How to ask the model at --rubric-url. plain suits a small one that does not think.",
    ),
    option(
        "--rever-prompts",
        metavar="SOURCE",
        default=BackendConfig.rever_prompts,
        help="A hub repository or directory with ReVeR's prompts, or `builtin` for general models.",
    ),
    option(
        "--api-key",
        metavar="KEY",
        callback=_validate_header_value,
        help="The API key for the URL flags. Prefer the variable.",
    ),
    option(
        "--slots",
        type=click.IntRange(min=1),
        help="Concurrent jobs per worker and role.  [default: scales with healthy replicas]",
    ),
    option(
        "--call-timeout",
        type=SECONDS,
        metavar="SECONDS",
        default=WorkerSettings.call_timeout,
        help="The timeout for one model call.",
    ),
    option(
        "--retry-seconds",
        type=click.FloatRange(min=0),
        metavar="SECONDS",
        default=ProcessSettings.retry_seconds,
        help="How long to retry in an outage before results are unavailable; 600 with --launch.",
    ),
)

store = option(
    "--store",
    metavar="URL",
    help="The rubric store, as an SQLAlchemy URL.  [default: a file in your data directory]",
)

# For commands that start a frontend and workers.
service = combine_options(
    launch_options,
    option(
        "--local",
        is_flag=False,
        flag_value=DEFAULT_MODEL,
        metavar="[MODEL]",
        help=f"Try rubricd with a small model on the CPU, by default {DEFAULT_MODEL}.",
    ),
    backends,
    store,
    option("--workers", type=click.IntRange(0, 256), default=1, help="Worker processes to start."),
    option(
        "--job-timeout",
        type=SECONDS,
        metavar="SECONDS",
        default=FrontendSettings.job_timeout,
        help="The timeout for one judgment or rubric, from when a worker receives it.",
    ),
)

# For long-running processes.
daemon = combine_options(
    _make_address_option(
        "--queue",
        "ENDPOINT",
        "tcp://HOST:PORT or ipc://PATH, that frontends bind and workers connect to.",
    ),
    option("--queue-secret-key", metavar="KEY", help="This side's CURVE key. Prefer the variable."),
    option("--queue-peer-key", metavar="KEY", help="The other side's public CURVE key."),
    option("--metrics-listen", metavar="HOST:PORT", help="Serve /metrics, /healthz and /readyz."),
    option(
        "--drain-seconds",
        type=click.FloatRange(min=0),
        metavar="SECONDS",
        default=ProcessSettings.drain_seconds,
        help="How long in-flight work may continue after SIGTERM.",
    ),
    _make_log_level_option("info"),
)

token = option("--token", metavar="TOKEN", help="The frontend's bearer token. Prefer the variable.")
no_tls = option("--no-tls", is_flag=True, help="Plain gRPC off loopback, under a service mesh.")

# For commands that use a running frontend or else start their own; see `connection.open_client`.
server_or_service = combine_options(
    option(
        "--server", metavar="HOST:PORT", help="A running frontend, or several joined by commas."
    ),
    token,
    option("--tls-ca", metavar="FILE", help="The certificate to trust for --server."),
    option("--tls-name", metavar="NAME", help="The name in its certificate, if not its host's."),
    no_tls,
    service,
    _make_log_level_option("error"),
)

namespace = option(
    "--namespace",
    metavar="NAME",
    callback=check_namespace,
    help="Which set of stored rubrics to use.",
)
timeout = option(
    "--timeout",
    type=SECONDS,
    metavar="SECONDS",
    help="The timeout for each record, including its time in the queue.",
)

judge_name = option(
    "--judge-name", metavar="NAME", help="A named judge.  [default: the rubric kind's default]"
)
thinking = option(
    "--thinking/--no-thinking",
    default=None,
    help="Whether answers follow a </think>.  [default: if the response opens or closes it]",
)

request = combine_options(
    judge_name,
    option("--samples", type=click.IntRange(1, limits.MAX_SAMPLES), help="Judgments per response."),
    thinking,
    namespace,
    timeout,
)
