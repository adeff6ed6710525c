"""Reading the options of `CUDAExecutionProvider`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass

from preheat.errors import InvalidArgument
from preheat.options import CompileOptions

_HONOURED = frozenset({"device_id", "use_tf32"})

# These choose among ONNX Runtime's own kernels and allocators, which preheat does not use.
_WITHOUT_EFFECT = frozenset(
    {
        "arena_extend_strategy",
        "cudnn_conv1d_pad_to_nc1d",
        "cudnn_conv_algo_search",
        "cudnn_conv_use_max_workspace",
        "do_copy_in_default_stream",
        "enable_cuda_graph",
        "enable_cudnn",
        "enable_skip_layer_norm_strict_mode",
        "external_data_loader_reading_threads",
        "fuse_conv_bias",
        "prefer_nhwc",
        "sdpa_kernel",
        "tunable_op_enable",
        "tunable_op_max_tuning_duration_ms",
        "tunable_op_tuning_enable",
        "use_ep_level_unified_stream",
    }
)

# A caller relies on these for ordering or for memory, so ignoring them would mislead.
# Each is accepted only at the value that turns it off.
_NO_LIMIT = str(2**64 - 1)
_UNSUPPORTED = {
    "gpu_device_mem_limit": _NO_LIMIT,
    "gpu_external_alloc": "0",
    "gpu_external_empty_cache": "0",
    "gpu_external_free": "0",
    "gpu_mem_limit": _NO_LIMIT,
    "has_user_compute_stream": "0",
    "user_compute_stream": "0",
}

_SWITCH = {"0": False, "false": False, "1": True, "true": True}


@dataclass(frozen=True)
class CudaOptions:
    device_id: int
    compile: CompileOptions


def read_cuda_options(given: Mapping[str, object]) -> CudaOptions:
    """As in ONNX Runtime, every value is read as text, so `1`, `"1"` and `True` are alike."""
    options = {key: str(value) for key, value in given.items()}
    for key, value in options.items():
        _check_supported(key, value)
    device_id, use_tf32 = options.get("device_id", "0"), options.get("use_tf32", "1")
    if not device_id.isdecimal():
        raise InvalidArgument(f"CUDA option 'device_id' must be 0 or more, not {device_id!r}.")
    if use_tf32.lower() not in _SWITCH:
        raise InvalidArgument(f"CUDA option 'use_tf32' must be 0 or 1, not {use_tf32!r}.")
    tf32 = _SWITCH[use_tf32.lower()] and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    return CudaOptions(int(device_id), CompileOptions(use_tf32=tf32))


def _check_supported(key: str, value: str) -> None:
    if key in _UNSUPPORTED:
        if value != _UNSUPPORTED[key]:
            raise InvalidArgument(f"preheat cannot honour the CUDA option {key!r}. Leave it out.")
    elif key not in _HONOURED | _WITHOUT_EFFECT:
        raise InvalidArgument(
            f"Unknown CUDA option {key!r}. preheat acts on 'device_id' and 'use_tf32', "
            "and accepts ONNX Runtime's tuning options."
        )
