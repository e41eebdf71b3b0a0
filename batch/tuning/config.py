"""The settings of `rubricd tune`."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rubricd.batch.config import RequestConfig
from rubricd.batch.dataset.config import DatasetConfig
from rubricd.client import Client
from rubricd.rubrics.items import POINTS, TYPED
from rubricd.runtime.engines import Args, EngineSpec

type Objective = Literal["step", "throughput"]
# Starts the engine with these extra arguments, and stops it when the block ends. Raises
# `StartupError` if it does not start.
type ClientOpener = Callable[[Args], AbstractContextManager[Client]]

DEFAULT_STEP_SIZE = 64


class FamilyDefaults(NamedTuple):
    rubric_kind: str
    objective: Objective
    response_count: int
    # An estimate for an 80 GB GPU, which the first trial replaces with a measurement.
    seconds_per_response: float


FAMILY_DEFAULTS = {
    "rever": FamilyDefaults(TYPED, "step", 1024, 0.7),  # bound by its longest judgment
    "huatuo": FamilyDefaults(POINTS, "throughput", 4096, 0.06),  # bound by prefill
}


@dataclass(frozen=True, kw_only=True)
class TuningConfig:
    input_path: str
    # The TOML file that gets the winner.
    output_path: str
    # The TOML file that `base_args` come from, if any.
    config_path: str | None = None
    engine: EngineSpec
    # The user's own arguments for the engine, which every trial has.
    base_args: Args = ()
    objective: Objective
    step_size: int = DEFAULT_STEP_SIZE
    gpu_count: int = 1
    # What else affects timings or rewards, by description. Trials resume only if it is unchanged.
    service_settings: Mapping[str, object] = field(default_factory=dict)
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    request: RequestConfig = field(default_factory=RequestConfig)
    overwrite: bool = False

    @property
    def defaults(self) -> FamilyDefaults:
        return FAMILY_DEFAULTS[self.engine.family]
