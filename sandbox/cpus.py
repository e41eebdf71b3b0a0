"""Counts the CPUs available to this process."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def count_available_cpus(root: Path = Path("/")) -> int:
    """Returns the size of the affinity mask, or the lowest cgroup quota (rounded up) if less."""
    return min(
        [len(os.sched_getaffinity(0)), *(math.ceil(quota) for quota in _iterate_quotas(root))]
    )


def _iterate_quotas(root: Path) -> Iterator[float]:
    for line in _read_text_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        # Ancestors' quotas apply too, and a container may see its own cgroup as the root.
        for level in (group, *group.parents):
            directory = root / "sys/fs/cgroup" / controllers / level
            if not controllers:
                text = _read_text_or_empty(directory / "cpu.max")
            elif "cpu" in controllers.split(","):
                text = _read_text_or_empty(directory / "cpu.cfs_quota_us") + _read_text_or_empty(
                    directory / "cpu.cfs_period_us"
                )
            else:
                break
            match text.split():
                case [quota, period] if quota.isdigit():  # "max" and "-1" mean no quota
                    yield int(quota) / int(period)


def _read_text_or_empty(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
