"""ONNX Runtime's functions that concern the whole process."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from preheat.api.providers import CPU, CUDA, MIGRAPHX, ROCM, TENSORRT, get_available_providers
from preheat.api.values import OrtValue
from preheat.errors import InvalidArgument, Misuse


def get_all_providers() -> list[str]:
    """The providers that preheat has, whether or not they can start here."""
    return [TENSORRT, CUDA, MIGRAPHX, ROCM, CPU]


def get_device() -> str:
    """`GPU` if the CUDA provider can start, and otherwise `CPU`."""
    return "CPU" if get_available_providers() == [CPU] else "GPU"


def get_version_string() -> str:
    return str(sys.modules["preheat"].__version__)


def get_build_info() -> str:
    return f"preheat {get_version_string()}"


def print_debug_info() -> None:
    import importlib.metadata
    import platform

    print(f"{get_build_info()} on Python {platform.python_version()}, {platform.platform()}")
    print(f"Providers: {', '.join(get_available_providers())}")
    for name in ("numpy", "onnx", "llvmlite", "triton", "cuda-bindings"):
        found = next(iter(importlib.metadata.distributions(name=name)), None)
        print(f"{name}: {found.version if found else 'not installed'}")


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    """Overwrite each of `dst` with its partner, between any devices."""
    if len(src) != len(dst) or stream is not None:
        raise Misuse("copy_tensors takes as many destinations as sources, and no stream.")
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)


def has_collective_ops() -> bool:
    return False


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """No effect: preheat needs no library but the driver."""


def disable_telemetry_events() -> None:
    """No effect: preheat has no telemetry."""


def enable_telemetry_events() -> None:
    """No effect: preheat has no telemetry."""


class OrtArenaCfg:
    """The settings of a shared allocator. They have no effect, so a limit is refused."""

    def __init__(self, *settings: Any) -> None:
        first = settings[0] if settings else 0
        limit = first.get("max_mem", 0) if isinstance(first, dict) else first
        if 0 < limit < sys.maxsize:
            raise InvalidArgument(
                "preheat has no shared allocator for `max_mem` to limit. Leave it at 0. On a GPU, "
                "the provider option `gpu_mem_limit` limits a session."
            )


def create_and_register_allocator(*description: Any) -> None:
    """No effect: each session plans its own memory."""


def create_and_register_allocator_v2(*description: Any) -> None:
    """No effect: each session plans its own memory."""
