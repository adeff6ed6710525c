"""The cores and memory that this process may use, within its affinity mask and its cgroups.

Both versions of Linux's cgroups are read. `root` is the folder that holds proc and sys.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def affinity() -> set[int]:
    """The logical CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def logical_cores(root: Path = Path("/")) -> int:
    """Usable cores, counting each hyperthread. This suits compiling, hashing and reading."""
    return _within_quota(len(affinity()), root)


def physical_cores(root: Path = Path("/")) -> int:
    """Usable cores, counting hyperthreads as one. This suits kernels, which fill vector units."""
    if not hasattr(os, "sched_getaffinity"):
        import psutil

        return psutil.cpu_count(logical=False) or 1
    cpus = root / "sys/devices/system/cpu"
    cores = {_read(cpus / f"cpu{n}/topology/thread_siblings_list") or n for n in affinity()}
    return _within_quota(len(cores), root)


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that can be taken before the machine or any cgroup of this process runs out."""
    import psutil

    return max(0, min([psutil.virtual_memory().available, *_memory_left(root)]))


def _within_quota(cores: int, root: Path) -> int:
    # Round down, because one thread too many gets the whole cgroup throttled in mid-kernel.
    return max(1, int(min([cores, *_cpu_quotas(root)])))


def _cpu_quotas(root: Path) -> Iterator[float]:
    for group in _groups(root, "cpu"):
        limit = _read(group / "cpu.max").split() or [
            _read(group / "cpu.cfs_quota_us"),
            _read(group / "cpu.cfs_period_us"),
        ]
        with contextlib.suppress(ValueError):  # "max", or no such file.
            quota, period = map(int, limit)
            if quota > 0 and period > 0:
                yield quota / period


def _memory_left(root: Path) -> Iterator[int]:
    for group in _groups(root, "memory"):
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or 0
        stat = dict(line.partition(" ")[::2] for line in _read(group / "memory.stat").splitlines())
        # The page cache counts as used, but the kernel reclaims it.
        cached = stat.get("total_inactive_file") or stat.get("inactive_file") or 0
        for limit in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with contextlib.suppress(ValueError):
                yield int(_read(group / limit)) - int(used) + int(cached)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups and their ancestors, whose limits all apply."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # A container may be told its group's full name, yet find that group at the top.
        group = PurePosixPath(name.lstrip("/"))
        for ancestor in (group, *group.parents):
            yield root / "sys/fs/cgroup" / (controller if controllers else "") / ancestor


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
