"""`rubricd doctor`: check everything that a run depends on, and name the fix for what fails."""

import asyncio
import sys
from collections.abc import Iterator
from typing import Any

import click

from rubricd.cli import connection, options
from rubricd.errors import StartupError
from rubricd.launcher.config import ServiceConfig
from rubricd.launcher.local_service import start_backends
from rubricd.runtime import logs
from rubricd.runtime.findings import FAIL, OK, WARN, Finding

_LEVEL_COLORS = {OK: "green", WARN: "yellow", FAIL: "red"}


@click.command()
@options.server_or_service
def doctor(**flags: Any) -> None:
    """Check the backends, the sandbox and the store, or with --server a running frontend."""
    logs.configure_logging(flags["log_level"])
    if connection.should_use_server(flags):
        findings = _check_server(flags)
    else:
        findings = _check_local_service(connection.build_service_config(flags))
    has_failure = False
    for finding in findings:
        level = click.style(f"{finding.level:<4}", fg=_LEVEL_COLORS[finding.level])
        click.echo(f"{level}  {finding.subject}: {finding.text}")
        if finding.fix:
            click.echo(f"      Fix: {finding.fix}")
        has_failure = has_failure or finding.level == FAIL
    sys.exit(1 if has_failure else 0)


def _check_server(flags: options.Flags) -> Iterator[Finding]:
    with connection.create_remote_client(flags) as client:
        info = client.info()
    yield Finding(OK, "frontend", f"rubricd {info.version}, default namespace {info.namespace}")
    if not info.workers:
        yield Finding(
            FAIL, "workers", "none is connected", "start `rubricd worker --queue ENDPOINT`"
        )
    for backend in info.backends:
        subject = backend.role
        if backend.judge_name:
            subject += f" judge {backend.judge_name}" + (" (default)" if backend.is_default else "")
        yield from (Finding(WARN, subject, warning) for warning in backend.warnings)
        if backend.slots:
            text = f"{backend.model} as {backend.name}, {backend.slots} slots"
            yield Finding(OK, subject, text)
        else:
            fix = "run `rubricd doctor` with the workers' flags, where they run"
            yield Finding(FAIL, subject, backend.problem, fix)


def _check_local_service(config: ServiceConfig) -> Iterator[Finding]:
    from rubricd.server.store.sql_store import SqlStore
    from rubricd.workers import health_checks

    try:
        store = SqlStore(config.frontend.store)
        store.close()
        yield Finding(OK, "store", f"{store.name} opens")
    except StartupError as error:
        yield Finding(FAIL, "store", str(error))
    with start_backends(config, should_check=False) as settings:
        yield from asyncio.run(health_checks.run_health_checks(settings))
    if not config.has_backend:
        hints = connection.LOCAL_HINT + connection.SERVER_HINT
        yield Finding(FAIL, "backends", connection.NO_BACKEND_MESSAGE + hints)
