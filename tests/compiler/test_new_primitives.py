"""A heavy primitive needs a class and a template for each device, and no edit to the compiler."""

import ast
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from preheat import dims
from preheat.compiler import ir, pipeline
from preheat.compiler.codegen.llvm import template as llvm
from preheat.compiler.codegen.template import SizeClasses, implements
from preheat.compiler.codegen.triton import template as triton
from preheat.compiler.frontend.lowered import Lowered
from preheat.compiler.ir import Op, oracle
from preheat.compiler.passes.simplify import simplifier
from preheat.dtypes import DType
from preheat.plan import CPU_TARGETS, CpuTarget, GpuTarget
from preheat.runtime import cpu
from tests.support.isolated import run_lowered
from tests.support.isolated_cpu import run_guarded
from tests.support.models import assert_close, noise

WIDTH = 37
REAL = DType.FLOAT32
TARGETS = [CPU_TARGETS["avx2"], GpuTarget.named("sm_90")]


@dataclass(frozen=True)
class Mirror(ir.Heavy):
    """`[rows, columns]` gives each row minus its reverse, and the sum of each row's ends."""

    result_count = 2
    takes_epilogue = True

    def evaluate(self, operands, shape):
        (x,) = operands
        return [x - x[:, ::-1], x[:, 0] + x[:, -1]]


def mirror(x):
    return ir.results(Mirror(), [x], (x.dtype, x.shape), (x.dtype, x.shape[:1]))


class Mirrored:
    kind, problem = "mirror", "a toy"

    def compute(self, fused, row, column):
        (x,), results = self.group.anchor.inputs, self.group.results
        for loop, place in zip(self.group.loops, (row, column), strict=True):
            fused.bind([loop], place)
        last = x.shape[1] - 1
        for number, (op, *places) in enumerate(
            [(Op.SUB, column, last - column), (Op.ADD, 0, last)]
        ):
            if number in results:
                terms = (fused.element(x, (row, place)) for place in places)
                fused.provide(results[number], fused.operation(op, REAL, *terms))
        fused.finish()


@dataclass(frozen=True)
class SwapRow(ir.Heavy):
    """Gives a matrix's first row, and the matrix with another row written there, in place."""

    is_required: bool = True

    result_count = 2

    @property
    def aliases(self):
        return [ir.Alias(0, self.is_required, result=1)]

    def evaluate(self, operands, shape):
        matrix, row = operands
        return [matrix[0], np.concatenate([row[None], matrix[1:]])]


def swap_row(matrix, row, is_required=True):
    types = (REAL, row.shape), (REAL, matrix.shape)
    return ir.results(SwapRow(is_required), [matrix, row], *types)


class Swapped:
    kind, problem = "swap_row", "a toy"

    def compute(self, fused, _, column):
        matrix, row = self.group.anchor.inputs
        terms = fused.element(matrix, (0, column)), fused.element(row, (column,))
        for number, position in enumerate([(column,), (0, column)]):
            if number in self.group.results:
                fused.put(self.group.results[number], position, terms[number])


class OnCpu(llvm.LlvmTemplate):
    def size_classes(self):
        return SizeClasses((llvm.Tile(1, 1),))

    def write(self, tile, fused):
        rows = dims.product(self.group.anchor.shape[:-1])
        with fused.builder.tasks(rows) as (row,):
            for column in fused.builder.vectors(WIDTH):
                self.compute(fused, row, column)
        return llvm.ParallelWork(rows, rows * WIDTH)


class OnGpu(triton.TritonTemplate):
    def size_classes(self):
        return SizeClasses((triton.Tile(1, 64),))

    def write(self, tile, fused):
        rows = dims.product(self.group.anchor.shape[:-1])
        (row,) = fused.source.block(rows)
        self.compute(fused, row, fused.source.tile_axis("column", 1, tile.columns, 0, WIDTH).expr)
        return rows


@implements(Mirror, on=CpuTarget)
class CpuMirror(Mirrored, OnCpu): ...


@implements(Mirror, on=GpuTarget)
class GpuMirror(Mirrored, OnGpu): ...


@implements(SwapRow, on=CpuTarget)
class CpuSwapRow(Swapped, OnCpu): ...


@implements(SwapRow, on=GpuTarget)
class GpuSwapRow(Swapped, OnGpu): ...


def with_prologue_and_epilogues(x, bias):
    differences, ends = mirror(x * 2)
    return (differences + bias).at_least(0) * ir.insert_axes(ends, [1]), ends + 1


def in_a_loop(x, bias):
    def body(_, state):
        differences, ends = mirror(state[0] + bias)
        old, new = swap_row(differences * 0.5, bias)
        return [new], [ends, old]

    (final,), stacked = ir.loop(ir.counter("step", 3), 3, [x], body)
    return final, *stacked


def twice(x, bias):
    differences, ends = mirror(x)
    return mirror(differences + bias)[0], ends


def base_is_read_later(x, bias):
    base = x + 1
    return *swap_row(base, bias), mirror(base)[0]


GRAPHS = {
    "both": lambda x, _: mirror(x),
    "first": lambda x, _: mirror(x)[:1],
    "second": lambda x, _: mirror(x)[1:],
    "second-before-first": lambda x, _: mirror(x)[::-1],
    "fused": with_prologue_and_epilogues,
    "twice": twice,
    "reduced": lambda x, _: [ir.reduce(Op.MAX, y, [y.rank - 1]) for y in mirror(x)],
    "sliced": lambda x, _: [ir.narrow(y, 0, 0, 1) for y in mirror(x)],
    "in-place": swap_row,
    "in-place-unused": lambda x, bias: swap_row(x, bias)[:1],
    "in-place-in-scratch": lambda x, bias: mirror(swap_row(x, bias)[1]),
    "base-is-read-later": base_is_read_later,
    "loop": in_a_loop,
}


def lowered(build):
    x = ir.Value(ir.Input("x"), (), REAL, (dims.Symbol("rows", 1).expr, WIDTH))
    bias = ir.Value(ir.Input("bias"), (), REAL, (WIDTH,))
    graph = simplifier().graph(ir.Graph(tuple(build(x, bias))))
    names = tuple(f"y{number}" for number in range(len(graph.outputs)))
    ranks, symbols = {"x": 2, "bias": 1}, {"rows": ("x", 0)}
    return Lowered(graph, names, dims.Assumptions({"rows": 5}), ranks, symbols, {})


CALLS = [{"x": noise(rows, WIDTH), "bias": noise(WIDTH)} for rows in (1, 5)]


def assert_matches_oracle(model, feeds, got):
    assert_close(got, oracle.run(model.graph, feeds, model.signature.bind(feeds)))


def test_the_oracle_takes_the_primitives_definition():
    x, bias = CALLS[1].values()
    ends = 2 * (x[:, 0] + x[:, -1])
    wanted = np.maximum(2 * (x - x[:, ::-1]) + bias, 0) * ends[:, None], ends + 1
    assert_matches_oracle(lowered(with_prologue_and_epilogues), CALLS[1], list(wanted))


@pytest.mark.parametrize("name", GRAPHS)
def test_a_new_primitive_runs_on_a_cpu(name):
    model = lowered(GRAPHS[name])
    results = run_guarded(pipeline.plan_by_rule(model, cpu.host_target()), CALLS)
    for feeds, got in zip(CALLS, results, strict=True):
        assert_matches_oracle(model, feeds, got)


@pytest.mark.parametrize("name", GRAPHS)
def test_a_new_primitive_runs_on_a_gpu(cuda, name):
    model = lowered(GRAPHS[name])
    for feeds, got in run_lowered(model, CALLS):
        assert_matches_oracle(model, feeds, got)


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_its_prologue_and_both_epilogues_join_its_kernel(target):
    plan = pipeline.plan_by_rule(lowered(with_prologue_and_epilogues), target)
    assert [step.kind for step in plan.steps] == ["mirror"]
    assert not plan.slots


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("name", ["first", "second"])
def test_a_result_that_is_not_used_has_no_buffer(target, name):
    (step,) = pipeline.plan_by_rule(lowered(GRAPHS[name]), target).steps
    assert len(step.launches[0].buffers) == 2


def test_an_optional_alias_lets_the_caller_bind_an_output_to_an_input():
    def in_place(build):
        plan = pipeline.plan_by_rule(lowered(build), TARGETS[0])
        return [(plan.inputs[x].name, plan.outputs[y].name) for x, y in plan.in_place]

    assert in_place(lambda x, bias: swap_row(x, bias, False)) == [("x", "y1")]
    assert not in_place(lambda x, bias: [*swap_row(x, bias, False), x + 1])


def heavy_primitives(base=ir.Heavy):
    for kind in base.__subclasses__():
        yield kind.__name__
        yield from heavy_primitives(kind)


def test_the_scheduler_names_no_heavy_primitive():
    compiler, heavy = Path(pipeline.__file__).parent, set(heavy_primitives())
    assert {"Matmul", "Scatter", "Collective"} <= heavy
    general = ["codegen/fused.py", "codegen/assemble.py", "ir/oracle.py", "ir/heavy.py"]
    for path in [*compiler.glob("schedule/*.py"), *(compiler / name for name in general)]:
        nodes = ast.walk(ast.parse(path.read_text("utf-8")))
        names = {getattr(node, field, None) for node in nodes for field in ("id", "attr", "name")}
        assert not names & heavy, path.name
