"""What ONNX Runtime's optimiser and quantiser emit, mostly in the `com.microsoft` domain."""

from preheat.compiler.frontend.onnx.operators.microsoft import (
    attention,
    blocks,
    distances,
    fused,
    grouped_attention,
    norms,
    quantized,
)

__all__ = ["attention", "blocks", "distances", "fused", "grouped_attention", "norms", "quantized"]
