"""Which engines `--launch` starts, and from what."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rubricd.errors import StartupError
from rubricd.runtime import engines
from rubricd.runtime.engines import Args, EngineSpec

# Workers find an engine through these, and they keep it closed to other users.
_RESERVED_FLAGS = ("--host", "--port", "--uds", "--api-key", "--model", "--served-model-name")


@dataclass(frozen=True, kw_only=True)
class LaunchConfig:
    # From `runtime.engines.FAMILIES`.
    families: tuple[str, ...]
    # Indexes into the GPUs that CUDA_VISIBLE_DEVICES leaves. Empty selects every idle one.
    gpus: tuple[int, ...] = ()
    quantization: str | None = None
    # Added to `vllm serve`, by engine name.
    engine_args: Mapping[str, Args] = field(default_factory=dict)
    # The `vllm` executable. None installs the pinned version.
    vllm: str | None = None
    # By family: a directory, or a hub repository with an optional @REVISION.
    checkpoints: Mapping[str, str] = field(default_factory=dict)
    # By role, the protocol to use in place of the family's own, such as `onepo` for the grader.
    protocols: Mapping[str, str] = field(default_factory=dict)
    # None uses the checkpoint's own.
    rever_prompts: str | None = None

    def __post_init__(self) -> None:
        for name, args in self.engine_args.items():
            for flag, _ in engines.split_flags(args):
                if flag in _RESERVED_FLAGS:
                    raise StartupError(f"remove {flag} from [engines.{name}]: --launch sets it")
                if not flag.startswith("-") or " " in flag:
                    raise StartupError(
                        f"[engines.{name}] args must have each flag and each value as a separate "
                        f'string, as in ["--quantization", "fp8"], not {flag!r}'
                    )

    def list_engines(self) -> list[EngineSpec]:
        return engines.list_engines(self.families)

    def get_extra_args(self, engine: EngineSpec) -> Args:
        """The user's flags for `engine`. --quantization overrides the configuration file."""
        overrides = ("--quantization", self.quantization) if self.quantization else ()
        return engines.merge_args(self.engine_args.get(engine.name, ()), overrides)
