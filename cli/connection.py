"""Choose between a running frontend (`--server`) and a service that the command starts itself."""

import contextlib
import dataclasses
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import click
from click.core import ParameterSource

from rubricd.batch.progress import print_status
from rubricd.cli.launch_options import build_launch_config, has_default_value
from rubricd.cli.options import Flags, build_settings, build_worker_settings, read_config
from rubricd.client import Client, ServiceError
from rubricd.environment import parse_boolean
from rubricd.errors import StartupError
from rubricd.launcher.config import ServiceConfig
from rubricd.launcher.local_model.process import DEFAULT_MODEL
from rubricd.launcher.local_service import start_private_service
from rubricd.runtime.settings import FrontendSettings

NO_BACKEND_MESSAGE = """no backend is named. Use one of these:
  --rubric-url URL --judge-url URL    ReVeR's generator and judge, on vLLM
  --grader-url URL                    HuatuoGPT-3-Grader, for rubrics with points
  --judge checklist --judge-url URL   any instruct model that gives logprobs
  --config rubricd.toml               named judges, on any chat model or hosted API"""
LOCAL_HINT = """
  --launch rever, --launch huatuo     start those models on this machine's GPUs
  --local                             a small model on this machine, to try rubricd"""
SERVER_HINT = "\n  --server HOST:PORT                  a running `rubricd serve`"

# An engine takes minutes to restart, and its jobs should wait for it.
LAUNCH_RETRY_SECONDS = 600.0

_BACKEND_FLAGS = ("launch", "local", "rubric_url", "judge_url", "grader_url", "config")
# The flags that configure a private service, and that a running frontend would ignore.
_SERVICE_FLAGS = (
    *_BACKEND_FLAGS,
    *("store", "workers", "job_timeout", "slots", "call_timeout", "api_key"),
    *("judge", "grader", "generator", "rever_prompts"),
    *("rubric_model", "judge_model", "grader_model"),
)


def build_service_config(flags: Flags) -> ServiceConfig:
    config_file = read_config(flags)
    launch = build_launch_config(flags, config_file)
    if launch and has_default_value("retry_seconds"):
        flags = {**flags, "retry_seconds": LAUNCH_RETRY_SECONDS}
    frontend = build_settings(FrontendSettings, flags)
    local_model = _get_local_model(flags)
    if local_model and not flags["namespace"]:
        model_name = re.sub(r"[^\w.-]", "-", Path(local_model).name)[:100]
        frontend = dataclasses.replace(frontend, namespace=f"local-{model_name}")
    return ServiceConfig(
        frontend=frontend,
        worker=build_worker_settings(flags, config_file),
        worker_count=flags["workers"],
        local_model=local_model,
        launch=launch,
    )


def should_use_server(flags: Flags, needs_backend: bool = True) -> bool:
    """Whether to use --server rather than a private service. Flags override variables.

    Variables alone conflict only if each alternative has all that the command needs.
    """
    if not flags["server"]:
        return False
    get_source = click.get_current_context().get_parameter_source
    values = {**flags, "local": _get_local_model(flags)}
    explicit_flags = [
        name
        for name in _SERVICE_FLAGS
        if values[name] and get_source(name) is ParameterSource.COMMANDLINE
    ]
    if get_source("server") is ParameterSource.COMMANDLINE:
        if explicit_flags:
            raise _make_conflict_error("--server", explicit_flags[0])
        return True
    sufficient_flags = _BACKEND_FLAGS if needs_backend else (*_BACKEND_FLAGS, "store")
    alternatives = [name for name in sufficient_flags if values[name]]
    if explicit_flags and not alternatives:
        raise _make_conflict_error("RUBRICD_SERVER", explicit_flags[0])
    if alternatives and not explicit_flags:
        raise StartupError(
            f"RUBRICD_SERVER and RUBRICD_{alternatives[0].upper()} are both set; "
            "unset one, or give one on the command line"
        )
    return not explicit_flags


def create_remote_client(flags: Flags) -> Client:
    try:
        return Client(
            flags["server"],
            token=flags["token"],
            tls_ca=flags["tls_ca"],
            tls_name=flags["tls_name"],
            no_tls=flags["no_tls"],
            reconnect_seconds=flags["retry_seconds"],
        )
    except ValueError as error:
        raise StartupError(str(error)) from error


@contextlib.contextmanager
def open_client(flags: Flags, needs_backend: bool = True) -> Iterator[Client]:
    """Yields a client of --server, or else of a private service that runs until the block ends.

    With `needs_backend`, prints the backends' warnings before the block and any new ones after it.
    Without it, a private service has no workers, and --local only selects the default namespace.
    """
    with _connect_client(flags, needs_backend) as client:
        printed_warnings: set[str] = set()
        if needs_backend:
            _print_new_warnings(client, printed_warnings)
        try:
            yield client
        finally:
            # An interrupted command does not wait for the frontend.
            if needs_backend and not isinstance(sys.exception(), KeyboardInterrupt | SystemExit):
                _print_new_warnings(client, printed_warnings)


@contextlib.contextmanager
def _connect_client(flags: Flags, needs_backend: bool) -> Iterator[Client]:
    if should_use_server(flags, needs_backend):
        with create_remote_client(flags) as client:
            client.info()  # fail now, and not once for each record
            yield client
        return
    config = build_service_config(flags)
    if not needs_backend:
        config = dataclasses.replace(config, worker_count=0, local_model=None, launch=None)
    elif not config.has_backend:
        raise StartupError(NO_BACKEND_MESSAGE + LOCAL_HINT + SERVER_HINT)
    elif not config.worker_count:
        raise StartupError("--workers must be at least 1")
    with start_private_service(config) as client:
        yield client


def _get_local_model(flags: Flags) -> str | None:
    """The value of --local is a model, or a boolean as in RUBRICD_LOCAL=1."""
    value: str = flags["local"] or "0"
    is_enabled = parse_boolean(value)
    if is_enabled is None:
        return value
    return DEFAULT_MODEL if is_enabled else None


def _make_conflict_error(server_setting: str, flag_name: str) -> StartupError:
    flag = "--" + flag_name.replace("_", "-")
    return StartupError(f"{server_setting} and {flag} are both given; use one or the other")


def _print_new_warnings(client: Client, printed_warnings: set[str]) -> None:
    with contextlib.suppress(ServiceError):  # the results report a frontend that is down
        for backend in client.info().backends:
            for warning in backend.warnings:
                if warning not in printed_warnings:
                    printed_warnings.add(warning)
                    print_status(f"Warning: {warning}")
