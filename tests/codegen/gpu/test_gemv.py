"""The dense GEMV, which shares matmuls of one row with the general template."""

import re

import numpy as np
import pytest

from preheat.compiler import pipeline
from preheat.compiler.codegen.assemble import Selection, assemble
from preheat.compiler.codegen.template import SizeClasses
from preheat.compiler.schedule import schedule
from preheat.plan import GpuTarget
from preheat.runtime import gpu
from tests.support.hopper import HOPPER, draft_for
from tests.support.isolated import run_plan
from tests.support.layers import Layer
from tests.support.models import assert_close, noise, parse_model
from tests.support.oracle import run_oracle
from tests.support.templates import ROUNDING


def dense(k, n, rows=1):
    return Layer(
        f"""f (real[{rows}, 1, {k}] x, real[{rows}, 1, {n}] skip) => (real[{rows}, 1, {n}] y) {{
            p = MatMul(x, w)  s = Add(p, b)  r = Relu(s)  y = Add(r, skip)
        }}""",
        [{}],
        {"w": noise(k, n, scale=k**-0.5), "b": noise(n)},
    )


def fed(k, transposed):
    """Its weights are an input, and there may be any number of them."""
    shape = f"n, {k}" if transposed else f"{k}, n"
    return Layer(
        f"""f (real[1, {k}] x, real[{shape}] w) => (real[1, n] y) {{
            r = Relu(w)  y = Gemm<transB={transposed}, alpha=0.05>(x, r)
        }}""",
        [{"n": 11}, {"n": 2}],
    )


def gated(k, n, last="Identity(p)", epsilon=1e-5):
    return Layer(
        f"""f (real[1, 1, {k}] x) => (real[1, 1, {n}] y) {{
            n = RMSNormalization<epsilon={epsilon}>(x, gain)  g = MatMul(n, gate)
            u = MatMul(n, up)  s = Sigmoid(g)  p = Mul(s, u)  y = {last}
        }}""",
        [{}],
        {
            "gain": noise(k),
            "gate": noise(k, n, scale=k**-0.5),
            "up": noise(k, n, scale=k**-0.5)[::-1],
        },
    )


def gemv_tiles(template):
    return tuple(x for x in template.candidates() if template.kind == "matmul" and x.rows == 1)


def with_gemv_tiles(model, target, which=slice(None)):
    def select(template):
        tiles = gemv_tiles(template)[which]
        return Selection(SizeClasses(tiles) if tiles else template.size_classes())

    plan = assemble(draft_for(model, target, use_tf32=False), select)
    assert any("tiles of 1x" in x.launches[0].summary for x in plan.steps if x.kind == "matmul")
    return plan


def check(layer, dtype, which=slice(1)):
    model = layer.model(dtype)
    plan = with_gemv_tiles(model, gpu.open_gpu(0).target, which)
    for feeds, outputs in run_plan(plan, layer.calls(dtype)):
        assert_close(outputs, run_oracle(model, feeds), ROUNDING[dtype])


def test_each_tile_matches_the_oracle(cuda):
    check(dense(1096, 11), "float32", slice(None))


@pytest.mark.parametrize(("k", "n", "dtype"), [(264, 19, "bfloat16"), (2056, 135, "float16")])
def test_half_precision_matches_the_oracle(cuda, k, n, dtype):
    check(dense(k, n), dtype, slice(3, 4))


def test_computed_weights_of_a_free_length_match_the_oracle(cuda):
    check(fed(264, transposed=1), "float16")


def test_64_bit_offsets_match_the_oracle(cuda, monkeypatch):
    monkeypatch.setattr(schedule, "INT32_INDEX_LIMIT", -1)
    check(dense(4104, 3), "float32")


def test_one_columns_infinity_reaches_no_other(cuda):
    w, x = noise(260, 5), noise(1, 260)
    w[0, 1] = np.inf
    model = parse_model("f (float[1, 260] x) => (float[1, 5] y) { y = MatMul(x, w) }", {"w": w})
    ((_, (y,)),) = run_plan(with_gemv_tiles(model, gpu.open_gpu(0).target, slice(1)), [{"x": x}])
    assert np.isfinite(y).tolist() == [[True, False, True, True, True]]


@pytest.mark.parametrize(
    ("target", "dtype"), [("sm_90", "float16"), ("sm_90", "float32"), ("sm_70", "float16")]
)
def test_the_rule_takes_it(target, dtype):
    model = dense(512, 256).model(dtype)
    (template,) = draft_for(model, GpuTarget.named(target), use_tf32=False).templates
    assert template.size_classes().choices[0] in gemv_tiles(template)


@pytest.mark.parametrize(("k", "n", "dtype"), [(264, 19, "bfloat16"), (4104, 7, "float16")])
def test_a_norm_and_a_gate_share_one_kernel(cuda, k, n, dtype):
    assert len(draft_for(gated(k, n).model(dtype)).templates) == 1
    check(gated(k, n), dtype, slice(None, None, 4))


def test_an_infinite_epsilon_matches_the_oracle(cuda):
    check(gated(256, 3, epsilon="inf"), "float16")


def test_both_projections_of_a_gate_lie_along_k():
    draft = draft_for(gated(512, 8).model("float16"))
    (group,) = draft.schedule.groups
    assert [tuple(draft.schedule.layout.order(x.inputs[1])) for x in group.siblings] == [(1, 0)] * 2


def test_a_norm_that_something_else_reads_keeps_its_kernel():
    draft = draft_for(gated(512, 512, last="Add(p, n)").model("float16"))
    assert [x.kind for x in draft.templates] == ["reduction", "matmul", "matmul"]


@pytest.mark.parametrize("layer", [dense(512, 8, rows=2), dense(128, 8), fed(264, transposed=0)])
def test_it_declines_more_rows_a_short_k_and_weights_that_lie_along_n(layer):
    assert not any(map(gemv_tiles, draft_for(layer.model("float16")).templates))


@pytest.mark.parametrize(("layer", "is_early"), [(dense(512, 8), True), (fed(512, 1), False)])
def test_only_constant_weights_are_read_before_the_kernel_ahead_has_ended(layer, is_early):
    source = with_gemv_tiles(layer.model("float16"), HOPPER).steps[-1].launches[0].kernel.source
    assert source.partition("gdc_wait")[0].count("tl.load") == is_early


@pytest.mark.integration
def test_weights_go_to_registers_in_whole_vectors(each_triton):
    plan = with_gemv_tiles(dense(2048, 2200).model("float16"), HOPPER, slice(1))
    (binary,) = pipeline.build(plan).values()
    early, late = binary.ptx.split("griddepcontrol.wait")
    assert re.findall(r"ld\.global\S*", early) == ["ld.global.v4.b32"] * 8
    assert ".shared" not in late[: late.rindex("ld.global.v4")]
