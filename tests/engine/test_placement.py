"""On a GPU, a partitioned model's values cross to the host only where it reads them."""

from functools import partial

import numpy as np
import pytest

from preheat import InferenceSession, OrtValue, errors
from preheat.engine.placement import MAX_HOST_BYTES
from tests.support.models import CUDA, assert_close, noise, open_session, parse_model, reference

ROWS, WIDTH = 96, 64
LARGE = 4 * ROWS * WIDTH
SMALL = LARGE // 8
"""Room for masks, counters and padding, but for no large tensor."""
X = noise(ROWS, WIDTH)
ONE = {"one": np.array([1]), "zero": np.float32(0)}

SELECT_ROWS = """
    select (float[n, 64] x) => (float[1, m, 64] y) {
        features = Tanh(x)
        scores = ReduceSum<keepdims = 0>(features, one)
        mask = Greater(scores, zero)
        rows = NonZero(mask)
        picked = Gather(features, rows)
        y = Exp(picked)
    }"""
MAX_OF_SELECTED = SELECT_ROWS.replace("float[1, m, 64] y", "float y").replace(
    "Exp(picked)", "ReduceMax<keepdims = 0>(picked)"
)
BRANCH = """
    branch (float[n, 64] x) => (float[n, 64] y) {
        features = Tanh(x)
        peak = ReduceMax<keepdims = 0>(features)
        is_positive = Greater(peak, zero)
        chosen = If(is_positive) <
            then_branch = up () => (float[n, 64] a) { a = Exp(features) },
            else_branch = down () => (float[n, 64] b) { b = Neg(features) }>
        passed = Identity(chosen)
        y = Mul(passed, features)
    }"""
HALVE = """
    halve (float[n, 64] x) => (float[n, 64] y, float[t, n, 64] history) {
        start = Abs(x)
        go = Constant<value = bool {1}>()
        y, history = Loop("", go, start) <body = step (int64 i, bool c, float[n, 64] state)
                => (bool more, float[n, 64] next, float[n, 64] seen) {
            half = Constant<value = float {0.5}>()
            floor = Constant<value = float {0.002}>()
            scale = Sigmoid(x)
            damped = Mul(state, half)
            next = Mul(damped, scale)
            seen = Neg(next)
            peak = ReduceMax<keepdims = 0>(next)
            more = Greater(peak, floor)
        }>
    }"""
SCAN = """
    scan (float[n, 64] x, float[t, n, 64] steps) => (float[n, 64] y, float[a, b, c] history) {
        start = Abs(x)
        inputs = Tanh(steps)
        y, history = Scan(start, inputs) <num_scan_inputs = 1, %s body = step
                (float[n, 64] state, float[n, 64] row) => (float[n, 64] next, float[n, 64] seen) {
            peak = ReduceMax<keepdims = 0>(row)
            is_positive = Greater(peak, zero)
            next = If(is_positive) <
                then_branch = up () => (float[n, 64] p) { p = Add(state, row) },
                else_branch = down () => (float[n, 64] q) { q = Sub(state, row) }>
            seen = Neg(next)
        }>
    }"""
STEPS = noise(3, ROWS, WIDTH) - np.float32([0, 9, 0])[:, None, None]


@pytest.fixture(autouse=True)
def _keep_small_tensors_on_the_gpu_too(monkeypatch):
    """The interpreter is slow, so most of these tensors are smaller than real ones."""
    for module in ("partitioned", "control_flow"):
        monkeypatch.setattr(f"preheat.engine.{module}.MAX_HOST_BYTES", 256)


class Traffic:
    """The bytes that cross the bus in one call, once a few calls have warmed it."""

    def __init__(self, driver, call, warm_calls=2):
        for _ in range(warm_calls):
            call()
        before = dict(vars(driver))
        self.result = call()
        for name in ("bytes_to_host", "bytes_to_device", "allocations", "graphs", "launches"):
            setattr(self, name, getattr(driver, name) - before[name])


def bound_on_gpu(session, feeds):
    binding = session.io_binding()
    for name, feed in feeds.items():
        binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(feed, "cuda"))
    for output in session.get_outputs():
        binding.bind_output(output.name, "cuda")
    return binding


def test_at_real_sizes_only_small_tensors_cross_whichever_call_came_before(
    fake_driver, monkeypatch
):
    monkeypatch.setattr("preheat.engine.partitioned.MAX_HOST_BYTES", MAX_HOST_BYTES)
    model = parse_model(MAX_OF_SELECTED, ONE)
    session = open_session(model, CUDA)
    for rows in (8, 8, 512, 8, 512):
        feeds = {"x": (x := noise(rows, WIDTH))}
        traffic = Traffic(fake_driver, partial(session.run, None, feeds), warm_calls=0)
        assert_close(traffic.result, reference(model, feeds))
        assert (traffic.bytes_to_host >= x.nbytes) == (rows == 8)


@pytest.mark.parametrize("warm_calls", [0, 3])
def test_a_nonzero_in_the_middle_brings_no_large_tensor_to_the_host(fake_driver, warm_calls):
    model = parse_model(MAX_OF_SELECTED, ONE)
    session = open_session(model, CUDA)
    traffic = Traffic(fake_driver, lambda: session.run(None, {"x": X}), warm_calls)
    assert_close(traffic.result, reference(model, {"x": X}))
    assert ROWS <= traffic.bytes_to_host < SMALL
    assert LARGE <= traffic.bytes_to_device < LARGE + SMALL


@pytest.mark.parametrize(
    ("text", "feeds"),
    [
        (SELECT_ROWS, {"x": X}),
        (BRANCH, {"x": X}),
        (BRANCH, {"x": -abs(X)}),
        (HALVE, {"x": X}),
        (SCAN % "", {"x": X, "steps": STEPS}),
        (SCAN % "scan_input_directions = [1],", {"x": X, "steps": STEPS}),
    ],
    ids=["nonzero", "then", "else", "loop", "scan", "backward scan"],
)
def test_feeds_and_outputs_that_are_bound_on_the_gpu_stay_there(fake_driver, text, feeds):
    model = parse_model(text, ONE)
    session, expected = open_session(model, CUDA), reference(model, feeds)
    binding = bound_on_gpu(session, feeds)
    traffic = Traffic(fake_driver, lambda: session.run_with_iobinding(binding), warm_calls=0)
    assert max(traffic.bytes_to_host, traffic.bytes_to_device) < SMALL
    assert [x.device_name() for x in binding.get_outputs()] == ["cuda"] * len(expected)
    assert_close(binding.copy_outputs_to_cpu(), expected)
    assert_close(session.run(None, feeds), expected)


@pytest.mark.parametrize("text", [SELECT_ROWS, HALVE], ids=["nonzero", "loop"])
def test_a_repeated_call_only_replays_graphs(fake_driver, text):
    model = parse_model(text, ONE)
    session, feeds = open_session(model, CUDA), {"x": X[:8] / 20}
    traffic = Traffic(fake_driver, lambda: session.run(None, feeds), warm_calls=4)
    assert_close(traffic.result, reference(model, feeds))
    assert (traffic.allocations, traffic.graphs, traffic.launches) == (0, 0, 0)


def test_a_loop_uploads_what_it_captures_once_and_keeps_its_state(fake_driver):
    model = parse_model(HALVE.replace(", float[t, n, 64] history", ""), ONE)
    session = open_session(model, CUDA)
    traffic = Traffic(fake_driver, lambda: session.run(None, {"x": X}), warm_calls=0)
    assert_close(traffic.result, reference(model, {"x": X}))
    assert traffic.bytes_to_device < 2 * LARGE + SMALL  # For the first segment, and for the loop.


def test_what_the_host_reads_in_a_loop_is_downloaded_before_it(fake_driver):
    text = """
        count (float[n, 64] x, int64 trips) => (int64 total) {
            features = Relu(x)
            start = Constant<value = int64 {0}>()
            total = Loop(trips, "", start) <body = step (int64 i, bool c, int64 sum)
                    => (bool more, int64 next) {
                more = Identity(c)
                places = NonZero(features)
                found = Size(places)
                hottest = ArgMax<axis = 0, keepdims = 0>(features)
                last = ReduceMax<keepdims = 0>(hottest)
                both = Add(found, last)
                next = Add(sum, both)
            }>
        }"""
    model, feeds = parse_model(text), {"x": X, "trips": np.array(3)}
    session = open_session(model, CUDA)
    traffic = Traffic(fake_driver, lambda: session.run(None, feeds), warm_calls=0)
    assert_close(traffic.result, reference(model, feeds))
    assert LARGE <= traffic.bytes_to_host < LARGE + SMALL


def test_a_loop_body_reads_one_host_result_on_both_sides(cuda):
    text = """
        both (float[n, 64] x, int64 trips) => (int64 total) {
            places = NonZero(x)
            start = Constant<value = int64 {0}>()
            total = Loop(trips, "", start) <body = step (int64 i, bool c, int64 sum)
                    => (bool more, int64 next) {
                more = Identity(c)
                distinct = Unique(places)
                first = ReduceSum<keepdims = 0>(distinct)
                second = ReduceSum<keepdims = 0>(places)
                both = Add(first, second)
                next = Add(sum, both)
            }>
        }"""
    model, feeds = parse_model(text), {"x": X[:4], "trips": np.array(2)}
    expected = 2 * (np.unique(X[:4].nonzero()).sum() + np.sum(X[:4].nonzero()))
    assert open_session(model, cuda).run(None, feeds) == [expected]


@pytest.mark.parametrize(
    "attributes",
    ["scan_input_axes = [1],", "scan_output_axes = [1], scan_output_directions = [1],"],
)
def test_a_scan_along_another_axis(cuda, attributes):
    steps = np.moveaxis(STEPS[:, :4], 0, int("input" in attributes)).copy()
    model = parse_model((SCAN % attributes).replace("[t, n, 64]", "[t, u, 64]"), ONE)
    session, feeds = open_session(model, cuda), {"x": X[:4], "steps": steps}
    session.run_with_iobinding(binding := bound_on_gpu(session, feeds))
    assert_close(binding.copy_outputs_to_cpu(), reference(model, feeds))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_outputs_may_be_bound_over_feeds_that_later_stages_read(cuda, device):
    text = """
        update (float[n, 64] x, float[n, 64] z) => (float[n, 64] y, float[n, 64] old, float peak) {
            y = Tanh(x)
            old = Identity(x)
            mask = Greater(y, zero)
            places = NonZero(mask)
            pairs = Transpose(places)
            picked = GatherND(x, pairs)
            peak = ReduceMax<keepdims = 0>(picked)
        }"""
    model, feeds = parse_model(text, ONE), {"x": X[:4], "z": X[4:8]}
    binding = (session := open_session(model, cuda)).io_binding()
    for name, output in (("x", "y"), ("z", "old")):
        value = OrtValue.ortvalue_from_numpy(feeds[name].copy(), device)
        binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(output, value)
    binding.bind_output("peak")
    session.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu(), reference(model, feeds))


def test_values_between_segments_count_against_the_memory_limit(cuda):
    text = """
        grow (float[n, 1] x) => (float[t, n, 64] history) {
            shape = Constant<value = int64[2] {1, 64}>()
            first = Expand(x, shape)
            go = Constant<value = bool {1}>()
            y, history = Loop("", go, first) <body = step (int64 i, bool c, float[n, 64] state)
                    => (bool more, float[n, 64] next, float[n, 64] seen) {
                next = Add(state, state)
                seen = Neg(next)
                peak = ReduceMax<keepdims = 0>(next)
                top = Constant<value = float {1e30}>()
                more = Less(peak, top)
            }>
        }"""
    session = InferenceSession(parse_model(text), providers=[(cuda, {"gpu_mem_limit": 20 * LARGE})])
    feeds = {"x": OrtValue.ortvalue_from_numpy(np.ones((ROWS, 1), np.float32), "cuda")}
    with pytest.raises(errors.RuntimeException, match="gpu_mem_limit"):
        session.run(None, feeds)
