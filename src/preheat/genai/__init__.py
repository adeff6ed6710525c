"""Text generation behind onnxruntime-genai's API: `import preheat.genai as og`."""

from preheat.api.environment import disable_telemetry_events, enable_telemetry_events
from preheat.genai.config import Config
from preheat.genai.environment import (
    get_current_gpu_device_id,
    is_cuda_available,
    is_dml_available,
    is_openvino_available,
    is_qnn_available,
    is_rocm_available,
    is_webgpu_available,
    set_current_gpu_device_id,
)
from preheat.genai.generator import Generator
from preheat.genai.logs import set_log_callback, set_log_options
from preheat.genai.model import Model
from preheat.genai.params import GeneratorParams
from preheat.genai.tokenizer import Tensor, Tokenizer, TokenizerStream

__all__ = [
    "Config",
    "Generator",
    "GeneratorParams",
    "Model",
    "Tensor",
    "Tokenizer",
    "TokenizerStream",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_current_gpu_device_id",
    "is_cuda_available",
    "is_dml_available",
    "is_openvino_available",
    "is_qnn_available",
    "is_rocm_available",
    "is_webgpu_available",
    "set_current_gpu_device_id",
    "set_log_callback",
    "set_log_options",
]
