"""The checks of `rubricd doctor` on what a worker needs: prompts, sandbox and each replica."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from rubricd.errors import StartupError
from rubricd.runtime.findings import FAIL, OK, WARN, Finding
from rubricd.runtime.settings import BackendConfig, WorkerSettings
from rubricd.sandbox import Sandbox, SandboxUnavailableError
from rubricd.workers.backends import assign_roles, describe_backend, get_protocol_class
from rubricd.workers.inference.errors import BackendError, MisconfiguredBackendError
from rubricd.workers.inference.pool import Pool
from rubricd.workers.inference.replica import Replica
from rubricd.workers.protocols.base import ModelProtocol
from rubricd.workers.protocols.control import check_control_tasks
from rubricd.workers.protocols.replica_checks import CHECK_TIMEOUT, CheckResult


async def run_health_checks(settings: WorkerSettings) -> list[Finding]:
    backends = settings.backends
    assign_roles(backends)
    protocol_classes = [get_protocol_class(backend) for backend in backends]
    findings = [await _check_sandbox(any(cls.needs_sandbox for cls in protocol_classes))]
    for backend, protocol_class in zip(backends, protocol_classes, strict=True):
        findings += protocol_class.check_settings(backend)
    for report in await asyncio.gather(
        *(_check_backend(backend, settings) for backend in backends)
    ):
        findings += report
    return list(dict.fromkeys(findings))  # two protocols may check the same prompts


async def _check_sandbox(is_required: bool) -> Finding:
    level = FAIL if is_required else WARN
    try:
        async with Sandbox() as sandbox:
            reply = await sandbox.run("len(response.split())", {"response": "one two"})
            layers = ", ".join(sandbox.layers)
    except SandboxUnavailableError as error:
        return Finding(level, "sandbox", f"a judge that runs programs cannot start here: {error}")
    if reply.result != "2":
        return Finding(level, "sandbox", f"a word count failed under {layers}: {reply.error}")
    return Finding(OK, "sandbox", f"a program ran under {layers}")


async def _check_backend(backend: BackendConfig, settings: WorkerSettings) -> list[Finding]:
    pool, protocol_class = Pool(backend, settings), get_protocol_class(backend)
    protocol, findings = None, []

    async def collect_findings(replica: Replica) -> list[Finding]:
        subject = f"{describe_backend(backend)} {replica.name}"
        results = _check_replica(protocol_class, protocol, replica, pool)
        return [Finding(level, subject, text, fix) async for level, text, fix in results]

    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(pool.close)
        try:
            needs_sandbox = protocol_class.needs_sandbox
            sandbox = await stack.enter_async_context(Sandbox()) if needs_sandbox else None
            protocol = protocol_class(backend, sandbox)
        except SandboxUnavailableError:  # `_check_sandbox` reports it
            pass
        except StartupError as error:
            if not any(item.level == FAIL for item in protocol_class.check_settings(backend)):
                findings.append(Finding(FAIL, describe_backend(backend), str(error)))
        await pool.refresh()
        reports = await asyncio.gather(*map(collect_findings, pool.replicas))
        return findings + [finding for report in reports for finding in report]


async def _check_replica(
    protocol_class: type[ModelProtocol],
    protocol: ModelProtocol | None,
    replica: Replica,
    pool: Pool,
) -> AsyncIterator[CheckResult]:
    """`protocol` is None if its configuration is invalid."""
    if replica.problem:
        names_fix = isinstance(replica.problem, MisconfiguredBackendError)
        fix = "" if names_fix else "start the server, or correct its URL"
        yield CheckResult(FAIL, str(replica.problem), fix)
        return
    (name, root), length = replica.identity, replica.context_length
    yield CheckResult(
        OK, f"serves {name} (root {root or 'unknown'}), context length {length or 'unknown'}"
    )
    if replica not in pool.healthy:
        fix = "serve one model with one `--max-model-len` on all replicas"
        yield CheckResult(FAIL, pool.describe_exclusion(replica), fix)
    if 0 < length < (required := protocol_class.min_context_tokens):
        yield CheckResult(
            WARN, "long texts will not fit", f"serve with `--max-model-len {required}`"
        )
    try:
        async for result in protocol_class.check_replica(replica):
            yield result
        if protocol:
            async for result in check_control_tasks(protocol, pool, replica):
                yield result
    except BackendError as error:
        yield CheckResult(FAIL, str(error), "see the server's log")
    except TimeoutError:
        text = f"no answer to a short question in {CHECK_TIMEOUT} s"
        yield CheckResult(FAIL, text, "see the server's log")
