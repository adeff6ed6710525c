"""The work of compiling grows linearly with a model, and equal steps share their kernels."""

import cProfile
import pstats

import numpy as np
import pytest

from preheat import dims
from preheat.compiler import pipeline
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.plan import CPU_TARGETS, GpuTarget
from tests.support.models import assert_close, noise, parse_model, reference, run

on_each_target = pytest.mark.parametrize(
    "target", [CPU_TARGETS["avx2"], GpuTarget.named("sm_90")], ids=["cpu", "gpu"]
)


def each(pattern, count, separator=", "):
    return separator.join(pattern.format(i=i, next=i + 1) for i in range(count))


def concat_of_free_lengths(count):
    inputs, names = each("float[n{i}, 4] x{i}", count), each("x{i}", count)
    return parse_model(f"g ({inputs}) => (float[] y) {{ y = Concat<axis=0>({names}) }}")


def features_with_unnamed_batches(count):
    inputs, names = each("float[?, 3] x{i}", count), each("r{i}", count)
    nodes = each("r{i} = Relu(x{i})", count, " ")
    return parse_model(f"g ({inputs}) => (float[] y) {{ {nodes} y = Concat<axis=1>({names}) }}")


def windows_over_free_lengths(count):
    inputs, outputs = each("float[1, 2, n{i}] x{i}", count), each("float[] y{i}", count)
    nodes = each("y{i} = MaxPool<kernel_shape=[3]>(x{i})", count, " ")
    return parse_model(f"g ({inputs}) => ({outputs}) {{ {nodes} }}")


def unrolled_rnn(count):
    step = """
        g{i} = Gather<axis=1>(x, at{i})  a{i} = MatMul(g{i}, w)  b{i} = MatMul(h{i}, u)
        s{i} = Add(a{i}, b{i})  h{next} = Tanh(s{i})"""
    constants = {"w": noise(8, 16, scale=0.3), "u": noise(16, 16, scale=0.2)}
    return parse_model(
        f"g (float[b, {count}, 8] x, float[b, 16] h0) => (float[] h{count})"
        f"{{ {each(step, count, ' ')} }}",
        constants | {f"at{i}": np.int64(i) for i in range(count)},
    )


def unrolled_over_columns(count):
    """Each step's epilogue reads its own run of one projection, which starts at an odd column."""
    step = """
        g{i} = Slice(p, at{i}, at{next}, last)  b{i} = MatMul(h{i}, u)
        s{i} = Add(g{i}, b{i})  h{next} = Tanh(s{i})"""
    constants = {"w": noise(8, 16 * count + 3, scale=0.3), "u": noise(16, 16, scale=0.2)}
    return parse_model(
        f"g (float[b, 8] x, float[b, 16] h0) => (float[] h{count})"
        f"{{ p = MatMul(x, w) {each(step, count, ' ')} }}",
        constants | {"last": [-1]} | {f"at{i}": [16 * i + 3] for i in range(count + 1)},
    )


def plan(model, target):
    return pipeline.plan_by_rule(lower(read_model(model), None), target)


def function_calls(model, target):
    """How many calls it takes to plan the model, with nothing remembered about sizes."""
    plan(model, target)  # Or the count would include whatever no earlier test has imported.
    for module in (dims.algebra, dims.bounds, dims.expr, dims.magnitudes):
        for function in vars(module).values():
            getattr(function, "cache_clear", lambda: None)()
    with cProfile.Profile() as profile:
        plan(model, target)
    return pstats.Stats(profile).total_calls


@on_each_target
@pytest.mark.parametrize(
    ("make", "count"),
    [
        (features_with_unnamed_batches, 16),
        (windows_over_free_lengths, 10),
        (unrolled_rnn, 10),
    ],
)
def test_work_grows_linearly(make, count, target):
    few, many = (function_calls(make(n), target) for n in (count, 3 * count))
    assert many < 4 * few


@on_each_target
def test_a_concat_of_free_lengths_stays_cheap(target):
    """Each part's proofs read the whole length, but a kernel has at most 64 parts."""
    models = [concat_of_free_lengths(count) for count in (10, 30)]
    few, many = (function_calls(model, target) for model in models)
    assert many < 6 * few
    few, many = (sum(len(x.source) for x in plan(model, target).kernels) for model in models)
    assert many < 3.5 * few


@pytest.mark.parametrize("count", [9, 66])
def test_a_long_concat_puts_each_part_in_its_place(count, provider):
    model = concat_of_free_lengths(count)
    feeds = {f"x{i}": noise(2 + i * i % 5, 4, seed=i) for i in range(count)}
    assert_close(run(model, feeds, provider), reference(model, feeds))


def test_facts_that_are_learned_together_are_all_guarded():
    signature = lower(read_model(features_with_unnamed_batches(20)), None).signature
    feeds = {f"x{i}": noise(5, 3) for i in range(20)}
    assert signature.bind(feeds)
    assert not any(signature.bind(feeds | {name: noise(6, 3)}) for name in feeds)


@on_each_target
@pytest.mark.parametrize("make", [unrolled_rnn, unrolled_over_columns])
def test_equal_steps_share_their_kernels(make, target):
    few, many = (len(plan(make(count), target).kernels) for count in (6, 24))
    assert many <= few


@pytest.mark.parametrize(("make", "x"), [(unrolled_rnn, (9, 8)), (unrolled_over_columns, (8,))])
@pytest.mark.parametrize("rows", [1, 37])
def test_steps_that_share_a_kernel_read_their_own_slices(make, x, rows, provider):
    model, feeds = make(9), {"x": noise(rows, *x), "h0": noise(rows, 16)}
    assert_close(run(model, feeds, provider), reference(model, feeds))
