"""Run `doctor`'s checks around a launch, so that a faulty engine never scores a response."""

import asyncio
import dataclasses
from collections.abc import Sequence

from rubricd.errors import StartupError
from rubricd.launcher.engines.config import LaunchConfig
from rubricd.launcher.engines.fleet import list_backends, print_progress
from rubricd.runtime.findings import FAIL, OK, WARN, Finding
from rubricd.runtime.settings import BackendConfig, WorkerSettings
from rubricd.workers.backends import assign_roles, get_protocol_class
from rubricd.workers.health_checks import run_health_checks


def check_before_launch(launch: LaunchConfig, settings: WorkerSettings) -> None:
    """Raise `StartupError` for what would otherwise stop the workers after the slow launch."""
    backends = [*list_backends(launch).values(), *settings.backends]
    assign_roles(backends)
    if any(get_protocol_class(backend).needs_sandbox for backend in backends):
        for finding in _run_checks((), settings):  # without backends, it checks only the sandbox
            if finding.level != OK:
                raise StartupError(_format_finding(finding))


def check_engines(backends: Sequence[BackendConfig], settings: WorkerSettings) -> None:
    """Print the warnings about `backends`, and raise `StartupError` with their failures."""
    findings = _run_checks(backends, settings)
    for finding in findings:
        if finding.level == WARN and finding.subject != "sandbox":  # none of them needs it
            print_progress(f"Warning: {_format_finding(finding)}")
    if failures := [_format_finding(finding) for finding in findings if finding.level == FAIL]:
        raise StartupError("\n  ".join(["the launched engines failed their checks:", *failures]))


def _run_checks(backends: Sequence[BackendConfig], settings: WorkerSettings) -> list[Finding]:
    return asyncio.run(run_health_checks(dataclasses.replace(settings, backends=tuple(backends))))


def _format_finding(finding: Finding) -> str:
    return f"{finding.subject}: {finding.text}" + (f". Fix: {finding.fix}" if finding.fix else "")
