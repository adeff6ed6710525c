"""Heavy primitives: those that anchor a kernel, which a template of their own writes.

The scheduler and the oracle know a heavy primitive only by the traits that `Heavy` declares. Every
default is safe, so a new primitive needs only `evaluate`, and states the rest to be faster.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from preheat import dims
from preheat.compiler.ir.graph import Graph
from preheat.compiler.ir.primitives import Concat, Primitive, Reindex, Result
from preheat.compiler.ir.value import Value
from preheat.dims import Dim, Shape
from preheat.dtypes import Array, DType

FEW_ROWS = 256
"""Up to this M, as in a step of decoding, a matmul mostly waits for its weights."""


class Alias(NamedTuple):
    """An update in place: a result that has an operand's buffer, as in XLA's aliasing."""

    operand: int
    is_required: bool
    """If so, the result's buffer always holds the operand, row-major, when the kernel starts.

    If not, it does only where the caller binds a graph's output to the memory of its input. The
    kernel must then compare the two pointers, and copy the operand if they differ.
    """
    result: int = 0


class Heavy(Primitive, ABC):
    """A primitive that a template computes. A class attribute may override any property.

    Methods take `value`, the node that applies the primitive.
    """

    @abstractmethod
    def evaluate(self, operands: Sequence[Array], shape: tuple[int, ...]) -> Array | list[Array]:
        """The definition, in NumPy: the result, whose shape is given, or a list of several.

        Half-precision operands arrive as float32, and results stay so.
        """

    @property
    def result_count(self) -> int:
        """With more than one, the node is a tuple. See `results`."""
        return 1

    @property
    def takes_epilogue(self) -> bool:
        """Whether elementwise work on the results can be fused into the kernel.

        The template then gives each element to `Fused.provide`. If not, it writes them in an order
        of its own, with `Fused.put`.
        """
        return False

    @property
    def merges_neighbors(self) -> bool:
        """Whether the epilogue may also take in kernels that only pass over the same tensors."""
        return False

    @property
    def tile_operands(self) -> Sequence[int]:
        """The operands that are loaded in tiles, for tensor cores.

        Each is kept in memory, or is a view of what is. The others may be fused as a prologue.
        """
        return ()

    @property
    def is_decoding(self) -> bool:
        """Whether only a step of decoding has it, where latency is what counts."""
        return False

    @property
    def is_row_wise(self) -> bool:
        """Whether its arithmetic is the same however many rows a launch has."""
        return False

    @property
    def only_multiplies(self) -> bool:
        """Whether its operands go to tensor cores as they lie, and its result to an epilogue."""
        return False

    @property
    def aliases(self) -> Sequence[Alias]:
        """The results that update an operand in place."""
        return ()

    @property
    def is_extern(self) -> bool:
        """Whether the runtime runs it by a call of its own, like Inductor's extern kernels.

        Its first operand is then row-major, its result is in scratch, and it overlaps no kernel.
        """
        return False

    def reads(self, value: Value, position: Shape) -> list[Shape]:
        """For each operand, the position that the result's element at `position` depends on.

        A fresh index stands for every position along its axis.
        """
        return [anywhere(x.shape) for x in value.inputs]

    def sliceable_axes(self, value: Value) -> list[Mapping[int, int]]:
        """For each operand, its axes that run along an axis of the result, each with that axis.

        Slicing those operands along them gives the same slice of the result.
        """
        return [{} for _ in value.inputs]

    def preferred_orders(self, value: Value) -> Mapping[int, Sequence[int]]:
        """By operand, the order of axes in memory, outermost first, that it is read quickest in."""
        return {}

    def sibling_key(self, value: Value) -> Hashable:
        """For horizontal fusion: the template can compute nodes with equal keys in one kernel."""
        return None

    def main_loop_length(self, value: Value) -> Dim:
        """How long each block runs, as a GEMM's K. Of independent kernels, the longest go first."""
        return 0

    def weight_reuse(self, value: Value) -> Dim | None:
        """If it has constant weights, how many rows each serves: M, which is 1 in a GEMV."""
        return None


def anywhere(shape: Sequence[Dim]) -> Shape:
    """A position that stands for every element of a tensor."""
    return tuple(dims.index(f"any{axis}", extent) for axis, extent in enumerate(shape))


def same_axes(axes: Iterable[int]) -> dict[int, int]:
    """For `Heavy.sliceable_axes`: axes that have one number in an operand and in the result."""
    return {axis: axis for axis in axes}


def results(op: Heavy, operands: Iterable[Value], *types: tuple[DType, Shape]) -> list[Value]:
    """Apply `op`, and give a value for each of its results, which have these types and shapes.

    With several, each is a `Result` of one node, as with XLA's get-tuple-element. That node is a
    tuple: nothing else reads it, and it has no buffer. It carries the first result's type and
    shape, over which its kernel loops. So the first may be empty only where all are. A result that
    nothing uses is not stored.
    """
    assert len(types) == op.result_count
    node = Value(op, tuple(operands), *types[0])
    if op.result_count == 1:
        return [node]
    # An epilogue has to find every result's element at a point of the kernel's loops.
    assert not op.takes_epilogue or all(x == node.shape[: len(x)] for _, x in types)
    return [Value(Result(number), (node,), *each) for number, each in enumerate(types)]


def is_tuple(value: Value) -> bool:
    return isinstance(value.op, Heavy) and value.op.result_count > 1


def used_results(graph: Graph, node: Value) -> dict[int, Value]:
    """The results of a heavy primitive that the graph uses, by number."""
    if not is_tuple(node):
        return {0: node}
    return {x.op.number: x for x in graph.users[node] if isinstance(x.op, Result)}


def producer(result: Value) -> tuple[Value, int]:
    """The node that computes a tensor, and which of its results the tensor is."""
    return (result.inputs[0], result.op.number) if isinstance(result.op, Result) else (result, 0)


def joins_results(value: Value) -> bool:
    """Whether it is a concat of one node's results, which that kernel writes in place.

    This is concat elision. `Fused.put` does it, so it is for primitives with no epilogue.
    """
    if not isinstance(value.op, Concat) or not all(isinstance(x.op, Result) for x in value.inputs):
        return False
    node, *others = {x.inputs[0] for x in value.inputs}
    return isinstance(node.op, Heavy) and not (others or node.op.takes_epilogue)


def overwritten(result: Value, *, is_required: bool) -> Value | None:
    """The operand that `result` updates in place, by an alias of that kind."""
    node, number = producer(result)
    if isinstance(node.op, Heavy) and not is_tuple(result):
        for alias in node.op.aliases:
            if (alias.result, alias.is_required) == (number, is_required):
                return node.inputs[alias.operand]
    return None


def tile_operands(value: Value) -> tuple[Value, ...]:
    """The operands that a template feeds to tensor cores."""
    numbers = value.op.tile_operands if isinstance(value.op, Heavy) else ()
    return tuple(value.inputs[number] for number in numbers)


def tile_source(operand: Value) -> Value:
    """What must be in memory for `operand` to be read a tile at a time."""
    is_plain_view = isinstance(operand.op, Reindex) and operand.op.fill == 0
    return operand.inputs[0] if is_plain_view else operand
