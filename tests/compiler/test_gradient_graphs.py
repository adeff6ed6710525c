"""What training asks of the schedule: few passes over memory, split sums, and odd sizes."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from preheat import dims
from preheat.compiler import ir, pipeline
from preheat.compiler.codegen import triton
from preheat.compiler.codegen.template import SizeClasses
from preheat.compiler.codegen.triton import matmul, tiling
from preheat.compiler.codegen.triton.template import Tile
from preheat.compiler.ir import Op, oracle
from preheat.compiler.passes import simplify
from preheat.compiler.schedule.schedule import schedule
from preheat.dtypes import DType
from preheat.options import CompileOptions
from preheat.plan import GpuTarget, Space
from preheat.runtime import cpu
from preheat.runtime import gpu as gpu_runtime
from preheat.runtime.program import Program
from tests.support.gradients import REAL, ROWS, B, Network, S, feeds_for, given, lowered, turned
from tests.support.models import CUDA, assert_close, open_session, parse_model

HOPPER = GpuTarget.named("sm_90")
GPT2, SIZES = Network(768, 50257), {"b": 8, "s": 1024}


def plan_of(outputs):
    return pipeline.plan_by_rule(lowered(outputs), HOPPER, CompileOptions())


def kinds(plan):
    return Counter(step.kind for step in plan.steps)


def check(outputs, provider, tolerance, feeds=None, **sizes):
    model = lowered(outputs)
    if provider == CUDA:
        device = gpu_runtime.open_gpu(0)
        plan = pipeline.plan_by_rule(model, device.target, CompileOptions(use_tf32=False))
        program = Program(gpu_runtime.GpuDevice(device), plan, pipeline.build(plan))
    else:
        plan = pipeline.plan_by_rule(model, cpu.host_target())
        program = Program(cpu.CpuDevice(1), plan, pipeline.build(plan))
    feeds = feeds or feeds_for(model.graph, **sizes)
    assert_close(program.run(feeds, sizes), oracle.run(model.graph, feeds, sizes), tolerance)
    return plan


def test_heads_stay_side_by_side_for_the_matmul_that_sums_over_tokens():
    """As after RoPE's gradient. With tokens innermost, its kernel would read across the rows."""
    by_head = ir.move_axis(given("grad", DType.BFLOAT16, B, S, 4, 64), 1, 2)
    rotated = ir.apply(Op.TANH, by_head.widened()).cast(DType.BFLOAT16)
    rows = ir.reshape(ir.move_axis(rotated, 1, 2), (B * S, 256))
    product = ir.matmul(turned(rows), given("x", DType.BFLOAT16, B * S, 128))
    graph = simplify.simplifier().graph(ir.Graph((product,)))
    scheduled = schedule(graph, dims.Assumptions({"b": 2, "s": 64}), use_tf32=False)
    (stored,) = scheduled.groups[0].stores
    assert [stored.shape[axis] for axis in scheduled.layout.order(stored)] == [B, S, 4, 64]


def test_backward_graph_matches_oracle(provider):
    check(Network(24, layers=2, half=REAL).backward(), provider, 2e-5, b=3, s=47)


def test_head_of_odd_width_matches_oracle(provider):
    network = Network(128, 259, half=DType.FLOAT16)
    check([*network.head(), *network.head_backward()], provider, 8e-3, b=1, s=7)


@pytest.mark.parametrize(
    ("shape", "axes", "op", "sizes"),
    [
        ((B, S, 20), [0, 1], Op.MAX, {"b": 2, "s": 150}),
        ((B, S, 1100), [0, 1], Op.ADD, {"b": 1, "s": 19}),
        ((B, 3, S, 7), [0, 2, 3], Op.ADD, {"b": 2, "s": 301}),
        ((ROWS, 9), [0, 1], Op.MIN, {"b": 1, "s": 999}),
    ],
)
def test_long_reductions_take_two_stages(cuda, shape, axes, op, sizes):
    plan = check([ir.reduce(op, given("x", REAL, *shape) + 1, axes)], cuda, 2e-5, **sizes)
    first, _ = plan.steps
    assert dims.evaluate(first.launches[0].blocks, SIZES) > 8


def test_deep_matmul_with_few_tiles_is_split(cuda):
    dy, x = (given(name, DType.FLOAT16, ROWS, 128) for name in ("dy", "x"))
    plan = check([ir.matmul(turned(dy), x).widened()], cuda, 2e-3, b=1, s=150)
    assert [step.kind for step in plan.steps] == ["matmul", "reduction"]


def test_tiles_in_bands_and_pieces_cover_the_matmul(cuda, monkeypatch):
    monkeypatch.setattr(tiling, "choose", lambda *_: SizeClasses((Tile(16, 128, 16, 1),)))
    monkeypatch.setattr(matmul, "_WIDEST_UNGROUPED", 1)
    y = ir.matmul(given("x", REAL, ROWS, 20), given("w", REAL, 20, 160))
    check([y + given("bias", REAL, 160)], cuda, 2e-5, b=1, s=275)


def test_long_softmax_in_one_pass_keeps_infinities(cuda):
    x = given("x", REAL, B, S)
    row_max = ir.reduce(Op.MAX, x, [1])
    row_sum = ir.reduce(Op.ADD, ir.apply(Op.EXP, x - ir.unreduce(row_max, x, [1])), [1])
    rows = np.random.default_rng(0).normal(0, 9, (4, 2100)).astype(np.float32)
    rows[0, :1500], rows[1], rows[2, 7], rows[3, 1030] = -np.inf, -np.inf, np.inf, np.nan
    plan = check([row_max, row_sum], cuda, 1e-5, {"x": rows}, b=4, s=2100)
    assert plan.kernels[0].source.count("tl.load") == 1


def test_tanh_is_accurate_at_every_scale(cuda):
    sizes = np.float32([0, np.inf, np.nan, *np.geomspace(1e-30, 99, 99), *np.linspace(0, 3, 999)])
    x = np.stack([sizes, -sizes])
    model = parse_model("f (float[2, n] x) => (float[2, n] y) { y = Tanh(x) }")
    (y,) = open_session(model, cuda).run(None, {"x": x})
    np.testing.assert_allclose(y, np.tanh(x.astype(np.float64)), 6e-7)
    assert np.signbit(y[1, 0])


def test_only_an_explicit_cast_rounds_in_registers(provider):
    x = given("x", REAL, B, S)
    errors = [x - narrow.widened() for narrow in (x.cast(DType.FLOAT16), x.held_as(DType.FLOAT16))]
    model = lowered(errors)
    rounded, held = oracle.run(model.graph, feeds_for(model.graph, b=2, s=9), {"b": 2, "s": 9})
    assert rounded.any()
    assert not held.any()
    check(errors, provider, 0, b=2, s=9)


def test_sum_of_a_one_hot_row_needs_no_reduction(provider):
    places, numbers = given("places", DType.INT64, B, 1), given("numbers", REAL, B, 1)
    rows = ir.where(ir.positions((B, S), 1).equals(places), numbers, 0).cast(DType.FLOAT16)
    feeds = {"places": np.int64([[-1], [0], [8], [9]]), "numbers": np.full((4, 1), 0.1, "f")}
    plan = check([ir.reduce(Op.ADD, rows.widened(), [1])], provider, 0, feeds, b=4, s=9)
    assert kinds(plan) == {"pointwise": 1}


def test_sum_of_a_one_hot_row_is_never_negative_zero():
    places, numbers = given("places", DType.INT64, B, 1), given("numbers", REAL, B, 1)
    rows = ir.where(ir.positions((B, S), 1).equals(places), numbers, 0)
    graph = simplify.simplifier().graph(ir.Graph((ir.reduce(Op.ADD, rows, [1]),)))
    feeds = {"places": np.int64([[3]]), "numbers": np.float32([[-0.0]])}
    assert not any(isinstance(x.op, ir.Reduce) for x in graph.values)
    assert not np.signbit(oracle.run(graph, feeds, {"b": 1, "s": 9})).any()


def test_each_layer_adds_few_kernels_and_no_scratch():
    two, three = (plan_of(replace(GPT2, layers=n).backward()) for n in (2, 3))
    # Two casts of weights; the norm's row kernel, one bias's partial sums, and two second stages.
    assert kinds(three) - kinds(two) == {"matmul": 4, "pointwise": 2, "reduction": 4}
    assert sum(three.slot_bytes(SIZES)) < 1.2 * sum(two.slot_bytes(SIZES))


def test_kernels_that_overlap_write_nothing_that_another_touches():
    draft = pipeline.draft_for(
        lowered(replace(GPT2, layers=3).backward()), HOPPER, CompileOptions()
    )
    schedule = draft.schedule
    runs = [schedule.groups[run.start : run.stop] for run in schedule.concurrent_runs]
    assert any(sum(group.is_template for group in run) > 1 for run in runs)
    for run in runs:
        written = [schedule.scratch.slot_of.get(x, x) for group in run for x in group.stores]
        read = {schedule.scratch.slot_of.get(x, x) for group in run for x, _ in group.reads}
        assert len(set(written) - read) == len(written)


@pytest.mark.gpu
def test_overlap_changes_no_bit():
    model, sizes = lowered(Network(256, layers=3).backward()), {"b": 8, "s": 509}
    device = gpu_runtime.open_gpu(0)
    plan = pipeline.plan_by_rule(model, device.target, CompileOptions())
    binaries, feeds = pipeline.build(plan), feeds_for(model.graph, **sizes)
    in_turn = replace(device, target=replace(device.target, name="sm_80"))
    expected = Program(gpu_runtime.GpuDevice(in_turn), plan, binaries).run(feeds, sizes)
    assert all(np.isfinite(x).all() for x in expected)
    program = Program(gpu_runtime.GpuDevice(device), plan, binaries)
    for _ in range(5):
        # Stale results of the same call would hide a kernel that read too soon.
        program.run({name: np.zeros_like(x) for name, x in feeds.items()}, sizes)
        for got, wanted in zip(program.run(feeds, sizes), expected, strict=True):
            np.testing.assert_array_equal(got, wanted)


def test_logits_are_never_stored_in_float32():
    logits = 2 * 8192 * 50257
    assert sum(plan_of(GPT2.head()).slot_bytes(SIZES)) < logits / 8
    assert sum(plan_of(GPT2.head_backward()).slot_bytes(SIZES)) < logits * 9 / 8


def test_tied_embedding_is_added_into_the_heads_gradient():
    matmul, scatter = (
        step
        for step in plan_of(GPT2.head_backward()[:1]).steps
        if any(x.space is Space.OUTPUT for x in step.launches[0].buffers)
    )
    assert (matmul.kind, scatter.kind) == ("matmul", "scatter")


@pytest.mark.integration
def test_matmuls_of_odd_width_load_whole_vectors():
    pytest.importorskip("triton")
    steps = plan_of(GPT2.head_backward()).steps
    kernels = [step.launch_for(SIZES).kernel for step in steps if step.kind == "matmul"]
    for binary in triton.build(kernels, HOPPER).values():
        assert "cp.async.cg" in binary.ptx or "cp.async.bulk.tensor" in binary.ptx
        assert "ld.global" not in binary.ptx


def test_padding_leaves_one_load_for_what_a_row_shares():
    steps = plan_of(GPT2.head_backward()).steps
    (padding,) = (x.launches[0] for x in steps if "x 50304" in x.launches[0].summary)
    assert "0 * column" not in padding.kernel.source
