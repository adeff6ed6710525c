"""Identities that hold on every device."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Graph, Op, Value, oracle, symbolic
from preheat.compiler.passes.rewrite import Rewriter, RuleSet
from preheat.dims import Dim
from preheat.dtypes import DType

RULES = RuleSet()
_COMPUTED = (ir.Elementwise, ir.Concat, ir.Gather, ir.Reduce, ir.Matmul, ir.Conv)
_SOLITARY = (ir.Scatter, ir.Scan, ir.TopK, ir.WalkTrees)
_FREE_ELEMENTS = 4096
"""Folding may always produce a constant of this size, however small its operands."""
_FREE_WORK = 1 << 22
"""And it may always read this many elements, however few of them are stored."""


def simplifier() -> Rewriter:
    return Rewriter(RULES)


def replace(graph: Graph, replacements: Mapping[Value, Value]) -> Graph:
    """Put each replacement, which may be built on the graph's values, in place and simplify."""
    return Rewriter(RULES, replacements).graph(graph) if replacements else graph


@RULES.on(ir.Reindex, ir.Iota, *_COMPUTED, *_SOLITARY)
def forget_empty(value: Value, _: object) -> Value | None:
    """A tensor with no elements depends on nothing."""
    if 0 not in value.shape or ir.uniform(value) is not None:
        return None
    return ir.full(value.shape, 0, value.dtype)


# Views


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
    if outer.valid and inner.valid and repr(outer.fill) != repr(inner.fill):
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
        if (formula := _formula(along)) is None:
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
    """A sum of `where(position == pick, x, 0)` is x, if the pick is a position."""
    (summand,) = value.inputs
    if op.op is not Op.ADD or len(op.axes) != 1 or not summand.applies(Op.WHERE):
        return None
    (axis,), (hits, x, otherwise) = op.axes, summand.inputs
    position = ir.axes(summand.shape)[axis]
    if ir.uniform(otherwise) != 0 or not hits.applies(Op.EQUAL):
        return None
    counter, pick = hits.inputs
    is_steady = all(
        isinstance(y.op, ir.Reindex) and dims.as_atom(position) not in _variables(y)
        for y in (pick, x)
    )
    if counter.op != ir.Iota(position) or not is_steady:
        return None
    pick, length = ir.select(pick, axis, 0), ir.sizes([summand.shape[axis]], [])
    return ir.where((pick >= 0) & (pick < length), ir.select(x, axis, 0), 0)


# Folding


@RULES.on(ir.Reindex, *_COMPUTED, *_SOLITARY)
def fold_constants(value: Value, op: object) -> Value | None:
    """Compute now what needs no input, unless that would expand a broadcast."""
    sources = [x.inputs[0] if isinstance(x.op, ir.Reindex) else x for x in value.inputs]
    static = all(x.is_static for x in (value, *value.inputs, *sources))
    if not static or not all(isinstance(x.op, ir.Constant | ir.Iota) for x in sources):
        return None
    if any(isinstance(v, dims.Symbol) for x in (value, *value.inputs) for v in _variables(x)):
        return None
    stored = sum(dims.evaluate(x.size, {}) for x in sources if isinstance(x.op, ir.Constant))
    if not isinstance(op, ir.Reindex):
        allowed = max(stored, _FREE_ELEMENTS)
    else:
        allowed = 2 * stored if op.valid else stored
    if dims.evaluate(value.size, {}) > allowed or (0 in value.shape and isinstance(op, ir.Reindex)):
        return None
    if any(dims.evaluate(x.size, {}) > max(4 * stored, _FREE_WORK) for x in value.inputs):
        return None
    (data,) = oracle.run(Graph((value,)), {}, {})
    return ir.constant(data)


@RULES.on(ir.Quantize, ir.Dequantize)
def spell_out_constant_conversion(value: Value, op: object) -> Value | None:
    """So that it folds. Weights keep their codes, for the product that will read them."""
    are_weights = isinstance(op, ir.Dequantize) and value.rank > 1
    is_known = isinstance(value.inputs[0].op, ir.Constant) and not are_weights
    return ir.spelled_out(value) if is_known or 0 in value.shape else None


def _variables(value: Value) -> set[dims.Symbol | dims.Index]:
    match value.op:
        case ir.Reindex(index, valid):
            return {v for formula in (*index, *valid) for v in dims.variables(formula)}
        case ir.Iota(formula):
            return set(dims.variables(formula))
    return set()


@RULES.on(ir.Reindex, ir.Elementwise, ir.Concat, ir.Gather, ir.Reduce)
def fold_sizes(value: Value, _: object) -> Value | None:
    """Do arithmetic on shapes symbolically."""
    sources = [x.inputs[0] if isinstance(x.op, ir.Reindex) else x for x in value.inputs]
    leaves = all(isinstance(x.op, ir.Sizes | ir.Constant | ir.Iota) for x in sources)
    if not leaves or not any(isinstance(x.op, ir.Sizes) for x in sources):
        return None
    if (entries := symbolic.entries(value)) is None:
        return None
    return ir.sizes(entries, [dims.evaluate(n, {}) for n in value.shape], value.dtype)


def _formula(value: Value) -> Dim | None:
    """An int64 tensor as a formula of the position, if it is one."""
    if value.dtype is not DType.INT64:
        return None
    if isinstance(value.op, ir.Iota):
        return value.op.formula
    index = ir.axes(value.shape)
    if isinstance(value.op, ir.Reindex) and not value.op.valid:
        index, value = value.op.index, value.inputs[0]
    if isinstance(value.op, ir.Sizes) and value.size == 1:
        return value.op.entries[0]
    if isinstance(value.op, ir.Constant) and value.size != 0:
        numbers = value.op.data.reshape(-1)
        step = int(numbers[1]) - int(numbers[0]) if numbers.size > 1 else 0
        small = -(2**31) < numbers.min() <= numbers.max() < 2**31
        if small and (np.diff(numbers) == step).all():
            return int(numbers[0]) + step * dims.flatten(index, value.shape)
    return None


@RULES.on(ir.Elementwise)
def fold_formulas(value: Value, op: ir.Elementwise) -> Value | None:
    """Keep arithmetic on positions as a formula, and decide the comparisons that bounds can."""
    if not any(isinstance(x.op, ir.Iota) for x in value.inputs):
        return None
    match op.op, *map(_formula, value.inputs):
        case Op.ADD, int() | dims.Expr() as a, int() | dims.Expr() as b:
            return _small_iota(value, a + b)
        case Op.SUB, int() | dims.Expr() as a, int() | dims.Expr() as b:
            return _small_iota(value, a - b)
        case Op.MUL, int() | dims.Expr() as a, int() | dims.Expr() as b:
            return _small_iota(value, a * b)
        case Op.LESS | Op.LESS_EQUAL, int() | dims.Expr() as a, int() | dims.Expr() as b:
            answer = dims.at_least(b, a + int(op.op is Op.LESS)).decide()
            return None if answer is None else ir.full(value.shape, answer, DType.BOOL)
    return None


def _small_iota(value: Value, formula: Dim) -> Value | None:
    """Formulas are exact, so leave alone whatever might be meant to wrap around."""
    tame = all(abs(factor) < 2**31 and len(m) <= 2 for m, factor in dims.terms(formula))
    return ir.iota(value.shape, formula) if tame else None


# Arithmetic


@RULES.on(ir.Elementwise)
def drop_neutral_operand(value: Value, op: ir.Elementwise) -> Value | None:
    """x * 1 and the like. A float x + 0 stays: it turns -0.0 into 0.0."""
    numbers = [ir.uniform(operand) for operand in value.inputs]
    if op.op is Op.WHERE and numbers[0] is not None:
        return value.inputs[1 if numbers[0] else 2]
    if op.op in (Op.DIV, Op.POW):
        return value.inputs[0] if numbers[1] == 1 else None
    neutral = {Op.MUL: 1, Op.OR: 0}
    if value.dtype.is_integer:
        neutral[Op.ADD] = 0
    if value.dtype is DType.BOOL:
        neutral[Op.AND] = 1
    if op.op in neutral and neutral[op.op] in numbers:
        return value.inputs[1 - numbers.index(neutral[op.op])]
    return None


@RULES.on(ir.Elementwise)
def multiply_out_small_powers(value: Value, op: ir.Elementwise) -> Value | None:
    if op.op is not Op.POW or (exponent := ir.uniform(value.inputs[1])) not in (2, 3):
        return None
    base = value.inputs[0]
    return base * base if exponent == 2 else base * base * base


@RULES.on(ir.Elementwise)
def divide_by_power_of_two(value: Value, op: ir.Elementwise) -> Value | None:
    """Only for these is a product with the reciprocal exactly the quotient."""
    if op.op is not Op.DIV or not value.dtype.is_float:
        return None
    divisor = ir.uniform(value.inputs[1])
    if divisor is None or not 2**-14 <= divisor <= 2**14 or np.frexp(divisor)[0] != 0.5:
        return None
    return value.inputs[0] * (1 / divisor)


@RULES.on(ir.Elementwise)
def scale_before_erf(value: Value, op: ir.Elementwise) -> Value | None:
    """As in an exported GELU. The curve is flat enough to hide a quotient's last bit."""
    if op.op is not Op.ERF or value.dtype is not DType.FLOAT32:
        return None
    (quotient,) = value.inputs
    divisor = ir.uniform(quotient.inputs[1]) if quotient.applies(Op.DIV) else None
    if divisor is None or not 1 < divisor < 2:
        return None
    return ir.apply(Op.ERF, quotient.inputs[0] * (1 / divisor))


@RULES.on(ir.Elementwise)
def skip_lossless_cast(value: Value, op: ir.Elementwise) -> Value | None:
    """A cast need not pass through a type that holds every value of the one before."""
    if op.op is not Op.CAST or not value.inputs[0].applies(Op.CAST):
        return None
    (middle,) = value.inputs
    (source,) = middle.inputs
    same_kind = middle.dtype.is_float == source.dtype.is_float or source.dtype is DType.BOOL
    return source.cast(value.dtype) if same_kind and middle.dtype.holds(source.dtype) else None


@RULES.on(ir.Elementwise)
def compute_before_broadcast(value: Value, op: ir.Elementwise) -> Value | None:
    """Along an axis on which every operand only repeats, work once."""
    if op.op is Op.COPY or not all(isinstance(x.op, ir.Reindex | ir.Iota) for x in value.inputs):
        return None
    used = set().union(*map(_variables, value.inputs))
    position = ir.axes(value.shape)
    shape = tuple(
        n if dims.as_atom(i) in used else 1 for i, n in zip(position, value.shape, strict=True)
    )
    if shape == value.shape:
        return None
    once = [ir.view(operand, shape, ir.axes(shape)) for operand in value.inputs]
    return ir.broadcast(Value(op, tuple(once), value.dtype, shape), value.shape)
