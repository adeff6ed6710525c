"""Matmuls, as inference and as training have them."""

from dataclasses import replace

from preheat.dtypes import DType
from tests.random_graphs import arithmetic
from tests.random_graphs.builder import MOST_WORK, SMALL, SPARSE, each, fixed, is_fixed


def flipped(g, x):
    shape, order = (*x.shape[:-2], x.shape[-1], x.shape[-2]), [*range(x.rank)]
    return g.node("Transpose", [x], shape=shape, perm=[*order[:-2], order[-1], order[-2]])


def factors(g, x, shape, summed):
    """`x`, an operand of `shape` whose axis `summed` meets it, and a bound on their product."""
    if x.dtype.is_half and max(shape[summed]) > 4:
        x = g.small(x)
        return x, g.sparse(x.dtype, shape, [summed % len(shape)]), x.bound * SPARSE
    x = g.summand(x, growth := max(1, *shape[summed]) * SMALL)
    return x, g.fresh(x.dtype, shape), x.bound * growth


def affordable(x, width):
    return x.size * max(width) <= MOST_WORK // (1 if x.dtype.is_float else 50)


def matmul(g, x):
    if x.rank < 2 or not affordable(x, other := g.axis()):
        return None
    *groups, rows, depth = x.shape
    batch = g.random.choice([[], [], groups, [fixed(1) if g.chance(0.5) else n for n in groups]])
    if g.chance(0.3):
        x, y, bound = factors(g, x, [*batch, other, depth], -1)
        y = flipped(g, y)
    else:
        x, y, bound = factors(g, x, [*batch, depth, other], -2)
    return g.node("MatMul", [x, y], shape=(*groups, rows, other), bound=bound)


def matmul_from_the_left(g, x):
    if x.rank < 2 or not affordable(x, other := g.axis()):
        return None
    *groups, depth, columns = x.shape
    x, y, bound = factors(g, x, [*g.random.choice([[], groups]), other, depth], -1)
    return g.node("MatMul", [y, x], shape=(*groups, other, columns), bound=bound)


def times_vector(g, x):
    if not x.rank:
        return None
    x, y, bound = factors(g, x, x.shape[-1:], 0)
    return g.node("MatMul", [x, y], shape=x.shape[:-1], bound=bound)


def gram(g, x):
    if x.rank < 2 or not affordable(x, max(x.shape[-2:], key=max)):
        return None
    x = g.summand(x, growth := max(1, *x.shape[-1], *x.shape[-2]) * 2 * SMALL)
    a, b = g.random.sample([x, flipped(g, x)], 2)
    return g.node("MatMul", [a, b], shape=(*a.shape[:-1], b.shape[-1]), bound=x.bound * growth)


def gemm(g, x):
    if x.rank != 2 or not x.dtype.is_float or not affordable(x, other := g.axis()):
        return None
    left, right = g.random.choice([1, -1]), g.random.choice([1, -1])
    rows, depth = x.shape[::left]
    x, y, bound = factors(g, x, (depth, other)[::right], int(right < 0))
    result = x.shaped((rows, other))
    how = {"transA": int(left < 0), "transB": int(right < 0), "alpha": g.random.choice([1.0, -1.0])}
    operands = [x, y, g.partner(result)][: g.random.randint(2, 3)]
    return g.node("Gemm", operands, shape=result.shape, bound=bound + 2 * SMALL, **how)


def sibling_matmuls(g, x):
    if not x.rank or not is_fixed(x.shape[-1]):
        return None
    growth = (x.shape[-1][0] + 1) * SMALL
    x, parts = g.summand(x, growth), []
    widths = [g.random.choice([1, 3, 8]) for _ in range(g.random.randint(2, 3))]
    for width in widths:
        parts.append(g.node("MatMul", [x, g.fresh(x.dtype, (x.shape[-1], fixed(width)))]))
        if g.chance(0.6):
            parts[-1] = g.node("Add", [parts[-1], g.fresh(x.dtype, [fixed(width)])])
    shape = (*x.shape[:-1], fixed(sum(widths)))
    return g.node("Concat", parts, shape=shape, bound=x.bound * growth, axis=-1)


def integer_matmul(g, x):
    if x.rank < 2 or not affordable(replace(x, dtype=DType.INT32), other := g.axis()):
        return None
    left, right = (g.random.choice([DType.INT8, DType.UINT8]) for _ in range(2))
    operands = [g.cast(g.small(x), left), g.fresh(right, [x.shape[-1], other])]
    operands += [g.constant(g.random.choice([0, 2]), y.dtype) for y in operands]
    shape, bound = (*x.shape[:-1], other), max(1, *x.shape[-1]) * 60
    return g.node("MatMulInteger", operands, shape=shape, dtype=DType.INT32, bound=bound)


def linear_backward(g, x):
    """With `x` as the gradient of a layer's output, those of its input, weight and bias."""
    if x.rank < 2 or not x.dtype.is_float or not affordable(x, width := g.axis()):
        return None
    leading, count = list(range(x.rank - 1)), fixed(1)
    for axis in x.shape[:-1]:
        count = each(int.__mul__, count, axis)
    x = g.thinned(x, leading) if x.dtype.is_half else g.small(x)
    terms = SPARSE if x.dtype.is_half else max(1, *count)

    def as_matrix(y):
        return g.node("Flatten", [y], shape=(count, y.shape[-1]), axis=-1)

    def step_aside(y):
        for step in g.random.choices(arithmetic.ELEMENTWISE, k=g.random.randint(0, 1)):
            y = step(g, y) or y
        g.tensors.append(y)
        g.wanted.append(y)

    seen = [y for y in g.tensors if y.shape[:-1] == x.shape[:-1] and affordable(x, y.shape[-1])]
    saved = g.random.choice(seen) if seen and g.chance(0.5) else None
    saved = g.cast(g.small(saved), x.dtype) if saved else g.fresh(x.dtype, (*x.shape[:-1], width))
    saved = g.node("Sign", [saved], bound=1)
    a, b = map(as_matrix, g.random.sample([x, saved], 2))
    shape, bound = (a.shape[1], b.shape[1]), x.bound * terms
    step_aside(g.node("MatMul", [flipped(g, a), b], shape=shape, bound=bound))
    wide = g.cast(x, DType.FLOAT32) if g.chance(0.5) else x
    operands = [wide, g.constant(leading)]
    step_aside(g.node("ReduceSum", operands, shape=x.shape[-1:], bound=bound, keepdims=0))
    x, weight, bound = factors(g, x, [x.shape[-1], saved.shape[-1]], 0)
    return g.node("MatMul", [x, weight], shape=saved.shape, bound=bound)


def norm_backward(g, x):
    """The pattern of one: sums along the rows and down the columns of the same tensors."""
    if x.rank < 2 or x.dtype is DType.BOOL:
        return None
    stored, x = x.dtype, g.cast(g.small(x), DType.FLOAT32)
    leading, rows = g.constant(list(range(x.rank - 1))), x.size // max(1, *x.shape[-1])
    normal = g.cast(g.fresh(stored, x.shape), x.dtype)
    for y in g.random.sample([x, g.node("Mul", [x, normal])], g.random.randint(1, 2)):
        sums = g.node("ReduceSum", [y, leading], shape=x.shape[-1:], keepdims=0)
        g.wanted.append(replace(sums, bound=max(1, rows) * 32))
    scaled = g.node("Mul", [x, g.cast(g.fresh(stored, x.shape[-1:]), x.dtype)], bound=32)
    total = g.node("ReduceSum", [scaled, g.constant([-1])], bound=32 * max(1, *x.shape[-1]))
    correction = g.node("Mul", [normal, g.small(total)], bound=32)
    return g.cast(g.node("Sub", [scaled, correction], bound=64), stored)


TRAINING = [linear_backward, norm_backward]
STEPS = [matmul, matmul, matmul_from_the_left, times_vector, gram, gemm, gemm, sibling_matmuls]
STEPS += [integer_matmul, *TRAINING]
