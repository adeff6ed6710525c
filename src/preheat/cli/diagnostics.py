"""The checks of `preheat doctor`. They report the problems that they find, and do not raise."""

from __future__ import annotations

import os
import platform
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import preheat
from preheat import errors, machine
from preheat.api.providers import CPU, local_gpu_providers
from preheat.cache import Store
from preheat.cli.display import format_bytes
from preheat.cli.self_test import failure_of
from preheat.dtypes import DType
from preheat.options import forced_target
from preheat.runtime import gpu as gpu_runtime
from preheat.runtime.gpu.discovery import open_driver

_PACKAGES = "numpy", "onnx", "llvmlite", "triton", "triton-windows", "cuda-bindings"
_RIVALS = {
    "triton": r"(pytorch-)?triton(-windows|-rocm|-xpu|-nightly)?",
    "nvidia.nccl": r"nvidia-nccl-cu[0-9]+",
    "onnx": r"onnx(-weekly)?",
    "onnxruntime": r"onnxruntime(-gpu|-rocm|-migraphx|-directml|-openvino|-training)?",
}
"""Distributions that install the same module, and so overwrite each other's files."""
_LEAST_MEMORY = 512 << 20
_LEAST_DISK = 256 << 20


@dataclass
class Problem:
    what: str
    remedy: str
    is_fatal: bool = False
    """Whether it breaks something that was asked for."""


@dataclass
class DeviceStatus:
    provider: str
    device_id: int
    name: str
    target: str
    supports: dict[str, object]
    works: bool = False


@dataclass
class Diagnosis:
    preheat: str = preheat.__version__
    system: str = f"Python {platform.python_version()} on {platform.platform()}"
    packages: dict[str, str] = field(default_factory=dict)
    driver: str | None = None
    memory_bytes: int = 0
    cache: dict[str, object] = field(default_factory=dict)
    devices: list[DeviceStatus] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    @property
    def is_healthy(self) -> bool:
        return any(x.works for x in self.devices) and not any(x.is_fatal for x in self.problems)


def examine(*, cpu: bool, gpu: bool, needs_gpu: bool) -> Diagnosis:
    report = Diagnosis(memory_bytes=machine.available_memory())
    if report.memory_bytes < _LEAST_MEMORY:
        what = f"Only {format_bytes(report.memory_bytes)} of memory is free for compiling."
        report.problems.append(Problem(what, "preheat build MODEL  # on a larger machine"))
    report.problems += _packages(report)
    report.problems += _cache(report)
    if gpu:
        report.problems += _gpus(report, needs_gpu or forced_target(gpu=True) is not None)
    if cpu:
        report.problems += _cpu(report)
    return report


def _packages(report: Diagnosis) -> Iterator[Problem]:
    installed: dict[str, metadata.Distribution] = {}
    for found in metadata.distributions():
        installed.setdefault(re.sub(r"[_.]", "-", str(found.name).lower()), found)
    report.packages = {name: installed[name].version for name in _PACKAGES if name in installed}
    for module, pattern in _RIVALS.items():
        if len(rivals := sorted(name for name in installed if re.fullmatch(pattern, name))) > 1:
            kept = _pinned_by(installed.get("torch"), pattern) or rivals[-1]
            yield Problem(
                f"{' and '.join(rivals)} each install `{module}`, over each other's files.",
                f"pip uninstall -y {' '.join(rivals)} && pip install {kept}",
            )


def _pinned_by(distribution: metadata.Distribution | None, pattern: str) -> str | None:
    """Its requirement `NAME==VERSION` whose name matches, if it has one."""
    requirements = distribution.requires or () if distribution else ()
    pins = (re.match(rf"{pattern}==[\w.+]+", requirement) for requirement in requirements)
    return next((pin[0] for pin in pins if pin), None)


def _cache(report: Diagnosis) -> Iterator[Problem]:
    try:
        store = Store.open()
    except errors.InvalidArgument as error:
        yield Problem(str(error), _unset("PREHEAT_CACHE_SIZE"), is_fatal=True)
        return
    used = sum(entry.size for entry in store.entries())
    report.cache = {"folder": str(store.folder), "used_bytes": used, "limit_bytes": store.capacity}
    if not store.capacity:
        return
    elsewhere = _set("PREHEAT_CACHE_DIR", str(Path(tempfile.gettempdir(), "preheat")))
    try:
        store.nameless_file("models").close()
        free = shutil.disk_usage(store.folder).free
    except OSError as error:
        what = f"{store.folder} cannot be written ({error.strerror}), so every start compiles."
        yield Problem(what, elsewhere, is_fatal=bool(os.environ.get("PREHEAT_CACHE_DIR")))
    else:
        if free < _LEAST_DISK:
            what = f"The disk of {store.folder} has only {format_bytes(free)} free."
            yield Problem(what, "preheat cache clear --keep-tuning")


def _cpu(report: Diagnosis) -> Iterator[Problem]:
    try:
        from preheat.runtime import cpu

        target = cpu.host_target()
    except (ImportError, OSError, errors.EPFail, errors.InvalidArgument) as error:
        yield _problem(f"The CPU cannot be used. {error}", "llvmlite", is_fatal=True)
        return
    supports: dict[str, object] = {"cores": machine.physical_cores(), "float32_lanes": target.lanes}
    yield from _tried(
        report, DeviceStatus(CPU, 0, cpu.host_name(), str(target), supports), is_fatal=True
    )


def _gpus(report: Diagnosis, is_needed: bool) -> Iterator[Problem]:
    provider, count, ordinal = local_gpu_providers()[0], 1, 0
    while ordinal < count:
        try:
            driver = open_driver(ordinal)
            report.driver, count = driver.version, driver.device_count
            target = gpu_runtime.open_gpu(ordinal).target
            driver.activate()
            free, total = driver.free_and_total_bytes()
        except errors.ALL as error:
            yield _problem(f"GPU {ordinal} cannot be used. {error}", "cuda-bindings", is_needed)
        else:
            can = target.architecture
            supports: dict[str, object] = {
                "memory_bytes": total,
                "free_bytes": free,
                "shared_bytes": target.shared_bytes,
                "processors": target.processors,
                "tensor_cores": [
                    "tf32" if x is DType.FLOAT32 else str(x) for x in can.matrix_types
                ],
                "float8": can.float8,
                "atomics": can.has_atomics,
            }
            device = DeviceStatus(provider, ordinal, driver.name, str(target), supports)
            yield from _tried(report, device, is_needed)
        ordinal += 1


def _tried(report: Diagnosis, device: DeviceStatus, is_fatal: bool) -> Iterator[Problem]:
    report.devices.append(device)
    if failure := failure_of(device.provider, device.device_id):
        compiler = "llvmlite" if device.provider == CPU else "triton"
        yield _problem(f"The built-in model fails on {device.name}. {failure}", compiler, is_fatal)
    device.works = not failure


def _problem(what: str, suspect: str, is_fatal: bool) -> Problem:
    """A problem from an error's text. Unless that names a remedy, `suspect` is blamed."""
    if variable := re.search(r"(PREHEAT_\w+) is ", what):
        return Problem(what, _unset(variable[1]), is_fatal=True)
    if command := re.search(r"`((?:pip|unset|export|sudo|nvidia-smi|rocminfo)[^`]*)`", what):
        return Problem(what, command[1], is_fatal)
    if "preheat compiles for" in what or "macOS" in what:
        return Problem(what, "preheat run MODEL --device cpu", is_fatal)
    return Problem(what, f"pip install --force-reinstall {suspect}", is_fatal)


def _set(variable: str, value: str) -> str:
    return f"{'set' if sys.platform == 'win32' else 'export'} {variable}={value}"


def _unset(variable: str) -> str:
    return _set(variable, "") if sys.platform == "win32" else f"unset {variable}"
