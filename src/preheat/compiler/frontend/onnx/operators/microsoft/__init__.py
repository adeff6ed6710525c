"""What ONNX Runtime's optimiser and quantiser emit, mostly in the `com.microsoft` domain."""

from preheat.compiler.frontend.onnx.operators.microsoft import attention, fused, norms, quantized

__all__ = ["attention", "fused", "norms", "quantized"]
