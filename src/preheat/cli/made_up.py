"""Valid inputs for a model, found by lowering it."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from preheat import dims
from preheat.compiler.frontend.onnx import Lowered, Model, NeedsExample, NeedsHost, lower
from preheat.compiler.ir import Value, primitives
from preheat.dtypes import Array
from preheat.engine.feeds import check_names, check_shape
from preheat.errors import InvalidArgument
from preheat.plan import Declaration

Shapes = Mapping[str, tuple[int, ...]]


def make_up_inputs(model: Model, shapes: Shapes) -> dict[str, Array]:
    """Seeded values. Sizes that `shapes` leaves free are the compiler's guess, which it checks."""
    declared = {entry.name: entry for entry in model.interface.inputs}
    check_names("input", shapes, declared)
    for name, shape in shapes.items():
        check_shape(declared[name], shape)
    try:
        lowered = lower(model, None, shapes)
    except NeedsHost as need:
        lowered = need.so_far
    except NeedsExample as reason:
        raise InvalidArgument(
            "Cannot make up inputs for this model. Give --inputs, or other sizes with --shape. "
            f"{reason}"
        ) from None
    limits = _index_limits(lowered)
    rng = np.random.default_rng(0)
    # The compiler may have bent a size to fit. The user's own must stand, or be refused.
    return {
        name: _values(entry, shapes.get(name, _shape(entry, lowered)), limits.get(name), rng)
        for name, entry in declared.items()
    }


def _shape(declared: Declaration, lowered: Lowered) -> tuple[int, ...]:
    lengths = dict(enumerate(declared.shape or ()))
    for symbol, (name, axis) in lowered.signature.symbols.items():
        if name == declared.name:
            lengths[axis] = lowered.assumptions.witness[symbol]
    return tuple(int(lengths[axis] or 0) for axis in range(len(lengths)))


def _values(
    declared: Declaration, shape: tuple[int, ...], limit: int | None, rng: np.random.Generator
) -> Array:
    dtype = declared.dtype
    if "mask" in declared.name.lower():
        return np.ones(shape, dtype.numpy)
    if dtype.is_float:
        return rng.standard_normal(shape).astype(dtype.numpy)
    if limit is None:
        return np.ones(shape, dtype.numpy)
    # Half of the table leaves room for an offset that the model may add.
    highest = min(max(limit - 1, 0) // 2, int(dtype.highest))
    return rng.integers(0, highest, shape, endpoint=True).astype(dtype.numpy)


def _index_limits(lowered: Lowered) -> dict[str, int]:
    """For each input that is used as an index, the length of the shortest axis that it indexes."""
    origins: dict[Value, set[str]] = {}
    limits: dict[str, int] = {}
    for value in lowered.graph.values:
        if isinstance(value.op, primitives.Gather):
            table, *coordinates = value.inputs
            for extent, coordinate in zip(table.shape, coordinates, strict=True):
                length = int(dims.evaluate(extent, lowered.assumptions.witness))
                for name in origins.get(coordinate, ()):
                    limits[name] = min(length, limits.get(name, length))
        if isinstance(value.op, primitives.Input) and value.dtype.is_integer:
            origins[value] = {value.op.name}
        elif value.dtype.is_integer:
            origins[value] = {name for x in value.inputs for name in origins.get(x, ())}
    return limits
