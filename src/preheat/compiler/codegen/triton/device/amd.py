"""Device functions that replace their namesakes on AMD's GPUs."""

import triton
import triton.language as tl


@triton.jit
def subtract(a, b):
    """A subtraction that is never contracted into a fused multiply-add.

    Assembly that reads the result of a matrix instruction would have to wait for it by hand. So
    this assembly is empty, and only hides where the operands came from.
    """
    a, b = tl.broadcast(a, b)
    a = tl.inline_asm_elementwise("; opaque", "=v,0", [a], a.dtype, True, 1)
    b = tl.inline_asm_elementwise("; opaque", "=v,0", [b], b.dtype, True, 1)
    return a - b
