"""How many threads this process can keep busy."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores within the affinity mask and the cgroup quota. `root` holds proc and sys."""
    # Rounded down: a thread too many gets the whole group throttled in the middle of a step.
    return max(1, math.floor(min([_physical_cores(root), *_quotas(root)])))


def _physical_cores(root: Path) -> int:
    """Hyperthreads share their core's vector units, so they count as one."""
    if not hasattr(os, "sched_getaffinity"):
        import psutil

        return psutil.cpu_count(logical=False) or 1
    cpus = root / "sys/devices/system/cpu"
    cores = {
        _read(cpus / f"cpu{number}/topology/thread_siblings_list") or number
        for number in os.sched_getaffinity(0)
    }
    return len(cores)


def _quotas(root: Path) -> Iterator[float]:
    """In cores, from the files of either version of cgroups."""
    for group in _cgroups(root):
        limit = _read(group / "cpu.max").split() or [
            _read(group / "cpu.cfs_quota_us"),
            _read(group / "cpu.cfs_period_us"),
        ]
        with contextlib.suppress(ValueError):  # "max", or no such file.
            quota, period = map(int, limit)
            if quota > 0 and period > 0:
                yield quota / period


def _cgroups(root: Path) -> Iterator[Path]:
    """This process's groups and their ancestors, as the quota of each one binds it."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container may be told its group's full name, yet find that group at the top.
        group = PurePosixPath(name.lstrip("/"))
        for ancestor in (group, *group.parents):
            yield root / "sys/fs/cgroup" / ("cpu" if controllers else "") / ancestor


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
