"""Find this machine's NVIDIA GPUs through NVML, which needs only the driver."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rubricd.errors import StartupError

GIB = 1 << 30
_NO_GPU_FIX = (
    "Run it where `nvidia-smi` lists a GPU (in Docker, with --gpus all), name running servers with "
    "--judge-url or --grader-url, or try rubricd on the CPU with --local"
)


@dataclass(frozen=True, kw_only=True)
class Gpu:
    # As `nvidia-smi` numbers it.
    index: int
    name: str
    total_gib: float
    free_gib: float
    uuid: str = ""
    process_ids: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name}, {self.total_gib:.0f} GiB)"


def discover_gpus(indexes: Sequence[int]) -> list[Gpu]:
    """Returns the visible GPUs at `indexes`, or all of them if it is empty."""
    with _open_nvml() as nvml:
        gpus = [_read_gpu(nvml, index) for index in range(nvml.nvmlDeviceGetCount())]
    if not gpus:
        raise StartupError(f"--launch found no NVIDIA GPU. {_NO_GPU_FIX}")
    return _select_gpus(gpus, indexes)


def assume_gpus(indexes: Sequence[int]) -> list[Gpu]:
    """Returns idle 80 GB GPUs in place of those of `discover_gpus`, for a dry run."""
    visible_indexes = [int(name) for name in _list_visible_devices() or () if name.isdecimal()]
    gpus = [
        Gpu(index=index, name="assumed", total_gib=79.6, free_gib=79.6)
        for index in dict.fromkeys(visible_indexes or indexes or [0])
    ]
    return _select_by_index(gpus, indexes) if visible_indexes else gpus


def read_driver_version() -> str:
    with _open_nvml() as nvml:
        return str(nvml.nvmlSystemGetDriverVersion())


@contextlib.contextmanager
def _open_nvml() -> Iterator[Any]:
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise StartupError(f"--launch found no NVIDIA GPU ({error}). {_NO_GPU_FIX}") from error


def _read_gpu(nvml: Any, index: int) -> Gpu:
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    except nvml.NVMLError as error:
        raise StartupError(
            f"--launch cannot query GPU {index} ({error}). It needs `nvidia-smi` to report every "
            "GPU's memory. Run it in a container without that GPU, or start vLLM yourself with "
            "the commands that --dry-run prints"
        ) from error
    processes = []
    with contextlib.suppress(nvml.NVMLError):  # a container may not be allowed to list them
        processes = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
    return Gpu(
        index=index,
        name=nvml.nvmlDeviceGetName(handle),
        total_gib=memory.total / GIB,
        free_gib=memory.free / GIB,
        uuid=nvml.nvmlDeviceGetUUID(handle),
        process_ids=tuple(process.pid for process in processes),
    )


def _list_visible_devices() -> list[str] | None:
    value = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if value is None else [name.strip() for name in value.split(",")]


def _select_gpus(gpus: list[Gpu], indexes: Sequence[int]) -> list[Gpu]:
    if (names := _list_visible_devices()) is None:
        return _select_by_index(gpus, indexes)
    visible_gpus: list[Gpu] = []
    for name in names:
        is_uuid = name.startswith("GPU-")
        matches = [g for g in gpus if name == str(g.index) or (is_uuid and g.uuid.startswith(name))]
        if len(matches) != 1 or matches[0] in visible_gpus:
            break  # CUDA ignores everything from the first invalid entry
        visible_gpus += matches
    if not visible_gpus:
        raise StartupError(
            f"CUDA_VISIBLE_DEVICES={','.join(names)!r} selects none of this machine's {len(gpus)} "
            "GPUs. Unset it, or set it to indexes or UUIDs of whole GPUs from `nvidia-smi -L`"
        )
    return _select_by_index(visible_gpus, indexes)


def _select_by_index(gpus: list[Gpu], indexes: Sequence[int]) -> list[Gpu]:
    if indexes and max(indexes) >= len(gpus):
        names = _list_visible_devices()
        scope = f"CUDA_VISIBLE_DEVICES={','.join(names)}" if names else "this machine"
        raise StartupError(
            f"--gpus names GPU {max(indexes)}, but it counts from 0 within {scope}, which has "
            f"{len(gpus)}. Use indexes up to {len(gpus) - 1}"
        )
    return [gpus[index] for index in indexes] or gpus
