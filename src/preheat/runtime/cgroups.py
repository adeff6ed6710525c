"""The limits that Linux's control groups, of either version, put on this process.

In each function, `root` is the folder that holds proc and sys.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def core_quotas(root: Path) -> Iterator[float]:
    for group in _groups(root, "cpu"):
        limit = read(group / "cpu.max").split() or [
            read(group / "cpu.cfs_quota_us"),
            read(group / "cpu.cfs_period_us"),
        ]
        with contextlib.suppress(ValueError):  # "max", or no such file.
            quota, period = map(int, limit)
            if quota > 0 and period > 0:
                yield quota / period


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that can be taken before the machine or any group of this process runs out."""
    import psutil

    return max(0, min([psutil.virtual_memory().available, *_memory_left(root)]))


def _memory_left(root: Path) -> Iterator[int]:
    for group in _groups(root, "memory"):
        used = read(group / "memory.current") or read(group / "memory.usage_in_bytes") or 0
        stat = dict(line.partition(" ")[::2] for line in read(group / "memory.stat").splitlines())
        # Cached files count as used, but give way.
        cached = stat.get("total_inactive_file") or stat.get("inactive_file") or 0
        for limit in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with contextlib.suppress(ValueError):
                yield int(read(group / limit)) - int(used) + int(cached)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors, as the limit of each one binds it."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # A container may be told its group's full name, yet find that group at the top.
        group = PurePosixPath(name.lstrip("/"))
        for ancestor in (group, *group.parents):
            yield root / "sys/fs/cgroup" / (controller if controllers else "") / ancestor


def read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
