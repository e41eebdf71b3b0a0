"""The one definition of each vLLM engine: its checkpoint, its flags and its tuning candidates.

The launcher builds its commands from this, `doctor` quotes it in its fixes, and a test holds the
manifests to it.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

type Args = tuple[str, ...]

VLLM_VERSION = "0.36.0"
REPOSITORIES = {"rever": "OpenRubrics/ReVeR", "huatuo": "FreedomIntelligence/HuatuoGPT-3-Grader-8B"}
FAMILIES = tuple(REPOSITORIES)
# ReVeR's base model. Transformers drops a draft head on load, so fine-tunes are likely to lack it.
DRAFT_HEAD_REPOSITORY = "Qwen/Qwen3.5-4B"

REASONING_ARGS = ("--reasoning-parser", "qwen3")
TOOL_ARGS = ("--enable-auto-tool-choice", "--tool-call-parser", "qwen3_coder")
_REVER_ARGS = (
    *("--dtype", "bfloat16", "--max-model-len", "32768"),
    *REASONING_ARGS,
    "--language-model-only",
)
# Added to every card's flags. None of them changes the numerics.
SERVICE_ARGS = (
    "--enable-prefix-caching",
    "--enable-prompt-tokens-details",  # reports prefix cache hits
    "--disable-uvicorn-access-log",
)
FP8_ARGS = ("--quantization", "fp8")
_FP8_CACHE_ARGS = ("--kv-cache-dtype", "fp8")
_FLAG_ALIASES = {"-q": "--quantization", "--device-memory-utilization": "--gpu-memory-utilization"}


class Candidate(NamedTuple):
    """Flags that `rubricd tune` tries on top of an engine's own."""

    name: str
    args: Args


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    # As in `[engines.NAME]`.
    name: str
    family: str
    # `generator`, `judge` or `grader`.
    role: str
    served_name: str
    # Of the family's repository. Empty for its root.
    subdirectory: str
    card_args: Args
    # Estimates, in GiB: the weights by precision, and the cache for one full context.
    weights_gib: float
    fp8_weights_gib: float
    min_cache_gib: float
    # Its weight in the division of a shared GPU's spare memory.
    memory_weight: int
    # Whether each running sequence holds recurrent state in the cache, as in Qwen3.5.
    has_recurrent_state: bool = False
    candidates: tuple[Candidate, ...] = ()

    def format_served_name(self, revision: str | None, args: Sequence[str] = ()) -> str:
        """The name is part of a judge's identity, so it states what changes the judge's scores.

        A generator's rubrics stay valid at any precision, so its name has only the revision.
        """
        name = f"{self.served_name}@{revision}" if revision else self.served_name
        if has_random_weights(args):
            name += "+random"
        if self.role != "generator":
            if quantization := get_flag_value(args, "--quantization"):
                name += f"+{quantization}"
            if (cache_dtype := get_flag_value(args, "--kv-cache-dtype")) not in (None, "auto"):
                name += f"+kv-{cache_dtype}"
        return name


def build_mtp_args(token_count: int, draft_model: str = DRAFT_HEAD_REPOSITORY) -> Args:
    """Speculative decoding with Qwen3.5's draft head. N-gram drafting corrupts its tool calls."""
    config = {"method": "mtp", "model": draft_model, "num_speculative_tokens": token_count}
    return ("--speculative-config", json.dumps(config))


def _build_batch_args(token_count: int) -> Args:
    return ("--max-num-batched-tokens", str(token_count))


_SPECS = (
    EngineSpec(
        name="rever-judge",
        family="rever",
        role="judge",
        served_name="rever-judge",
        subdirectory="judge-sft",
        card_args=(*_REVER_ARGS, *TOOL_ARGS),
        weights_gib=9,
        fp8_weights_gib=6,
        min_cache_gib=2,
        memory_weight=6,  # judgments are long, so the cache limits the batch size
        has_recurrent_state=True,
        candidates=(
            Candidate("mtp-2", build_mtp_args(2)),
            Candidate("mtp-3", build_mtp_args(3)),
            Candidate("fp8", FP8_ARGS),
            Candidate("fp8+mtp-3", (*FP8_ARGS, *build_mtp_args(3))),
            Candidate("seqs-128", ("--max-num-seqs", "128")),
        ),
    ),
    EngineSpec(
        name="rever-rubric",
        family="rever",
        role="generator",
        served_name="rever-rubric",
        subdirectory="rubric-rl",
        card_args=_REVER_ARGS,
        weights_gib=9,
        fp8_weights_gib=6,
        min_cache_gib=2,
        memory_weight=1,
        has_recurrent_state=True,
    ),
    EngineSpec(
        name="huatuo",
        family="huatuo",
        role="grader",
        served_name="huatuo-grader",
        subdirectory="",
        card_args=(),  # it does not think or call tools, so it needs no parser
        weights_gib=15.5,
        fp8_weights_gib=9,
        min_cache_gib=6,
        memory_weight=1,
        candidates=(
            Candidate("batch-16384", _build_batch_args(16384)),
            Candidate("fp8", FP8_ARGS),
            Candidate("fp8+batch-16384", (*FP8_ARGS, *_build_batch_args(16384))),
            Candidate("fp8+kv-fp8", (*FP8_ARGS, *_FP8_CACHE_ARGS)),
        ),
    ),
)
ENGINES = {spec.name: spec for spec in _SPECS}


def list_engines(families: Collection[str]) -> list[EngineSpec]:
    return [spec for spec in _SPECS if spec.family in families]


def split_flags(args: Sequence[str]) -> list[tuple[str, Args]]:
    """Returns each flag's canonical name with its arguments, the flag itself included."""
    flags: list[tuple[str, Args]] = []
    for argument in args:
        name = argument.partition("=")[0].replace("_", "-")
        if not flags or (name.startswith("-") and name.lstrip("-")[:1].isalpha()):
            flags.append((_FLAG_ALIASES.get(name, name), (argument,)))
        else:
            flags[-1] = (flags[-1][0], (*flags[-1][1], argument))
    return flags


def get_flag_value(args: Sequence[str], flag: str) -> str | None:
    """Returns the last value of `flag`, given as `--flag value` or `--flag=value`."""
    match dict(split_flags(args)).get(flag):
        case (_, value, *_):
            return value
        case (argument,):
            return argument.partition("=")[2]
    return None


def merge_args(base: Sequence[str], overrides: Sequence[str]) -> Args:
    """Returns `base` without the flags that `overrides` sets, followed by `overrides`."""
    overridden = dict(split_flags(overrides))
    kept = (arguments for name, arguments in split_flags(base) if name not in overridden)
    return (*(argument for arguments in kept for argument in arguments), *overrides)


def has_random_weights(args: Sequence[str]) -> bool:
    return get_flag_value(args, "--load-format") == "dummy"
