"""The templates write for NVIDIA's recent cards. This respells the little that others lack."""

from __future__ import annotations

import re

from preheat.plan import GpuTarget

# Assembly that reads the result of a matrix instruction would have to wait for it by hand. So
# this assembly is empty, and only hides where the operands came from.
_SUBTRACT = """\
def subtract(a, b):
    a, b = tl.broadcast(a, b)
    a = tl.inline_asm_elementwise("; opaque", "=v,0", [a], a.dtype, True, 1)
    b = tl.inline_asm_elementwise("; opaque", "=v,0", [b], b.dtype, True, 1)
    return a - b
"""


def respelled(source: str, target: GpuTarget) -> str:
    if not target.architecture.has_eviction_hints:
        source = re.sub(r", eviction_policy='\w+'", "", source)
    return _for_amd(source) if target.is_amd else source


def _for_amd(source: str) -> str:
    source = re.sub(r"def subtract\(.*\n(    .*\n)+", _SUBTRACT, source)
    return source.replace("libdevice.rint(", "libdevice.nearbyint(")
