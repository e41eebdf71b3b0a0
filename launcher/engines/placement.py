"""Decide which engines run on each GPU, and how they divide its memory."""

import math
import time
from collections import Counter
from dataclasses import dataclass

from rubricd.errors import StartupError
from rubricd.launcher.engines.config import LaunchConfig
from rubricd.launcher.engines.gpus import Gpu, discover_gpus
from rubricd.runtime.engines import Args, EngineSpec, get_flag_value

MEMORY_FLAG = "--gpu-memory-utilization"
# The part of a GPU that must be free, and that engines divide if they share it. An engine without
# MEMORY_FLAG sizes its cache from all of the free memory.
DEFAULT_MEMORY_FRACTION = 0.92
# Activations and CUDA graphs, which count against an engine's fraction.
ACTIVATION_GIB = 3.0
# An engine's CUDA context, which does not.
CONTEXT_GIB = 1.0
# A Qwen3.5-4B sequence holds at least four cache blocks of 18 MiB. vLLM does not start with fewer
# blocks than --max-num-seqs, whose default presumes a whole GPU and a cache above SMALL_CACHE_GIB.
SEQUENCE_GIB = 72 / 1024
SMALL_CACHE_GIB = 8.0
# vLLM reserves sampler memory for --max-num-seqs, which defaults to 1,024 on an H100. The limit
# keeps that within ACTIVATION_GIB for an engine that has part of a GPU.
SHARED_SEQUENCE_COUNT = 256
# The driver frees the memory of a process shortly after it exits.
MEMORY_RELEASE_SECONDS = 3.0


@dataclass(frozen=True)
class Placement:
    engine: EngineSpec
    gpu: Gpu
    memory_fraction: float
    # The flags that keep the engine within that fraction.
    args: Args

    def __str__(self) -> str:
        return f"{self.engine.name} on GPU {self.gpu.index}"


def count_gpus(launch: LaunchConfig) -> int:
    """Returns how many GPUs `launch` would use now. Raises `StartupError`."""
    return len({placement.gpu.index for placement in plan_engines(launch)})


def plan_engines(launch: LaunchConfig) -> list[Placement]:
    """Place the engines on this machine's GPUs. Raises `StartupError`."""
    gpus = discover_gpus(launch.gpus)
    if any(not _is_idle(gpu) and not gpu.process_ids for gpu in gpus):
        time.sleep(MEMORY_RELEASE_SECONDS)
        gpus = discover_gpus(launch.gpus)
    idle_gpus = [gpu for gpu in gpus if _is_idle(gpu)]
    # A process that holds little memory now, such as an offloaded trainer, may need more later.
    unused_gpus = [gpu for gpu in idle_gpus if not gpu.process_ids]
    if not launch.gpus:
        gpus = next(
            (each for each in (unused_gpus, idle_gpus) if _assign_engines(launch, each)), gpus
        )
    placements = place_engines(launch, gpus)
    for gpu in gpus:
        fractions = [placement.memory_fraction for placement in placements if placement.gpu == gpu]
        if (required_gib := sum(fractions) * gpu.total_gib) > gpu.free_gib:
            owners = ", ".join(map(str, gpu.process_ids))
            raise StartupError(
                f"{gpu} is in use{f' by process {owners}' if owners else ''}: the engines need "
                f"{required_gib:.0f} GiB, and {gpu.free_gib:.0f} GiB is free. Stop what "
                f"`nvidia-smi` lists there, choose other GPUs with --gpus, or give each engine a "
                f"smaller {MEMORY_FLAG} in [engines.NAME] args"
            )
    return placements


def place_engines(launch: LaunchConfig, gpus: list[Gpu]) -> list[Placement]:
    """Place the engines on `gpus`, taken to be idle. Raises `StartupError` if they do not fit."""
    if assignment := _assign_engines(launch, gpus):
        return [
            placement
            for gpu, engines in assignment.items()
            for placement in _divide_memory(launch, gpu, engines)
        ]
    requirements = ", ".join(
        f"{engine.name} {_get_required_gib(launch, engine, gpus[0]):.0f} GiB"
        for engine in launch.list_engines()
    )
    fixes = ["use more or larger GPUs"]
    if not launch.quantization:
        fixes.append("add --quantization fp8")
    if len(launch.families) > 1:
        fixes.append("launch one of rever and huatuo")
    raise StartupError(
        f"too little GPU memory: the engines need {requirements}, within "
        f"{DEFAULT_MEMORY_FRACTION:.0%} of {', '.join(map(str, gpus))}. To fix it, "
        + ", or ".join(fixes)
    )


def _is_idle(gpu: Gpu) -> bool:
    return gpu.free_gib >= DEFAULT_MEMORY_FRACTION * gpu.total_gib


def _assign_engines(launch: LaunchConfig, gpus: list[Gpu]) -> dict[Gpu, list[EngineSpec]] | None:
    """Give each GPU a judge, then fit in the engines that have no GPU. None if one does not fit."""
    assignment: dict[Gpu, list[EngineSpec]] = {gpu: [] for gpu in gpus}
    replica_counts = Counter[EngineSpec]()
    judges = [engine for engine in launch.list_engines() if engine.role != "generator"]
    for gpu in sorted(gpus, key=lambda gpu: gpu.total_gib):  # a small GPU has fewer options
        fitting = [judge for judge in judges if _get_spare_gib(launch, gpu, [judge]) >= 0]
        assignment[gpu] = [min(fitting, key=replica_counts.__getitem__)] if fitting else []
        replica_counts.update(assignment[gpu])
    unassigned = [engine for engine in launch.list_engines() if not replica_counts[engine]]
    for engine in sorted(unassigned, key=lambda engine: -engine.weights_gib):
        shared = [(gpu, [*engines, engine]) for gpu, engines in assignment.items()]
        # Where no GPU has room for two engines, a judge gives up a replica.
        exclusive = [
            (gpu, [engine])
            for gpu, engines in assignment.items()
            if len(engines) == 1 and replica_counts[engines[0]] > 1
        ]
        for options in shared, exclusive:
            if options := [option for option in options if _get_spare_gib(launch, *option) >= 0]:
                gpu, engines = max(options, key=lambda option: _get_spare_gib(launch, *option))
                replica_counts.subtract(assignment[gpu])
                replica_counts.update(engines)
                assignment[gpu] = engines
                break
        else:
            return None
    return assignment


def _divide_memory(launch: LaunchConfig, gpu: Gpu, engines: list[EngineSpec]) -> list[Placement]:
    spare_gib = _get_spare_gib(launch, gpu, engines)
    total_weight = sum(e.memory_weight for e in engines if not _get_fixed_fraction(launch, e))
    placements = []
    for engine in engines:
        fraction = _get_fixed_fraction(launch, engine)
        if not fraction and len(engines) > 1:
            share_gib = spare_gib * engine.memory_weight / total_weight
            memory_gib = _get_required_gib(launch, engine, gpu) + share_gib
            fraction = math.floor(1000 * memory_gib / gpu.total_gib) / 1000
        args: Args = (MEMORY_FLAG, str(fraction)) if fraction else ()
        fraction = fraction or DEFAULT_MEMORY_FRACTION
        cache_gib = fraction * gpu.total_gib - _get_weights_gib(launch, engine) - ACTIVATION_GIB
        if engine.has_recurrent_state and (args or cache_gib < SMALL_CACHE_GIB):
            sequence_count = min(max(int(cache_gib / SEQUENCE_GIB) // 8 * 8, 8), 512)
            args += ("--max-num-seqs", str(sequence_count))
        elif len(engines) > 1:
            args += ("--max-num-seqs", str(SHARED_SEQUENCE_COUNT))
        placements.append(Placement(engine, gpu, fraction, args))
    return placements


def _get_spare_gib(launch: LaunchConfig, gpu: Gpu, engines: list[EngineSpec]) -> float:
    """The memory left once each of `engines` has its minimum. Negative if they do not fit."""
    is_fixed = all(_get_fixed_fraction(launch, engine) for engine in engines)
    usable_gib = gpu.total_gib * (1 if is_fixed else DEFAULT_MEMORY_FRACTION)
    required_gib = sum(_get_required_gib(launch, engine, gpu) for engine in engines)
    return usable_gib - CONTEXT_GIB * (len(engines) - 1) - required_gib


def _get_required_gib(launch: LaunchConfig, engine: EngineSpec, gpu: Gpu) -> float:
    if fraction := _get_fixed_fraction(launch, engine):
        return fraction * gpu.total_gib
    return _get_weights_gib(launch, engine) + ACTIVATION_GIB + engine.min_cache_gib


def _get_weights_gib(launch: LaunchConfig, engine: EngineSpec) -> float:
    is_quantized = get_flag_value(launch.get_extra_args(engine), "--quantization")
    return engine.fp8_weights_gib if is_quantized else engine.weights_gib


def _get_fixed_fraction(launch: LaunchConfig, engine: EngineSpec) -> float | None:
    """The user's own MEMORY_FLAG, which replaces the estimates."""
    if (text := get_flag_value(launch.get_extra_args(engine), MEMORY_FLAG)) is None:
        return None
    try:
        if 0 < float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise StartupError(
        f"{MEMORY_FLAG} in [engines.{engine.name}] must be above 0 and at most 1, not {text!r}"
    )
