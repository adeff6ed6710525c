"""What ONNX Runtime's optimiser and quantiser emit, mostly in the `com.microsoft` domain."""

from preheat.compiler.frontend.onnx.operators.microsoft import (
    attention,
    distances,
    fused,
    norms,
    quantized,
)

__all__ = ["attention", "distances", "fused", "norms", "quantized"]
