"""Warming up, and a session's memory: its limit, its growth and its return."""

import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from preheat import RunOptions
from preheat.dims import evaluate
from preheat.engine import Backend
from preheat.errors import InvalidArgument, RuntimeException
from preheat.runtime.cpu.context import CpuContext
from preheat.runtime.gpu import context
from tests.support.fakes import interpreter
from tests.support.fakes.driver import Stream
from tests.support.layers import LAYERS
from tests.support.models import CPU, CUDA, assert_close, noise, parse_model, plan_for
from tests.support.tuning import session_with

WEIGHTS = noise(8, 8)
MODEL = parse_model(
    "f (float[n, 8] x) => (float[n, 8] y) { p = MatMul(x, w)  y = MatMul(p, w) }", {"w": WEIGHTS}
)
ROW_BYTES = 3 * 8 * 4
"""Of the input, the product between the kernels, and the output."""
RESHAPE = parse_model("f (float[n] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }")


def check(session, rows, options=None):
    x = noise(rows, 8)
    assert_close(session.run(None, {"x": x}, options), [x @ WEIGHTS @ WEIGHTS])


def shrinking(devices):
    options = RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", devices)
    return options


def held(driver):
    return sum(block.size for block in driver.memory.values())


def device_bytes(session):
    return session._backend.device.allocator.used - WEIGHTS.nbytes


@pytest.fixture
def forbid_compiling(monkeypatch):
    return lambda: monkeypatch.delattr(Backend, "build")


def test_calls_at_warmed_shapes_only_replay(fake_driver, forbid_compiling):
    session = session_with({}, CUDA, MODEL)
    forbid_compiling()
    session.warm_up([{"x": (rows, 8)} for rows in (3, 200, 0, 40)])
    before = fake_driver.launches, fake_driver.graphs, list(fake_driver.memory)
    for rows in (3, 200, 0, 40):
        check(session, rows)
    assert (fake_driver.launches, fake_driver.graphs, list(fake_driver.memory)) == before


def test_calls_at_warmed_shapes_bind_nothing_on_the_cpu(monkeypatch):
    session = session_with({}, CPU, MODEL)
    session.warm_up([{"x": [3, 8]}, {"x": [2000, 8]}])
    monkeypatch.delattr(CpuContext, "_record")
    check(session, 3)
    check(session, 2000)


def test_warming_up_takes_an_array_where_values_matter(provider, forbid_compiling):
    session = session_with({}, provider, RESHAPE)
    session.warm_up({"x": (6,), "shape": np.array([2, 3])})
    forbid_compiling()
    outputs = session.run(None, {"x": noise(6), "shape": np.array([2, 3])})
    assert_close(outputs, [noise(6).reshape(2, 3)])


def test_warming_up_is_not_upset_by_its_own_indices(provider):
    model = parse_model(
        "f (int64[n] i) => (float[n, 8] y) { j = Sub(i, offset)  y = Gather(w, j) }",
        {"w": WEIGHTS, "offset": 100},
    )
    session = session_with({}, provider, model)
    session.warm_up({"i": (2,)})
    assert_close(session.run(None, {"i": np.array([107, 100])}), [WEIGHTS[[7, 0]]])


@pytest.mark.parametrize(
    ("shapes", "complaint"),
    [
        ({}, "Give a shape for the input 'x'"),
        ({"z": (1, 8)}, "no input named 'z'"),
        ({"x": (1, 9)}, "axis 1 must be 8"),
        ({"x": (-1, 8)}, "whole numbers"),
        ({"x": ("batch", 8)}, "whole numbers"),
        ({"x": 8}, "whole numbers"),
        ((1, 8), "by input name"),
    ],
)
def test_bad_shapes_are_named(shapes, complaint):
    with pytest.raises(InvalidArgument, match=complaint):
        session_with({}, CPU, MODEL).warm_up(shapes)


def test_a_new_shape_neither_compiles_nor_pins_nor_builds_a_graph(fake_driver, forbid_compiling):
    session = session_with({}, CUDA, MODEL)
    forbid_compiling()
    session.warm_up({"x": (2, 8)})
    before = held(fake_driver) - device_bytes(session), fake_driver.graphs
    check(session, 300)
    assert (held(fake_driver) - device_bytes(session), fake_driver.graphs) == before


@pytest.mark.parametrize("name", ["attention", "conv", "long-softmax"])
def test_a_plans_calls_are_those_of_each_size_class(name):
    plan = plan_for(LAYERS[name].model())
    edges = {limit + more for step in plan.steps for limit in step.limits for more in (0, 1)}
    for size in {0, 1, 7, 5000} | edges:
        sizes = dict.fromkeys(plan.signature.symbols, size)
        calls = {call.step: call for call in plan.calls(sizes)}
        for number, step in enumerate(plan.steps):
            launch = step.launches[sum(evaluate(step.work, sizes) > x for x in step.limits)]
            blocks, *arguments = (evaluate(x, sizes) for x in (launch.blocks, *launch.sizes))
            expected = (launch.kernel, blocks, launch.buffers, arguments) if blocks else ()
            assert calls.get(number, ())[:4] == expected


@pytest.mark.parametrize(("strategy", "rows"), [("kNextPowerOfTwo", 128), ("kSameAsRequested", 72)])
def test_arena_extend_strategy(cuda, strategy, rows):
    session = session_with({"arena_extend_strategy": strategy}, cuda, MODEL)
    check(session, 64)
    check(session, 72)
    assert device_bytes(session) == rows * ROW_BYTES


def test_the_limit_is_kept_and_can_be_reached(cuda):
    limit = WEIGHTS.nbytes + 96 * ROW_BYTES
    session = session_with({"gpu_mem_limit": limit}, cuda, MODEL)
    for rows in (64, 96, 96):
        check(session, rows)
    with pytest.raises(RuntimeException, match=f"gpu_mem_limit is {limit:,}"):
        check(session, 97)
    check(session, 96)


def test_weights_count_towards_the_limit(cuda):
    with pytest.raises(RuntimeException, match="gpu_mem_limit"):
        session_with({"gpu_mem_limit": 100}, cuda, MODEL)


def test_the_arena_of_an_idle_variant_makes_way(cuda):
    session = session_with({"gpu_mem_limit": 6000}, cuda, RESHAPE)
    for shape in ([2, 256], [256, 2], [2, 256]):
        outputs = session.run(None, {"x": noise(512), "shape": np.array(shape)})
        assert_close(outputs, [noise(512).reshape(shape)])


def test_shrinkage_frees_the_named_devices_arena(fake_driver):
    session = session_with({}, CUDA, MODEL)
    check(session, 1, shrinking("gpu:0"))
    least = held(fake_driver), len(fake_driver.handles)
    for devices in ("cpu:0", "gpu:1", ""):
        check(session, 200, shrinking(devices))
        assert held(fake_driver) > least[0] + 200 * ROW_BYTES - 1
    check(session, 200, shrinking("cpu:0;gpu:0"))
    assert (held(fake_driver), len(fake_driver.handles)) == least
    check(session, 200)


def cpu_arena(session):
    programs = session._backend.device.holders._holders.values()
    return weakref.ref([x for x in programs if x._idle][-1]._idle[0]._arena)


def test_shrinkage_frees_the_cpus_arena():
    session = session_with({}, CPU, MODEL)
    check(session, 200)
    arena = cpu_arena(session)
    check(session, 200, shrinking("cpu"))
    assert arena() is None
    check(session, 200)


def test_run_options_keep_entries_and_refuse_bad_ones():
    options = shrinking("gpu0")
    assert options.get_run_config_entry("memory.enable_memory_arena_shrinkage") == "gpu0"
    with pytest.raises(RuntimeError, match="no configuration entry 'other'"):
        options.get_run_config_entry("other")
    with pytest.raises(InvalidArgument, match="Write it like"):
        check(session_with({}, CPU, MODEL), 1, options)


BRANCHING = parse_model(
    """f (float[n, 8] x) => (float[?, ?] y) {
        total = ReduceSum<keepdims = 0>(x)  positive = Greater(total, zero)
        y = If(positive) <
            then_branch = a () => (float[?, ?] p) { p = MatMul(x, w) },
            else_branch = b () => (float[?, ?] q) { q = Concat<axis = 0>(x, x) }
        >
    }""",
    {"w": WEIGHTS, "zero": np.float32(0)},
)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("model", [MODEL, BRANCHING], ids=["plain", "branching"])
def test_deleting_a_session_frees_its_memory_at_once(
    fake_driver, no_collector, tmp_path, builds, model
):
    (path := tmp_path / "model.onnx").write_bytes(model)
    for is_stored in (False, True):
        builds.clear()
        session, on_cpu = session_with({}, CUDA, path), session_with({}, CPU, path)
        for each in (session, session, on_cpu):
            each.run(None, {"x": np.ones((3, 8), np.float32)})
        assert (not builds) == is_stored
        arena = cpu_arena(on_cpu)
        del session, on_cpu, each
        assert (fake_driver.memory, fake_driver.handles, arena()) == ({}, set(), None)


@pytest.mark.parametrize(("model", "plans"), [(MODEL, 1), (BRANCHING, 3)], ids=["one", "three"])
def test_what_a_gpu_holds_is_bounded_by_plans_and_threads(fake_driver, monkeypatch, model, plans):
    monkeypatch.setattr(interpreter, "run", lambda *_: None)
    monkeypatch.setattr(context, "_MOST_BINDINGS", shapes := 8)
    threads, most_rows = 4, 200

    def call(session, seed):
        for rows in np.random.default_rng(seed).integers(1, most_rows, 40):
            for _ in range(3):
                session.run(None, {"x": np.ones((rows, 8), np.float32)})

    for _ in range(3):
        session = session_with({}, CUDA, model)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(call, [session] * threads, range(threads)))
        contexts = plans * threads
        streams_and_graphs = sum(isinstance(x, Stream) for x in fake_driver.handles)
        assert streams_and_graphs <= contexts * (1 + shapes)
        assert len(fake_driver.pinned) <= contexts
        assert len(fake_driver.memory) - len(fake_driver.pinned) <= plans + contexts
        assert held(fake_driver) <= contexts * 4 * most_rows * ROW_BYTES
        del session
        assert (fake_driver.memory, fake_driver.handles) == ({}, set())


def test_a_graph_goes_when_its_shape_is_evicted(fake_driver, monkeypatch):
    monkeypatch.setattr(context, "_MOST_BINDINGS", 2)
    session = session_with({}, CUDA, MODEL)
    for rows in (8, 8, 7, 7):
        check(session, rows)
    handles = len(fake_driver.handles)
    for rows in (6, 5):
        check(session, rows)
    assert (fake_driver.graphs, len(fake_driver.handles)) == (2, handles - 2)


@pytest.mark.integration
@pytest.mark.parametrize("provider", [CPU, CUDA])
def test_memory_is_flat_over_5000_shapes(provider, fake_driver, monkeypatch):
    monkeypatch.setattr(interpreter, "run", lambda *_: None)
    model = parse_model("f (float[m, n] x) => (float[n, m] y) { y = Transpose(x) }")
    session = session_with({}, provider, model)
    session.warm_up({"x": (100, 50)})
    data, usage = np.ones(5000, np.float32), []
    tracemalloc.start()
    try:
        for m in range(1, 101):
            for n in range(1, 51):
                for _ in range(1 + (n % 10 == 0)):
                    session.run(None, {"x": data[: m * n].reshape(m, n)})
            if m in (50, 100):
                gc.collect()
                usage.append((tracemalloc.get_traced_memory()[0], held(fake_driver)))
    finally:
        tracemalloc.stop()
    (host, device), (later_host, later_device) = usage
    assert later_host - host < 50_000
    assert later_device == device
    assert len(fake_driver.handles) < 150
