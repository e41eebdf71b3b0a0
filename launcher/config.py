"""What the launcher starts on this machine."""

from dataclasses import dataclass

from rubricd.errors import StartupError
from rubricd.launcher.engines.config import LaunchConfig
from rubricd.runtime.settings import FrontendSettings, WorkerSettings


@dataclass(frozen=True, kw_only=True)
class ServiceConfig:
    frontend: FrontendSettings
    worker: WorkerSettings
    # No worker is started unless `has_backend` is true.
    worker_count: int = 1
    # A hub repository or a directory with the model to run on the CPU, as the workers' backend.
    local_model: str | None = None
    # The vLLM engines to run on the GPUs, as backends beside those of `worker`.
    launch: LaunchConfig | None = None

    def __post_init__(self) -> None:
        if self.launch and self.local_model:
            raise StartupError("--launch and --local are both given; use one or the other")

    @property
    def has_backend(self) -> bool:
        return bool(self.local_model or self.launch) or self.worker.has_backend
