"""Rules that compose views, and that find them in joins, gathers and reductions."""

from __future__ import annotations

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Op, Value
from preheat.compiler.passes.rewrite import RuleSet
from preheat.compiler.passes.simplify.folding import FOLDABLE
from preheat.compiler.passes.simplify.formulas import as_formula, needs_a_position, variables_of
from preheat.dims import Dim

RULES = RuleSet()


@RULES.on(ir.Reindex, ir.Iota, *FOLDABLE)
def forget_empty(value: Value, _: object) -> Value | None:
    """A tensor with no elements depends on nothing."""
    if 0 not in value.shape or ir.uniform(value) is not None:
        return None
    return ir.full(value.shape, 0, value.dtype)


@RULES.on(ir.Reindex)
def drop_proven_tests(value: Value, op: ir.Reindex) -> Value | None:
    needed = tuple(dict.fromkeys(test for test in op.valid if not dims.is_nonnegative(test)))
    if op.valid and (
        0 in value.inputs[0].shape or any(dims.proves_at_least(-1, t) for t in needed)
    ):
        return ir.full(value.shape, op.fill, value.dtype)
    if needed == op.valid:
        return None
    reduced = ir.Reindex(op.index, needed, op.fill if needed else 0)
    return Value(reduced, value.inputs, value.dtype, value.shape)


@RULES.on(ir.Reindex)
def drop_identity_view(value: Value, op: ir.Reindex) -> Value | None:
    (source,) = value.inputs
    same = source.shape == value.shape and op.index == ir.axes(value.shape) and not op.valid
    return source if same else None


@RULES.on(ir.Reindex)
def compose_views(value: Value, outer: ir.Reindex) -> Value | None:
    (middle,) = value.inputs
    inner = middle.op
    if not isinstance(inner, ir.Reindex):
        return None
    if outer.valid and inner.valid and outer.exact_fill != inner.exact_fill:
        return None
    index = ir.at(inner.index, middle.shape, outer.index)
    valid = (*outer.valid, *ir.at(inner.valid, middle.shape, outer.index))
    inverse = None
    if outer.inverse is not None and inner.inverse is not None:
        inverse = ir.at(outer.inverse, middle.shape, inner.inverse)
    composed = ir.Reindex(index, valid, outer.fill if outer.valid else inner.fill, inverse)
    return Value(composed, middle.inputs, value.dtype, value.shape, value.origins | middle.origins)


@RULES.on(ir.Reindex)
def view_of_iota(value: Value, op: ir.Reindex) -> Value | None:
    (source,) = value.inputs
    if not isinstance(source.op, ir.Iota) or op.valid:
        return None
    return ir.iota(value.shape, *ir.at([source.op.formula], source.shape, op.index))


@RULES.on(ir.Concat)
def drop_empty_parts(value: Value, op: ir.Concat) -> Value | None:
    parts = [part for part in value.inputs if part.shape[op.axis] != 0]
    if len(parts) == 1:
        return parts[0]
    return ir.concat(parts, op.axis) if 0 < len(parts) < len(value.inputs) else None


@RULES.on(ir.Concat)
def rejoin_slices(value: Value, op: ir.Concat) -> Value | None:
    """Views that each carry on where the one before stops are one view."""
    first = value.inputs[0]
    if not isinstance(first.op, ir.Reindex):
        return None
    index = ir.at(first.op.index, first.shape, ir.axes(value.shape))
    start: Dim = 0
    for part in value.inputs:
        position = [along + start * (a == op.axis) for a, along in enumerate(ir.axes(part.shape))]
        if (part.op, part.inputs) != (
            ir.Reindex(ir.at(index, value.shape, position)),
            first.inputs,
        ):
            return None
        start += part.shape[op.axis]
    return ir.view(first.inputs[0], value.shape, index)


@RULES.on(ir.Gather)
def gather_by_formula(value: Value, _: ir.Gather) -> Value | None:
    """A gather whose coordinates are formulas, and in range, is a view."""
    source, *coordinates = value.inputs
    index = []
    for along, extent in zip(coordinates, source.shape, strict=True):
        if (formula := as_formula(along)) is None:
            return None
        index.append(formula + extent if dims.proves_at_least(-1, formula) else formula)
    in_range = all(map(dims.proves_within, index, source.shape))
    return ir.view(source, value.shape, index) if in_range else None


@RULES.on(ir.Reduce)
def reduce_nothing(value: Value, op: ir.Reduce) -> Value | None:
    (source,) = value.inputs
    count = dims.product(source.shape[axis] for axis in op.axes)
    if count == 0:
        return ir.full(value.shape, ir.identity_of(op.op, value.dtype), value.dtype)
    return ir.reshape(source, value.shape) if count == 1 else None


@RULES.on(ir.Reduce)
def sum_of_one_hot(value: Value, op: ir.Reduce) -> Value | None:
    """The sum along a row in which one element is picked is that element.

    The gradient of a cross-entropy has such a sum, over the whole vocabulary.
    """
    if op.op is not Op.ADD or len(op.axes) != 1:
        return None
    picked = _picked(value.inputs[0], op.axes[0])
    return picked and picked + 0  # A sum is never -0.0.


def _picked(rows: Value, axis: int) -> Value | None:
    """The sum along `axis`, if `rows` is `where(position == place, number, 0)`, perhaps cast."""
    if rows.applies(Op.CAST):
        picked = _picked(rows.inputs[0], axis)
        return picked and Value(rows.op, (picked,), rows.dtype, picked.shape)
    if not rows.applies(Op.WHERE) or ir.uniform(rows.inputs[2]) != 0:
        return None
    hits, number, _ = rows.inputs
    counter = ir.Iota(ir.axes(rows.shape)[axis])
    others = [x for x in hits.inputs if x.op != counter]
    if not hits.applies(Op.EQUAL) or len(others) != 1:
        return None
    if not all(_repeats_along(x, axis) for x in (number, *others)):
        return None
    number, place = (ir.select(x, axis, 0) for x in (number, *others))
    return ir.where((place >= 0) & (place < ir.iota(place.shape, rows.shape[axis])), number, 0)


def _repeats_along(x: Value, axis: int) -> bool:
    if not isinstance(x.op, ir.Reindex) or needs_a_position(x, x.shape[axis]):
        return False
    return dims.as_atom(ir.axes(x.shape)[axis]) not in variables_of(x)
