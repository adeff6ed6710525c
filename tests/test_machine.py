"""The cores and memory that a process may use, on mock proc and sys folders."""

import os

import pytest

from preheat import machine

MIB = 1 << 20
V1, V2 = "sys/fs/cgroup/cpu", "sys/fs/cgroup"
SIBLINGS = {
    f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 6},{n % 6 + 6}"
    for n in range(12)
}


def v1_quota(group, quota):
    return {f"{group}/cpu.cfs_quota_us": quota, f"{group}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("", {}, 8),
        ("", SIBLINGS, 6),
        ("0::/", {f"{V2}/cpu.max": "max 100000"}, 8),
        ("0::/", {f"{V2}/cpu.max": "250000 100000"}, 2),
        ("0::/", {f"{V2}/cpu.max": "10000 100000"}, 1),
        ("0::/", {f"{V2}/cpu.max": "6400000 100000"}, 8),
        ("0::/a/b", {f"{V2}/a/b/cpu.max": "50 10", f"{V2}/a/cpu.max": "30 10"}, 3),
        ("0::/a", {f"{V2}/b/cpu.max": "10 10"}, 8),
        ("2:cpuset:/b\n1:cpu,cpuacct:/a", v1_quota(f"{V1}/a", "400000"), 4),
        ("2:cpuset:/b\n1:cpu,cpuacct:/a", v1_quota(f"{V1}/b", "400000"), 8),
        ("1:cpu:/docker/a:b", v1_quota(V1, "300000"), 3),
        ("1:cpu:/", v1_quota(V1, "-1"), 8),
    ],
)
def test_usable_cores_are_physical_and_within_limits(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert machine.physical_cores(tmp_path) == cores
    assert machine.logical_cores(tmp_path) == (8 if files is SIBLINGS else cores)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/app",
            {
                "pod/app/memory.max": "max",
                "pod/memory.max": 90 * MIB,
                "pod/memory.current": 50 * MIB,
                "pod/memory.stat": f"anon 1\ninactive_file {10 * MIB}",
            },
        ),
        (
            "4:memory:/docker/hidden\n3:cpu:/",
            {
                "memory/memory.limit_in_bytes": 90 * MIB,
                "memory/memory.usage_in_bytes": 50 * MIB,
                "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {10 * MIB}",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_available_memory_obeys_cgroups(tmp_path, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert machine.available_memory(tmp_path) == 50 * MIB
