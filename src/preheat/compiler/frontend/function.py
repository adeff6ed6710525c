"""The front end for a Python function over the IR."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from preheat import dims, errors
from preheat.compiler import ir
from preheat.compiler.frontend.lowered import Lowered
from preheat.compiler.passes.simplify import simplifier
from preheat.plan import Interface


def lower(
    name: str,
    function: Callable[..., Sequence[ir.Value]],
    interface: Interface,
    shapes: Mapping[str, tuple[int, ...]],
    guesses: Mapping[str, int],
) -> Lowered:
    """Each named axis is a symbol. Axes that share a name must be equal, which guards enforce.

    The hints come from `shapes`, by input, or else from `guesses`, by the name of the axis.
    """
    symbols: dict[str, tuple[str, int]] = {}
    hints: dict[str, int] = {}
    labels: dict[str, str] = {}
    axes: dict[str, list[int | str]] = {x.name: [] for x in interface.inputs}
    for x in interface.inputs:
        for axis, length in enumerate(x.shape or ()):
            assert length is not None, "every free axis has a name"
            if isinstance(length, str):
                symbol = f"s{len(symbols)}"
                symbols[symbol], labels[symbol] = (x.name, axis), length
                hints[symbol] = shapes[x.name][axis] if shapes else guesses[length]
            axes[x.name].append(length if isinstance(length, int) else symbol)
    assumptions, first = dims.Assumptions(hints), dict[str, str]()
    for symbol, label in labels.items():
        if hints[namesake := first.setdefault(label, symbol)] != hints[symbol]:
            raise errors.InvalidArgument(f"The inputs of {name} differ in their {label!r}.")
        with suppress(dims.Refined):
            assumptions.assume(dims.equal(assumptions.sizes[symbol], assumptions.sizes[namesake]))

    def shape_of(name: str) -> dims.Shape:
        return tuple(n if isinstance(n, int) else assumptions.sizes[n] for n in axes[name])

    inputs = (ir.Value(ir.Input(x.name), (), x.dtype, shape_of(x.name)) for x in interface.inputs)
    simplify, origins = simplifier(), [ir.Origin(0, name, "")]
    graph = ir.Graph(tuple(simplify(x, origins) for x in function(*inputs)))
    ranks = {name: len(lengths) for name, lengths in axes.items()}
    return Lowered(graph, tuple(x.name for x in interface.outputs), assumptions, ranks, symbols, {})
