"""Lowers a model node by node, starting again whenever more is learned about its inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

from preheat import dims, errors
from preheat.compiler import ir
from preheat.compiler.frontend.lowered import Lowered, NeedsExample
from preheat.compiler.frontend.onnx.context import Context, Misfit
from preheat.compiler.frontend.onnx.inputs import Inputs
from preheat.compiler.frontend.onnx.model import Model, Node
from preheat.compiler.ir import Origin, Value
from preheat.compiler.passes.simplify import simplifier
from preheat.dtypes import Array


def lower(
    model: Model,
    feeds: Mapping[str, Array] | None,
    sizes: Mapping[str, tuple[int, ...]] | None = None,
) -> Lowered:
    """The variant that serves `feeds`, which must already fit the model's declarations.

    Without feeds, the shapes that `sizes` does not give are guessed, and whatever fault a real
    call might avoid raises `NeedsExample`.
    """
    inputs = Inputs(model.interface, feeds, sizes or {})
    graph = None
    try:
        while graph is None:
            with suppress(dims.Refined):
                graph = _lower_graph(model, inputs)
    except errors.InvalidArgument as error:
        if feeds is None:
            raise NeedsExample(f"The guessed sizes do not suit the model. {error}") from None
        raise
    names = tuple(output.name for output in model.interface.outputs)
    return Lowered(graph, names, inputs.assumptions, inputs.ranks, inputs.symbols, inputs.pinned)


def _lower_graph(model: Model, inputs: Inputs) -> ir.Graph:
    simplify = simplifier()
    given = {name: ir.constant(data) for name, data in model.initializers.items()} | inputs.values()
    values = {name: simplify(value) for name, value in given.items()}
    for position, node in enumerate(model.nodes):
        origin = Origin(position, node.op_type, node.name)
        operands = [values[name] if name else None for name in node.inputs]
        results = _lower_node(node, origin, operands, inputs)
        for name, result in zip(node.outputs, results, strict=False):
            if name:
                values[name] = simplify(result, [origin])
    for output in model.interface.outputs:
        if (dtype := values[output.name].dtype) is not output.dtype:
            raise errors.InvalidGraph(
                f"The output {output.name!r} is declared {output.dtype}, but is {dtype}."
            )
    return ir.Graph(tuple(values[output.name] for output in model.interface.outputs))


def _lower_node(
    node: Node, origin: Origin, operands: Sequence[Value | None], inputs: Inputs
) -> Sequence[Value]:
    """Lowerings say only what is wrong. This adds where, and decides whose fault it is."""
    try:
        node.schema.check_types([None if x is None else x.dtype for x in operands])
    except errors.InvalidGraph as fault:
        raise errors.InvalidGraph(f"Invalid {node}: {fault}.") from None
    try:
        context = Context(inputs, origin, len(node.outputs))
        results = node.lowering(context, operands, node.attributes)
        if any(node.outputs[len(results) :]):
            raise errors.NotImplemented(f"output {len(results) + 1} of {node.op_type}")
    except Misfit as misfit:
        raise _explain(misfit, node, inputs) from None
    except errors.InvalidGraph as fault:
        if inputs.ranks_may_vary:
            raise errors.InvalidArgument(_blame_all(inputs, node, str(fault))) from None
        raise errors.InvalidGraph(f"Invalid {node}: {fault}.") from None
    except errors.NotImplemented as feature:
        raise errors.NotImplemented(f"Not supported: {feature}, in {node}.") from None
    except NeedsExample as need:
        raise NeedsExample(f"Cannot compile {node} before the first call: {need}.") from None
    return results


def _explain(misfit: Misfit, node: Node, inputs: Inputs) -> Exception:
    reason = misfit.reason.format(*map(inputs.assumptions.value, misfit.sizes))
    symbols = {str(symbol) for size in misfit.sizes for symbol in dims.variables(size)}
    culprits = [
        f"axis {axis} of input {name!r}, whose shape is {inputs.example_shape(name)}"
        for symbol, (name, axis) in inputs.symbols.items()
        if symbols & set(map(str, dims.variables(inputs.assumptions.sizes[symbol])))
    ]
    if culprits:
        return errors.InvalidArgument(
            f"The inputs do not fit {node}: {reason}. Check {_some(culprits, '; ')}."
        )
    if inputs.assumptions.guards or inputs.ranks_may_vary:
        return errors.InvalidArgument(_blame_all(inputs, node, reason))
    return errors.InvalidGraph(f"Invalid {node}: {reason}.")


def _blame_all(inputs: Inputs, node: Node, reason: str) -> str:
    described = [
        f"{name!r} is {inputs.pinned[name].tolist()}"
        if name in inputs.pinned
        else f"{name!r} has shape {inputs.example_shape(name)}"
        for name in inputs.ranks
    ]
    return f"The inputs do not fit {node}: {reason}. Input {_some(described, ', ')}."


def _some(items: Sequence[str], separator: str, shown: int = 6) -> str:
    more = [f"and {len(items) - shown} more"] if len(items) > shown else []
    return separator.join([*items[:shown], *more])
