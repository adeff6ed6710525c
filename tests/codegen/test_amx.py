"""The AMX GEMM's blocks of rows, which a thread keeps from one task to the next.

A processor without AMX runs its instructions by their definitions. Buffers end at guard pages.
"""

import numpy as np
import pytest

from preheat.cache.tuning_file import TuningResult
from preheat.compiler import pipeline
from preheat.compiler.codegen.assemble import Selection, assemble
from preheat.compiler.codegen.llvm.amx import AmxGemm
from preheat.compiler.codegen.template import SizeClasses
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.compiler.tuning.selection import applicable
from preheat.dtypes import DType
from preheat.options import CompileOptions
from preheat.plan import CPU_TARGETS
from tests.support.fakes.x86 import real_or_emulated
from tests.support.isolated_cpu import run_guarded
from tests.support.models import parse_model
from tests.support.oracle import run_oracle
from tests.support.quantized import codes

CASES = {
    # In blocks of 3 squares, 293 rows end with a short block. 48 need no lower tiles, and 49 do.
    "tall": ("m, 160", (160, 70), [(293, 160), (49, 160), (48, 160), (1, 160), (0, 160)]),
    "long": ("m, 1056", (1056, 35), [(70, 1056)]),
    "ragged": ("m, 37", (37, 19), [(100, 37)]),
    "batched": ("3, m, 64", (3, 64, 40), [(3, 37, 64), (3, 5, 64)]),
    "conv": ("n, 32, 5, 7", (40, 32, 3, 3), [(3, 32, 5, 7)]),
}
"""The input's declared shape, the weights' shape, and the input's shape in each call."""


def model_of(declared, shape, dtype):
    """Its operands are small integers, so that sums are exact in float32 too."""
    operator, attributes = ("Conv", "<pads=[1, 1, 1, 1]>") if len(shape) == 4 else ("MatMul", "")
    weights, result = codes(*shape, most=100), "int32"
    if dtype == "float":
        weights, result = weights.astype(np.float32), "float"
    else:
        operator += "Integer"
    text = f"""layer ({dtype}[{declared}] x) => ({result}[{", ".join("?" * len(shape))}] y) {{
        y = {operator}{attributes}(x, w)
    }}"""
    return parse_model(text, {"w": weights})


def draft_of(model, target=CPU_TARGETS["avx512-amx"]):
    options = CompileOptions(precision=DType.BFLOAT16)
    return pipeline.draft_for(lower(read_model(model), None), target, options)


def matmul_of(draft):
    (template,) = (x for x in draft.templates if x.kind in ("matmul", "convolution"))
    return template


@pytest.mark.parametrize("panels", [1, 3])
@pytest.mark.parametrize("dtype", ["float", "uint8"])
@pytest.mark.parametrize("name", CASES)
def test_blocks_give_exact_sums(name, dtype, panels, monkeypatch):
    declared, weights, shapes = CASES[name]
    model = model_of(declared, weights, dtype)
    draft = draft_of(model, real_or_emulated("avx512-amx", monkeypatch))
    matmul = matmul_of(draft)
    assert isinstance(matmul.size_classes().choices[-1], AmxGemm)
    blocked = SizeClasses((AmxGemm(panels),))
    plan = assemble(draft, lambda x: Selection(blocked if x is matmul else x.size_classes()))
    kind = np.float32 if dtype == "float" else np.uint8
    calls = [{"x": codes(*shape, dtype=np.uint8).astype(kind)} for shape in shapes]
    for feeds, (got,) in zip(calls, run_guarded(plan, calls), strict=True):
        np.testing.assert_array_equal(got, run_oracle(model, feeds)[0])


@pytest.mark.parametrize(("depth", "panels"), [(256, 1), (768, 6), (3072, 1)])
def test_the_rule_makes_blocks_of_short_rows_for_large_weights(depth, panels):
    matmul = matmul_of(draft_of(model_of(f"m, {depth}", (depth, 1024), "float")))
    assert matmul.size_classes().choices == (AmxGemm(panels),)


def test_a_block_of_long_rows_is_cut_to_fit_the_cache():
    matmul = matmul_of(draft_of(model_of("m, 16384", (16384, 16), "uint8")))
    assert matmul.emit(AmxGemm(16)).kernel.scratch_bytes < 1.1 * 2**20


@pytest.mark.parametrize("panels", [2, 4, 8, 16])
def test_results_in_released_tuning_files_still_apply(panels):
    matmul = matmul_of(draft_of(model_of("m, 64", (64, 32), "uint8")))
    result = TuningResult("avx512-amx", "", "", 32, "ByTileRegisters", {"panels": panels})
    assert applicable(matmul, [result]) == [(result, AmxGemm(panels))]
