"""From a worker's backends to a job runner for each role."""

import contextlib
from collections.abc import AsyncIterator, Sequence

from rubricd.errors import StartupError
from rubricd.rubrics.items import GENERATOR, POINTS, TYPED
from rubricd.rubrics.roles import JUDGE_NAME, JUDGE_NAME_RULE, format_role
from rubricd.runtime.settings import BackendConfig, WorkerSettings
from rubricd.sandbox import Sandbox, SandboxUnavailableError
from rubricd.workers.inference.pool import Pool
from rubricd.workers.job_runner import JobRunner
from rubricd.workers.protocols import list_protocol_names, load_protocol_class
from rubricd.workers.protocols.base import ModelProtocol


def get_protocol_class(backend: BackendConfig) -> type[ModelProtocol]:
    flags = ("generator",) if backend.is_generator else ("judge", "grader")
    flags_by_protocol = {name: flag for flag in flags for name in list_protocol_names(flag)}
    if backend.protocol not in flags_by_protocol:
        raise StartupError(
            f"{describe_backend(backend)} has the unknown protocol {backend.protocol!r}; "
            f"the known ones are {', '.join(flags_by_protocol)}"
        )
    return load_protocol_class(flags_by_protocol[backend.protocol], backend.protocol)


def describe_backend(backend: BackendConfig) -> str:
    return "generator" if backend.is_generator else f"judge {backend.name}"


def assign_roles(backends: Sequence[BackendConfig]) -> dict[str, BackendConfig]:
    """Returns the backend of each role. Raises `StartupError` if `backends` conflict."""
    backends_by_role: dict[str, BackendConfig] = {}
    descriptions = [describe_backend(backend) for backend in backends]
    for backend, description in zip(backends, descriptions, strict=True):
        if descriptions.count(description) > 1:
            raise StartupError(
                f"the {description} is defined twice; remove its flag or its table in --config"
            )
        if not JUDGE_NAME.fullmatch(backend.name):
            raise StartupError(f"the name of {description!r} {JUDGE_NAME_RULE}")
        kinds = get_protocol_class(backend).roles
        for kind in backend.default_for or ():
            if kind not in kinds:
                raise StartupError(
                    f"{description} has {kind!r} in default_for, but the {backend.protocol} "
                    f"protocol judges only these rubric kinds: {', '.join(kinds)}"
                )
        for kind in kinds:
            role = GENERATOR if backend.is_generator else format_role(backend.name, kind)
            backends_by_role[role] = backend
    for kind in (TYPED, POINTS):
        if default_judge := _select_default_judge(backends, kind):
            backends_by_role[kind] = default_judge
    return backends_by_role


def _select_default_judge(backends: Sequence[BackendConfig], kind: str) -> BackendConfig | None:
    judges = [backend for backend in backends if kind in get_protocol_class(backend).roles]
    declared = [judge for judge in judges if kind in (judge.default_for or ())]
    if len(declared) > 1:
        names = " and ".join(judge.name for judge in declared)
        raise StartupError(f"the judges {names} each have {kind!r} in default_for; keep one")
    candidates = [judge for judge in judges if judge.default_for is None]
    preferred = [judge for judge in candidates if judge.is_preferred]
    selected = declared or preferred or (candidates if len(candidates) == 1 else [])
    return selected[-1] if selected else None


@contextlib.asynccontextmanager
async def open_job_runners(settings: WorkerSettings) -> AsyncIterator[dict[str, JobRunner]]:
    """Yields the runners by role. No replica has been contacted yet. Raises `StartupError`."""
    backends_by_role = assign_roles(settings.backends)
    runners: dict[str, JobRunner] = {}
    # Backends with the same connection settings share a pool, and so their load and health.
    pools: dict[object, Pool] = {}
    async with contextlib.AsyncExitStack() as stack:
        sandbox = None
        for backend in settings.backends:
            protocol_class = get_protocol_class(backend)
            if protocol_class.needs_sandbox and not sandbox:
                try:
                    sandbox = await stack.enter_async_context(Sandbox())
                except SandboxUnavailableError as error:
                    subject = f"the {backend.protocol} judge"
                    raise StartupError(f"{subject} cannot confine its programs: {error}") from error
            protocol = protocol_class(backend, sandbox if protocol_class.needs_sandbox else None)
            key = (
                frozenset(backend.urls),
                backend.model,
                backend.api_key,
                backend.max_concurrency,
                repr(backend.request),
                # A prompt that the model cannot follow must not eject another judge's replicas.
                protocol.takes_prompt_file and protocol.prompt,
            )
            if key not in pools:
                pools[key] = Pool(backend, settings)
                stack.push_async_callback(pools[key].close)
            for role, role_backend in backends_by_role.items():
                if role_backend is backend:
                    runners[role] = JobRunner(role, backend, protocol, pools[key])
        yield runners
