"""A stand-in for NVML's bindings, with the GPUs that `FakeMachine` describes."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

GIB = 1 << 30


class NVMLError(Exception):
    pass


def _read_machine():
    return json.loads(Path(os.environ["FAKE_MACHINE"], "machine.json").read_text())


def nvmlInit():
    if not _read_machine()["driver_version"]:
        raise NVMLError("Driver Not Loaded")


def nvmlShutdown():
    pass


def nvmlSystemGetDriverVersion():
    return _read_machine()["driver_version"]


def nvmlDeviceGetCount():
    return len(_read_machine()["gpu_gib"])


def nvmlDeviceGetHandleByIndex(index):
    return index


def nvmlDeviceGetName(handle):
    return "Fake GPU"


def nvmlDeviceGetUUID(handle):
    return f"GPU-{handle}{handle}aa-bbbb"


def nvmlDeviceGetMemoryInfo(handle):
    machine = _read_machine()
    total_gib, used_gib = machine["gpu_gib"][handle], machine["used_gib"].get(str(handle), 0.5)
    return SimpleNamespace(total=total_gib * GIB, free=(total_gib - used_gib) * GIB)


def nvmlDeviceGetComputeRunningProcesses(handle):
    return [SimpleNamespace(pid=4242)] if str(handle) in _read_machine()["used_gib"] else []
