"""A CPU's matmuls with half-precision operands: AMX, AVX-512 BF16, and weights that are widened.

Instructions that this processor lacks are compiled, and then run by their definitions.
"""

import shutil
import subprocess
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import preheat
from preheat import jit
from preheat.compiler import ir, pipeline
from preheat.compiler.codegen.assemble import assemble
from preheat.compiler.codegen.llvm.attention import ONE_QUERY
from preheat.compiler.codegen.llvm.bfloat16_attention import Bfloat16Attention, Bfloat16Queries
from preheat.compiler.codegen.template import SizeClasses
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.compiler.ir.heavy import tile_source
from preheat.dtypes import DType
from preheat.errors import InvalidArgument
from preheat.options import CompileOptions
from preheat.plan import CPU_TARGETS
from tests.support.fakes.x86 import real_or_emulated
from tests.support.isolated_cpu import ARM_TOOLS, can_emulate_arm, run_guarded, run_on_arm
from tests.support.layers import Layer
from tests.support.models import CPU, assert_close, noise, open_session
from tests.support.oracle import run_oracle
from tests.support.templates import ROUNDING, candidate_plans
from tests.tiers import in_integration

WITH_DOT = ["avx512-amx", "avx512-bf16"]
SUMMING = 2e-5
"""The error of sums in float32, which is all that is left when operands need no rounding."""


def rounded(array):
    return array.astype(ml_dtypes.bfloat16).astype(array.dtype)


def _weights(*shape, fan_in):
    return rounded(noise(*shape, scale=fan_in**-0.5))


def _dense(depth, columns, rows):
    return Layer(
        f"""dense (real[m, {depth}] x) => (real[m, {columns}] y) {{
            p = MatMul(x, w)  y = Add(p, b)
        }}""",
        [{"m": m} for m in rows],
        {"w": _weights(depth, columns, fan_in=depth), "b": noise(columns)},
    )


def _conv(attributes, channels, filters, window, size, groups=1):
    shape = filters, channels // groups, *window
    return Layer(
        f"""conv (real[n, {channels}, {size[0]}, {size[1]}] x) => (real[n, {filters}, ?, ?] y) {{
            r = Relu(x)  y = Conv<group={groups}, {attributes}>(r, w, b)
        }}""",
        [{"n": 2}],
        {"w": _weights(*shape, fan_in=np.prod(shape[1:])), "b": noise(filters)},
    )


CASES = {
    "dense": _dense(96, 160, rows=(35, 2, 0)),
    "ragged": _dense(37, 19, rows=(7, 1)),
    "deep": _dense(2071, 35, rows=(34, 5, 1)),
    "transposed": Layer(
        "product (real[33, m] x) => (real[m, 17] y) { t = Transpose(x)  y = MatMul(t, w) }",
        [{"m": 9}],
        {"w": _weights(33, 17, fan_in=33)},
    ),
    "batched": Layer(
        "product (real[3, m, 50] x) => (real[3, m, 20] y) { y = MatMul(x, w) }",
        [{"m": 4}],
        {"w": _weights(3, 50, 20, fan_in=50)},
    ),
    "conv": _conv("pads=[1, 1, 1, 1]", 24, 40, (3, 3), (5, 6)),
    "stem": _conv("pads=[3, 2, 3, 3], strides=[2, 2]", 3, 16, (7, 7), (9, 8)),
    "grouped": _conv("pads=[0, 1, 2, 0], dilations=[2, 1]", 34, 36, (2, 2), (4, 5), groups=2),
    "small-map": _conv("pads=[1, 1, 1, 1]", 96, 80, (3, 3), (3, 4)),
}
BOUND_BY_MEMORY = ["deep", "small-map"]
_ROUTED = Layer(
    """experts (real[m, 160] x, real[m, 3] router) => (real[m, 160] y) {
        y = com.microsoft.MoE<k=1, activation_type="identity">(x, router, up, "", down)
    }""",
    [{"m": 1}, {"m": 11}, {"m": 130}],
    {"up": _weights(3, 144, 160, fan_in=160), "down": _weights(3, 160, 144, fan_in=144)},
)


def draft_of(model, target, precision=DType.BFLOAT16):
    lowered = lower(read_model(model), None)
    return pipeline.draft_for(lowered, target, CompileOptions(precision=precision))


def summaries(plan):
    return [x.summary for step in plan.steps for x in step.launches if " by (" in x.summary]


def exact_calls(layer):
    return [{name: rounded(x) for name, x in feeds.items()} for feeds in layer.calls()]


def check(plan, model, calls, tolerance=SUMMING):
    for feeds, got in zip(calls, run_guarded(plan, calls), strict=True):
        assert_close(got, run_oracle(model, feeds), tolerance)


@pytest.mark.parametrize("target", WITH_DOT)
@pytest.mark.parametrize("name", [in_integration(x) if x in BOUND_BY_MEMORY else x for x in CASES])
def test_bfloat16_products_are_summed_in_float32(name, target, monkeypatch):
    model = CASES[name].model()
    plan = assemble(draft_of(model, real_or_emulated(target, monkeypatch)))
    assert {"in bfloat16" in summary for summary in summaries(plan)} == {True}
    assert ("AMX" in summaries(plan)[-1]) == (target == "avx512-amx" and name != "transposed")
    check(plan, model, exact_calls(CASES[name]))


@pytest.mark.parametrize("target", WITH_DOT)
def test_operands_are_rounded_to_nearest(target, monkeypatch):
    x, w = noise(5, 32), noise(32, 16)
    model = Layer("g (real[5, 32] x) => (real[5, 16] y) { y = MatMul(x, w) }", [], {"w": w}).model()
    plan = assemble(draft_of(model, real_or_emulated(target, monkeypatch)))
    assert_close(run_guarded(plan, [{"x": x}])[0], [rounded(x) @ rounded(w)], SUMMING)


@pytest.mark.parametrize("target", WITH_DOT)
def test_infinity_and_nan_stay_in_their_rows(target, monkeypatch):
    """K is odd, so a row's last element shares its word with padding or with the next row."""
    model, (feeds, _) = CASES["ragged"].model(), exact_calls(CASES["ragged"])
    feeds["x"][1, -1], feeds["x"][3, 0], feeds["x"][6, -1] = np.inf, np.nan, -np.inf
    check(assemble(draft_of(model, real_or_emulated(target, monkeypatch))), model, [feeds])


@pytest.mark.parametrize(
    ("channels", "size", "expected"),
    [
        (16, (17, 16), "Winograd F(4"),
        (16, (16, 16), "in bfloat16"),
        (16, (4, 80), "in bfloat16"),
        (1024, (17, 16), "Winograd F(4"),
        (1040, (17, 16), "in bfloat16"),
    ],
)
def test_a_convolution_stays_in_float32_only_for_winograd(channels, size, expected):
    model = _conv("pads=[1, 1, 1, 1]", channels, 32, (3, 3), size).model()
    (summary,) = summaries(assemble(draft_of(model, CPU_TARGETS["avx512-bf16"])))
    assert expected in summary


def _attention(depth, value_depth, masking):
    return Layer(
        f"""attention (real[b, s, 2, {depth}] x, real[b, t, 2, {depth}] z,
                   real[b, t, 2, {value_depth}] u, bool[b, 1, s, t] keep, real[b, 1, 1, t] bias)
                   => (real[b, 2, s, {value_depth}] y) {{
            nz = Neg(z)  q = Transpose<perm=[0, 2, 1, 3]>(x)  k = Transpose<perm=[0, 2, 3, 1]>(nz)
            v = Transpose<perm=[0, 2, 1, 3]>(u)  qk = MatMul(q, k)  scaled = Mul(qk, scale)
            {masking}
            y = MatMul(weights, v)
        }}""",
        [{"b": 1, "s": 67, "t": 99}, {"b": 2, "s": 1, "t": 1}, {"b": 1, "s": 17, "t": 32}],
        {"scale": 0.125, "hidden": -np.inf, "zero": 0.0},
    )


ATTENTION = {
    "bias": _attention(64, 32, "s = Add(scaled, bias)  weights = Softmax(s)"),
    "mask": _attention(
        32,
        96,
        """s = Where(keep, scaled, hidden)  p = Softmax(s)
        bad = IsNaN(p)  weights = Where(bad, zero, p)""",
    ),
}


@pytest.mark.parametrize(
    ("name", "dtype", "queries"),
    [
        ("bias", "float32", 64),
        in_integration("mask", "float32", 32),
        in_integration("bias", "bfloat16", 128),
    ],
)
@pytest.mark.parametrize("target", WITH_DOT)
def test_attention_errs_only_by_rounding_its_weights(name, dtype, queries, target, monkeypatch):
    """Each weight is off by 2**-8 of itself at most. So is a result in bfloat16."""
    model, exact = ATTENTION[name].model(dtype), ATTENTION[name].model()
    classes = SizeClasses((Bfloat16Queries(queries),))
    monkeypatch.setattr(Bfloat16Attention, "size_classes_over", lambda *_: classes)
    plan = assemble(draft_of(model, real_or_emulated(target, monkeypatch)))
    assert "in bfloat16" in plan.steps[-1].launches[-1].summary
    calls = [{n: rounded(x) for n, x in feeds.items()} for feeds in ATTENTION[name].calls(dtype)]
    for feeds, (got,) in zip(calls, run_guarded(plan, calls), strict=True):
        wide = {n: x if x.dtype == bool else x.astype(np.float32) for n, x in feeds.items()}
        (want,), (size,) = (run_oracle(exact, wide | {"u": u}) for u in (wide["u"], abs(wide["u"])))
        assert np.all(abs(got - want) <= 2**-8 * (size + abs(want) * (dtype != "float32")))


@pytest.mark.parametrize(("depth", "target"), [(40, "avx512-amx"), (64, "avx512-vnni")])
def test_other_attention_is_not_rounded(depth, target):
    model = _attention(depth, depth, "weights = Softmax(scaled)").model()
    values = draft_of(model, CPU_TARGETS[target]).schedule.graph.values
    assert not any(value.dtype.is_half for value in values)


@pytest.mark.parametrize(
    ("dtype", "target"), [("float16", "avx2"), in_integration("bfloat16", "avx512-bf16")]
)
def test_a_half_precision_kv_cache_is_read_where_it_lies(dtype, target, monkeypatch):
    layer = Layer(
        """cached (real[1, 4, s, 32] q, real[1, 2, t, 32] k, real[1, 2, t, 96] v)
                  => (real[1, 4, s, 96] y) { y = Attention(q, k, v) }""",
        [{"s": 1, "t": 131}, {"s": 2, "t": 3}, {"s": 7, "t": 49}, {"s": 35, "t": 97}],
    )
    draft = draft_of(layer.model(dtype), real_or_emulated(target, monkeypatch), DType.FLOAT32)
    _, k, v, *_ = draft.templates[-1].group.anchor.inputs
    assert {type(tile_source(x).op) for x in (k, v)} == {ir.Input}
    plan = assemble(draft)
    assert str(ONE_QUERY) in plan.steps[-1].launches[0].summary
    check(plan, layer.model(dtype), layer.calls(dtype), ROUNDING[dtype])


@pytest.mark.parametrize("target", ["avx2", in_integration("avx512"), in_integration("sse")])
@pytest.mark.parametrize("name", BOUND_BY_MEMORY)
def test_other_processors_round_only_the_weights(name, target, monkeypatch):
    model = CASES[name].model()
    plan = assemble(draft_of(model, real_or_emulated(target, monkeypatch)))
    assert {"with bfloat16 weights" in summary for summary in summaries(plan)} == {True}
    check(plan, model, CASES[name].calls())


@pytest.mark.parametrize("name", BOUND_BY_MEMORY)
def test_weights_that_fit_bfloat16_are_halved_unasked(name):
    plan = assemble(draft_of(CASES[name].model(), CPU_TARGETS["avx512-bf16"], DType.FLOAT32))
    assert {"with bfloat16 weights" in summary for summary in summaries(plan)} == {True}


@pytest.mark.parametrize("name", ["dense", "conv"])
def test_weights_are_not_rounded_for_nothing(name):
    plan = assemble(draft_of(CASES[name].model(), CPU_TARGETS["avx2"]))
    assert {"bfloat16" in summary for summary in summaries(plan)} == {False}


@pytest.mark.integration
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_experts_keep_their_weights_in_half_precision(dtype, monkeypatch):
    model = _ROUTED.model(dtype)
    plan = assemble(draft_of(model, real_or_emulated("avx2", monkeypatch)))
    assert sum(x.nbytes for x in plan.weights) < 1.1 * 2 * (2 * 3 * 144 * 160)
    check(plan, model, _ROUTED.calls(dtype), SUMMING if dtype == "float32" else None)


@pytest.mark.parametrize("target", ["avx512-amx", in_integration("avx2"), in_integration("sse")])
def test_a_float16_model_never_multiplies_in_bfloat16(target, monkeypatch):
    """Each result is one product, which needs all of float16's bits, or is subnormal."""
    w = np.zeros((300, 300))
    np.fill_diagonal(w, np.resize([1, 1 + 2.0**-10, 3 * 2.0**-24], 300))
    layer = Layer("g (real[m, 300] x) => (real[m, 300] y) { y = MatMul(x, w) }", [], {"w": w})
    plan = assemble(draft_of(layer.model("float16"), real_or_emulated(target, monkeypatch)))
    assert ("with float16 weights" in summaries(plan)[-1]) == (target != "sse")
    calls = [{"x": noise(m, 300, dtype=np.float16)} for m in (1, 5, 40)]
    for feeds, (y,) in zip(calls, run_guarded(plan, calls), strict=True):
        np.testing.assert_array_equal(y, (feeds["x"] @ w).astype(np.float16))


@pytest.mark.integration
@pytest.mark.parametrize("target", [*WITH_DOT, "avx2"])
def test_a_bfloat16_model_takes_the_same_paths_unasked(target, monkeypatch):
    model = CASES["deep"].model("bfloat16")
    plan = assemble(draft_of(model, real_or_emulated(target, monkeypatch), DType.FLOAT32))
    expected = "in bfloat16" if target in WITH_DOT else "with bfloat16 weights"
    assert {expected in summary for summary in summaries(plan)} == {True}
    check(plan, model, CASES["deep"].calls("bfloat16")[1:], tolerance=2**-7)


@pytest.mark.parametrize("target", WITH_DOT)
@pytest.mark.parametrize("precision", [DType.FLOAT32, DType.FLOAT16, DType.FLOAT8_E4M3FN])
def test_a_float32_model_is_rounded_only_if_bfloat16_is_asked_for(target, precision):
    layer = replace(CASES["deep"], constants={"w": noise(2071, 35), "b": noise(35)})
    draft = draft_of(layer.model(), CPU_TARGETS[target], precision)
    assert not any(value.dtype.is_half for value in draft.schedule.graph.values)


def _with_last_weight(checkpoint, number):
    w = noise(1031, 70, scale=0.03).astype(checkpoint).astype(np.float32)
    w[-1, -1] = number
    return Layer("g (real[m, 1031] x) => (real[m, 70] y) { y = MatMul(x, w) }", [], {"w": w})


@pytest.mark.parametrize(
    ("checkpoint", "last", "kept_as"),
    [
        (ml_dtypes.bfloat16, -np.inf, DType.BFLOAT16),
        (ml_dtypes.bfloat16, 1 + 2.0**-23, None),
        (np.float16, 2.0**-24, DType.FLOAT16),
        (np.float16, -65504, DType.FLOAT16),
        *((np.float16, x, None) for x in (2.0**-25, 1 + 2.0**-11, 65536, np.nan)),
    ],
)
def test_float32_weights_are_halved_only_if_every_one_fits(checkpoint, last, kept_as):
    model = _with_last_weight(checkpoint, last).model()
    values = draft_of(model, CPU_TARGETS["avx2"], DType.FLOAT32).schedule.graph.values
    assert next((x.dtype for x in values if x.dtype.is_half), None) is kept_as


@pytest.mark.parametrize("checkpoint", [np.float16, in_integration(ml_dtypes.bfloat16)])
def test_halving_exact_weights_changes_no_bit_of_a_result(checkpoint):
    """One weight that does not fit keeps them all in float32, and it meets only zeros."""
    halved, whole = (open_session(_with_last_weight(checkpoint, x).model(), CPU) for x in (1, 0.1))
    for rows in (1, 5, 40):
        x = noise(rows, 1031) * (np.arange(1031) < 1030)
        np.testing.assert_array_equal(*(y.run(None, {"x": x})[0] for y in (halved, whole)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", [*WITH_DOT, "avx2"])
@pytest.mark.parametrize("name", ["dense", *BOUND_BY_MEMORY])
def test_every_candidate_serves_every_size(name, target, monkeypatch):
    model = CASES[name].model()
    draft = draft_of(model, real_or_emulated(target, monkeypatch))
    for plan in candidate_plans(draft):
        check(plan, model, exact_calls(CASES[name]))


@pytest.mark.exhaustive
@pytest.mark.skipif(not can_emulate_arm(), reason=f"needs {', '.join(ARM_TOOLS)}")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_neon_widens_weights_under_emulation(dtype, tmp_path):
    model, calls = CASES["deep"].model(dtype), CASES["deep"].calls(dtype)
    plan = assemble(draft_of(model, CPU_TARGETS["neon"]))
    assert all("16 weights" in summary for summary in summaries(plan))
    for feeds, got in zip(calls, run_on_arm(plan, calls, tmp_path), strict=True):
        assert_close(got, run_oracle(model, feeds), SUMMING if dtype == "float32" else None)


@pytest.mark.integration
@pytest.mark.skipif(not shutil.which("objdump"), reason="needs objdump")
@pytest.mark.parametrize(
    ("target", "instructions"),
    [
        ("avx512-amx", ["ldtilecfg", "tileloadd", "tdpbf16ps", "tilestored", "tilerelease"]),
        ("avx512-bf16", ["vdpbf16ps"]),
    ],
)
def test_machine_code_has_the_intended_instructions(target, instructions, tmp_path):
    plan = assemble(draft_of(CASES["conv"].model(), CPU_TARGETS[target]))
    (source,) = (kernel.source for kernel in plan.kernels if kernel.name == "convolution")
    (path := tmp_path / "kernel.o").write_bytes(jit.compile_object(source, plan.target))
    listing = subprocess.run(["objdump", "-d", path], capture_output=True, text=True, check=False)
    if listing.returncode:
        pytest.skip("this objdump cannot read x86")
    assert set(instructions) <= set(listing.stdout.split())


def test_a_session_rounds_only_when_asked_and_keeps_both_plans_apart():
    weights = noise(300, 300)
    text = "g (real[1, 300] x) => (real[1, 300] y) { y = MatMul(x, w) }"
    model, x = Layer(text, [], {"w": weights}).model(), rounded(noise(1, 300))
    for options, used in [({"precision": "bfloat16"}, rounded(weights)), ({}, weights)]:
        session = preheat.InferenceSession(model, providers=[(CPU, options)])
        assert_close(session.run(None, {"x": x}), [x @ used], SUMMING)
    with pytest.raises(InvalidArgument, match="precision"):
        preheat.InferenceSession(model, providers=[(CPU, {"precision": "bf16"})])
