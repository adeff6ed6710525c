"""Tensor descriptors, clusters, cooperative launches and the zeroed workspace."""

import contextlib
from dataclasses import dataclass, replace

import numpy as np
import pytest

from preheat import dims
from preheat.compiler import ir, pipeline
from preheat.compiler.codegen import template
from preheat.compiler.codegen.template import SizeClasses, implements
from preheat.compiler.codegen.triton.scan import Scan
from preheat.compiler.codegen.triton.source import Term
from preheat.compiler.codegen.triton.template import Tile
from preheat.dtypes import DType
from preheat.errors import Fail
from preheat.plan import DescriptorType, GpuTarget, IntegerType, Kernel, PointerType
from preheat.runtime.gpu.commands import Fill, KernelLaunch
from tests.support.isolated import run_every_size_class
from tests.support.models import CUDA, noise, open_session, parse_model, plan_for
from tests.support.tuning import EXHAUSTIVE, session_with

HOPPER = GpuTarget.named("sm_90")
IMPORTS = "import triton\nimport triton.language as tl\n\n@triton.jit\n"
PLANES = Kernel(
    "planes",
    IMPORTS
    + """def planes(x, y, addend):
    tile = x.load([tl.program_id(0), 0, 0]) + addend
    at = tl.arange(0, 64)[None, :, None] * 128 + tl.arange(0, 128)[None, None, :]
    tl.store(y + tl.program_id(0) * 64 * 128 + at, tile + x.shape[1] + x.strides[1].to(tl.int32))
""",
    (DescriptorType(DType.FLOAT32, (1, 64, 128)), PointerType(DType.FLOAT32), IntegerType(32)),
)
ARRIVALS = Kernel(
    "arrivals",
    IMPORTS
    + """def arrivals(counter, y):
    seen = tl.atomic_add(counter, 1) + 1
    while seen < tl.num_programs(0):
        seen = tl.atomic_add(counter, 0)
    tl.store(y + tl.program_id(0), seen)
""",
    (PointerType(DType.INT32),) * 2,
    cooperative=True,
)


def build(kernel, target):
    ((_, binary),) = pipeline.build_each([kernel], target, None)
    if isinstance(binary, Fail):
        raise binary
    return binary


def run(device, kernel, commands_for, x, y, in_graph):
    """Runs `commands_for(function, x's address, y's)` twice, and fills `y`."""
    driver = device.driver
    driver.activate()
    with contextlib.ExitStack() as stack:
        stack.callback(driver.destroy_stream, stream := driver.create_stream())
        stack.callback(driver.unload, function := driver.load(kernel, build(kernel, device.target)))
        addresses = [driver.allocate(array.nbytes) for array in (x, y)]
        for address, array in zip(addresses, (x, y), strict=True):
            stack.callback(driver.free, address)
            driver.copy_in(address, array, stream)
        commands = commands_for(function, *addresses)
        if in_graph:
            stack.callback(driver.destroy_graph, graph := driver.build_graph(commands, stream))
        for _ in range(2):
            driver.replay(graph, stream) if in_graph else driver.enqueue(commands, stream)
        driver.copy_out(y, addresses[1], stream)
        driver.synchronize(stream)
    return y


BOTH_WAYS = pytest.mark.parametrize("in_graph", [False, True], ids=["direct", "graph"])


@BOTH_WAYS
@pytest.mark.parametrize("cluster", [1, 2])
def test_a_descriptor_gives_a_view_with_zeros_around_it(hopper, cluster, in_graph):
    def commands_for(function, x, y):
        launch = KernelLaunch(function, 3, [x, y, 124, 3, 50, 100, 60 * 120, 120, 1, 7])
        return [launch, launch._replace(pdl=True)]

    x, y = noise(3, 60, 120), np.zeros((3, 64, 128), np.float32)
    expected = np.pad(x[:, 1:51, 4:104], [(0, 0), (0, 14), (0, 28)]) + 7 + 50 + 120
    run(hopper, replace(PLANES, cluster=cluster), commands_for, x, y, in_graph)
    np.testing.assert_allclose(y, expected, 1e-6)


@BOTH_WAYS
def test_the_blocks_of_a_cooperative_launch_meet_at_a_barrier(hopper, in_graph):
    def commands_for(function, counter, y):
        return [Fill(counter, 0, 4), KernelLaunch(function, 20, [counter, y])]

    counter, y = np.array([1000], np.int32), np.zeros(20, np.int32)
    assert run(hopper, ARRIVALS, commands_for, counter, y, in_graph).tolist() == [20] * 20


def test_an_update_moves_later_replays_and_not_those_that_are_queued(hopper):
    driver, found = hopper.driver, np.zeros((3, 8), np.int32)
    driver.activate()
    with contextlib.ExitStack() as stack:
        stack.callback(driver.destroy_stream, stream := driver.create_stream())
        function = driver.load(ARRIVALS, build(ARRIVALS, hopper.target))
        stack.callback(driver.unload, function)
        stack.callback(driver.free, memory := driver.allocate(found.nbytes))
        driver.copy_in(memory, sevens := found + 7, stream)
        rows = range(memory, memory + found.nbytes, found[0].nbytes)
        first, *later = ([Fill(x, 0, 4), KernelLaunch(function, 4, [x, x + 16])] for x in rows)
        graph = driver.build_graph(first, stream, updatable=True)
        stack.callback(driver.destroy_graph, graph)
        driver.replay(graph, stream)
        for commands in later:
            driver.update_graph(graph, dict(enumerate(commands)))
            driver.replay(graph, stream)
        driver.copy_out(found, memory, stream)
        driver.synchronize(stream)
    assert found.tolist() == [[4, *sevens[0, 1:4], 4, 4, 4, 4]] * 3


@pytest.mark.integration
def test_triton_builds_a_cluster_that_takes_a_descriptor(each_triton):
    binary = build(replace(PLANES, cluster=2), HOPPER)
    assert ".reqnctapercluster 2" in binary.ptx
    assert (len(binary.tensor_maps), binary.hidden_pointers) == (1, 2)


@pytest.mark.integration
def test_a_descriptor_is_refused_without_tma():
    with pytest.raises(Fail, match="the target has no TMA"):
        build(PLANES, GpuTarget.named("sm_80"))


@dataclass(frozen=True)
class GridTile(Tile):
    pass


class GridScan(Scan):
    """The prefix sums of one vector. Blocks publish their totals and meet at a grid barrier."""

    def size_classes(self):
        return SizeClasses((GridTile(1, 256),))

    def is_cooperative(self, tile):
        return True

    def write(self, tile, fused):
        source, anchor = fused.source, self.group.anchor
        blocks = dims.ceildiv(anchor.shape[0], tile.columns)
        at = source.tile_axis("at", 1, tile.columns, source.block(blocks)[0], anchor.shape[0])
        fused.bind(self.group.loops, at.expr)
        terms = fused.element(anchor.inputs[0], self.group.loops)
        shared = source.workspace(DType.INT32, 1 + blocks)
        for line in (
            f"tl.atomic_add({shared} + 1 + block, tl.sum(tl.sum({terms}, 1), 0))",
            f"seen = tl.atomic_add({shared}, 1) + 1",
            f"while seen < tl.num_programs(0): seen = tl.atomic_add({shared}, 0)",
            "others = tl.arange(0, 32)",
            f"earlier = tl.load({shared} + 1 + others, others < block, 0, volatile=True)",
            f"sums = tl.cumsum({terms}, 1) + tl.sum(earlier, 0)",
        ):
            source.line(line)
        fused.provide(anchor, Term("sums", frozenset([at])))
        fused.store([anchor])
        return blocks


TWO_SCANS = parse_model(
    "f (int32[n] x) => (int32[n] y) { s = CumSum(x, axis)  t = CumSum(s, axis)  y = Neg(t) }",
    {"axis": 0},
)


@pytest.fixture
def grid_scan(monkeypatch):
    import preheat.compiler.codegen.triton.templates  # noqa: F401

    monkeypatch.setitem(template._REGISTRY, ir.Scan, list(template._REGISTRY[ir.Scan]))
    implements(ir.Scan, on=GpuTarget, priority=1)(GridScan)


def feeds_of(length):
    return {"x": np.random.default_rng(length).integers(-9, 10, length, np.int32)}


def assert_scanned_twice(feeds, outputs):
    np.testing.assert_array_equal(outputs[0], -feeds["x"].cumsum().cumsum())


def test_a_template_gets_a_workspace_and_a_cooperative_launch(hopper, grid_scan):
    plan = plan_for(TWO_SCANS)
    first, *_ = plan.calls(plan.signature.bind(feeds_of(1000)))
    assert (first.kernel.cooperative, first.blocks, first.workspace) == (True, 4, 20)
    for feeds, outputs in run_every_size_class(TWO_SCANS, [feeds_of(1000)]):
        assert_scanned_twice(feeds, outputs)


def test_the_workspace_is_zero_at_each_launch_of_a_session(hopper, grid_scan, builds):
    session = open_session(TWO_SCANS, CUDA)
    for length in (700, 700, 700, 1500, 1, 0):  # The second call builds a graph.
        assert_scanned_twice(feeds := feeds_of(length), session.run(None, feeds))
    stored = open_session(TWO_SCANS, CUDA)
    assert_scanned_twice(feeds := feeds_of(700), stored.run(None, feeds))
    assert len(builds) == 1


def test_the_tuner_checks_and_times_a_kernel_with_a_workspace(hopper, grid_scan):
    session = session_with(EXHAUSTIVE, CUDA, TWO_SCANS)
    session._backend.observe = (tasks := []).append
    assert_scanned_twice(feeds := feeds_of(700), session.run(None, feeds))
    assert GridTile(1, 256) in tasks[0].outcome.seconds
    assert not any(task.outcome.rejected for task in tasks)


@pytest.mark.integration
def test_triton_builds_a_grid_barrier(each_triton, grid_scan):
    binaries = pipeline.build(plan_for(TWO_SCANS))
    assert any("atom.global" in x.ptx for kernel, x in binaries.items() if kernel.cooperative)
