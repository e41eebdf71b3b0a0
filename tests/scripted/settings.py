"""Settings of a scripted server."""

from dataclasses import dataclass, field

DIALECTS = ("0.33", "0.18", "sglang")


@dataclass
class Model:
    """One entry of /v1/models."""

    id: str = "scripted"
    root: str = "/models/scripted"
    max_model_len: int = 32768
    owned_by: str | None = None  # None: the dialect's default


@dataclass
class Settings:
    dialect: str = "0.33"
    models: list[Model] = field(default_factory=lambda: [Model()])
    port: int = 0  # 0: any free port
    api_key: str | None = None
    record: bool = True
    delay: float = 0  # seconds added to every call
    # False: as if started without --reasoning-parser, or without --tool-call-parser.
    reasoning_parser: bool = True
    tool_parser: bool = True
    # False: a request with a regex gets a 400. Scripted text is not validated against the regex.
    constraints: bool = True
    # False: return_token_ids is ignored, as it is by older SGLang and by most other servers.
    token_ids: bool = True
    # False: /detokenize is a 404, as behind most gateways.
    detokenize: bool = True
    # Calls beyond `capacity` concurrent calls get a 503 with Retry-After set to `retry_after`.
    capacity: int | None = None
    retry_after: str | None = None
    # True: a hosted API. It rejects fields that OpenAI's API lacks, lists its models without
    # their root or length, and has no endpoint outside /v1. Its model does not think.
    hosted: bool = False
    # Standard fields that get a 400, as `max_tokens` does from OpenAI's reasoning models.
    unsupported_fields: tuple[str, ...] = ()
    # An HTTP status for /v1/models to answer with, in place of the list.
    models_status: int | None = None
    # If set, a request whose URL has another query gets a 404.
    query: str | None = None
    # A fault injected into every call, overriding the script: nonsense, empty, abort or zero.
    fault: str | None = None

    def __post_init__(self):
        if self.dialect not in DIALECTS:
            raise ValueError(f"dialect must be one of {DIALECTS}, got {self.dialect!r}")

    @property
    def is_vllm(self):
        return self.dialect != "sglang"
