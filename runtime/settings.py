"""The settings of a frontend and a worker. The command line takes its defaults from here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ProcessSettings:
    # ZeroMQ endpoints: a frontend binds them, and a worker connects to them.
    queue: tuple[str, ...] = ()
    # CURVE: this side's secret key, and the other side's public key.
    queue_secret_key: str | None = field(default=None, repr=False)
    queue_peer_key: str | None = None
    # How long to keep trying a backend, the store or an empty queue before work is `unavailable`.
    retry_seconds: float = 60
    drain_seconds: float = 600
    # HOST:PORT of the plain HTTP port for probes and metrics.
    metrics_listen: str | None = None
    log_level: str = "info"


@dataclass(frozen=True, kw_only=True)
class FrontendSettings(ProcessSettings):
    listen: str = "127.0.0.1:50051"
    # HOST:PORT of the HTTP API, which is off without it.
    http_listen: str | None = None
    # The directory of the reward log, which is off without it, and the cap on its total size.
    reward_log: str | None = None
    reward_log_mib: int = 10240
    store: str | None = field(default=None, repr=False)  # the URL can hold a password
    namespace: str = "default"
    job_timeout: float = 3600
    # The total size of in-flight requests. The frontend needs about three times this in memory.
    queue_mib: int = 64
    token: str | None = field(default=None, repr=False)
    tls_cert: str | None = None
    tls_key: str | None = None
    no_tls: bool = False


@dataclass(frozen=True, kw_only=True)
class BackendConfig:
    """One judge or the rubric generator, from rubricd.toml or from the backend flags."""

    name: str
    protocol: str
    urls: tuple[str, ...]
    is_generator: bool = False
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    # The text of `prompt_file`, which replaces the protocol's own prompt.
    prompt: str | None = field(default=None, repr=False)
    # The rubric kinds for which it takes requests that name no judge. With None, those that no
    # other judge claims, if `is_preferred` or if no other judge can take them.
    default_for: tuple[str, ...] | None = None
    is_preferred: bool = False
    # Concurrent model calls per worker.
    max_concurrency: int | None = None
    # Merged into the body of each model call.
    request: Mapping[str, Any] = field(default_factory=dict)
    rever_prompts: str = "OpenRubrics/ReVeR"


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(ProcessSettings):
    backends: tuple[BackendConfig, ...] = ()
    # Concurrent jobs per role and frontend. None scales with the number of healthy replicas.
    slots: int | None = None
    # 8,192 tokens at 10 a second, which is a third of a full H100's rate for one sequence.
    call_timeout: float = 900

    @property
    def has_backend(self) -> bool:
        return bool(self.backends)
