"""What compiled code takes from the process that it is loaded into. Each system differs here."""

import ctypes

import numpy as np
import pytest

from preheat.jit import Linker, compile_object
from preheat.runtime.cpu import host_target
from tests.support.models import CPU, assert_close, parse_model, run

FUNCTIONS = {
    "Sin": np.sin,
    "Tan": np.tan,
    "Acos": np.arccos,
    "Asinh": np.arcsinh,
    "Log": np.log,
    "Round": np.rint,
}


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_kernels_find_the_c_library(kind, dtype):
    outputs = ", ".join(f"{kind}[n] y{name}" for name in FUNCTIONS)
    nodes = " ".join(f"y{name} = {name}(x)" for name in FUNCTIONS)
    model = parse_model(f"f ({kind}[n] x) => ({outputs}) {{ {nodes} }}")
    x = np.linspace(0.1, 0.9, 100, dtype=dtype)
    assert_close(run(model, {"x": x}, CPU), [function(x) for function in FUNCTIONS.values()])


def test_a_frame_may_span_many_pages():
    """On Windows it calls `__chkstk`, which grows the stack a page at a time."""
    source = """
        define i64 @echo(i64 %x) nounwind {
            %frame = alloca [40000 x i64]
            %slot = getelementptr i64, ptr %frame, i64 %x
            store volatile i64 %x, ptr %slot
            %y = load volatile i64, ptr %slot
            ret i64 %y
        }"""
    linker = Linker()
    (echo,) = linker.load(compile_object(source, host_target()), ["echo"])
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(echo)(3) == 3
