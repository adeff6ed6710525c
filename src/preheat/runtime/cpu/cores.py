"""How many threads this process can keep busy."""

from __future__ import annotations

import math
import os
from pathlib import Path

from preheat.runtime import cgroups


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores within the affinity mask and the cgroup quota. `root` holds proc and sys."""
    # Rounded down: a thread too many gets the whole group throttled in the middle of a step.
    return max(1, math.floor(min([_physical_cores(root), *cgroups.core_quotas(root)])))


def _physical_cores(root: Path) -> int:
    """Hyperthreads share their core's vector units, so they count as one."""
    if not hasattr(os, "sched_getaffinity"):
        import psutil

        return psutil.cpu_count(logical=False) or 1
    cpus = root / "sys/devices/system/cpu"
    cores = {
        cgroups.read(cpus / f"cpu{number}/topology/thread_siblings_list") or number
        for number in os.sched_getaffinity(0)
    }
    return len(cores)
