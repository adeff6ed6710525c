"""The options of ONNX Runtime's ROCm and MIGraphX providers, as those of its CUDA provider."""

from __future__ import annotations

from pathlib import Path

from preheat.api.option_text import OptionText
from preheat.api.provider_options import Options

_RENAMED = {
    "enable_hip_graph": "enable_cuda_graph",
    "miopen_conv_use_max_workspace": "cudnn_conv_use_max_workspace",
    "migraphx_arena_extend_strategy": "arena_extend_strategy",
    "migraphx_mem_limit": "gpu_mem_limit",
}
_SWITCHES = {
    "miopen_conv_exhaustive_search": ("cudnn_conv_algo_search", "EXHAUSTIVE"),
    "migraphx_exhaustive_tune": ("cudnn_conv_algo_search", "EXHAUSTIVE"),
    "migraphx_bf16_enable": ("precision", "bfloat16"),
    "migraphx_fp16_enable": ("precision", "float16"),
}
_WITHOUT_EFFECT = (
    "migraphx_fp8_enable",
    "migraphx_int8_calibration_table_name",
    "migraphx_int8_enable",
    "migraphx_int8_use_native_calibration_table",
)
_CACHE_FOLDER = "migraphx_model_cache_dir"


def as_cuda_options(given: Options) -> Options:
    """TF32 is off unless it is asked for, as those providers never use it."""
    switches = OptionText("ROCm", given)
    turned_on = dict(meaning for name, meaning in _SWITCHES.items() if switches.switch(name))
    others = {
        _RENAMED.get(name, name): value
        for name, value in given.items()
        if name not in (*_SWITCHES, *_WITHOUT_EFFECT, _CACHE_FOLDER)
    }
    return {"use_tf32": 0} | others | turned_on


def cache_folder(given: Options) -> Path | None:
    return OptionText("MIGraphX", given).folder(_CACHE_FOLDER)
