"""Steps that move elements, by formula or by indices."""

from preheat.dtypes import DType
from tests.random_graphs.builder import SMALL, each, fixed

FAR = 10**9
"""Past the end of any axis."""


def transpose(g, x):
    if x.rank < 2:
        return None
    order = g.random.sample(range(x.rank), x.rank)
    return g.node("Transpose", [x], shape=[x.shape[n] for n in order], perm=order)


def cut(g, x):
    if not x.rank:
        return None
    number, choose = g.random.randrange(x.rank), g.random.choice
    if g.chance(0.3):
        bounds = -1, -FAR, choose([-1, -2])
    else:
        bounds = choose([0, 0, 1, 2, -3]), choose([FAR, FAR, -1, 4]), choose([1, 1, 2, 3])
    axis = each(lambda n: len(range(n)[slice(*bounds)]), x.shape[number])
    if 0 in axis[:-1]:
        return None
    operands = [g.constant([n]) for n in (*bounds[:2], number, bounds[2])]
    return g.node("Slice", [x, *operands], shape=x.with_axis(number, axis))


def merge_axes(g, x):
    if x.rank < 2:
        return None
    at = g.random.randrange(x.rank - 1)
    lengths, shape = [g.length(x, n) for n in range(x.rank)], list(x.shape)
    lengths[at : at + 2] = [g.node("Mul", lengths[at : at + 2])]
    shape[at : at + 2] = [each(int.__mul__, *shape[at : at + 2])]
    return g.reshape(x, lengths, shape)


def split_axis(g, x):
    if not x.rank:
        return None
    at, parts = g.random.randrange(x.rank), g.random.choice([1, 2, 2, 3, 4])
    if any(n % parts for n in x.shape[at]):
        return None
    lengths, shape = [g.length(x, n) for n in range(x.rank)], list(x.shape)
    count, order = g.constant([parts]), g.random.choice([1, -1])
    lengths[at : at + 1] = [count, g.node("Div", [lengths[at], count])][::order]
    shape[at : at + 1] = [fixed(parts), each(lambda n: n // parts, shape[at])][::order]
    return g.reshape(x, lengths, shape)


def expand(g, x):
    at, copies = g.random.randint(0, x.rank), g.random.choice([1, 2, 5])
    shape = (*x.shape[:at], fixed(copies), *x.shape[at:])
    target = g.constant([copies] + [1] * (x.rank - at))
    x = g.node("Unsqueeze", [x, g.constant([at])])
    return g.node("Expand", [x, target], shape=shape)


def tile(g, x):
    if not x.rank or x.dtype is DType.BFLOAT16:
        return None
    repeats = [g.random.choice([1, 1, 2]) for _ in x.shape]
    shape = [each(int.__mul__, a, fixed(n)) for a, n in zip(x.shape, repeats, strict=True)]
    return g.node("Tile", [x, g.constant(repeats)], shape=shape)


def pad(g, x):
    if not x.rank:
        return None
    number, mode = g.random.randrange(x.rank), "constant"
    shortest = min(x.shape[number])
    widths = [g.random.randint(-1 if shortest > 2 else 0, 2) for _ in range(2)]
    if shortest > 2 and min(widths) >= 0:
        mode = g.random.choice(["constant", "edge", "reflect", "wrap"])
    fill = g.constant(g.random.choice([0, 0, 1, 3]), x.dtype)
    shape = x.with_axis(number, each(lambda n: n + sum(widths), x.shape[number]))
    operands = [x, g.constant(widths), fill, g.constant([number])]
    return g.node("Pad", operands, shape=shape, bound=max(x.bound, 3), mode=mode)


def concat(g, x):
    if not x.rank:
        return None
    number = g.random.randrange(x.rank)
    parts = [x, g.fresh(x.dtype, x.with_axis(number, g.axis()))]
    alike = [
        y for y in g.tensors if y.rank == x.rank and y.with_axis(number, x.shape[number]) == x.shape
    ]
    parts.append(g.cast(g.random.choice(alike), x.dtype))
    parts = g.random.sample(parts, g.random.randint(2, 3))
    axis = each(lambda *lengths: sum(lengths), *(part.shape[number] for part in parts))
    bound = max(part.bound for part in parts)
    return g.node("Concat", parts, shape=x.with_axis(number, axis), bound=bound, axis=number)


def triangle(g, x):
    if x.rank < 2:
        return None
    diagonal = g.constant(g.random.randint(-2, 2))
    return g.node("Trilu", [x, diagonal], upper=g.random.randint(0, 1))


def split(g, x):
    if not x.rank or min(axis := x.shape[at := g.random.randrange(x.rank)]) < 2:
        return None
    first = g.random.randrange(1, min(axis))
    rest = g.node("Sub", [g.length(x, at), g.constant([first])])
    lengths = g.node("Concat", [g.constant([first]), rest], axis=0)
    shapes = x.with_axis(at, fixed(first)), x.with_axis(at, each(lambda n: n - first, axis))
    head, tail = g.node_of_many("Split", [x, lengths], [x.shaped(s) for s in shapes], axis=at)
    g.tensors.append(head)
    return tail


def upsample(g, x):
    if x.rank != 4 or x.dtype is not DType.FLOAT32 or any(0 in axis for axis in x.shape):
        return None
    scales = [1, 1, g.random.randint(1, 3), g.random.randint(1, 2)]
    shape = [each(int.__mul__, a, fixed(n)) for a, n in zip(x.shape, scales, strict=True)]
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return g.node("Resize", [x, None, g.constant(scales, x.dtype)], shape=shape, **modes)


def picks(g, axis, shape):
    """Indices into `axis`."""
    dtype = g.random.choice([DType.INT32, DType.INT64])

    def make(call, lengths):
        length = min(axis) if call is None else axis[call]
        return g.numbers.integers(-length, length, lengths)

    return g.fresh(dtype, shape, make)


def gather(g, x):
    if not x.rank or 0 in x.shape[at := g.random.randrange(x.rank)]:
        return None
    chosen = picks(g, x.shape[at], [g.axis() for _ in range(g.random.randint(0, 2))])
    shape = (*x.shape[:at], *chosen.shape, *x.shape[at + 1 :])
    return g.node("Gather", [x, chosen], shape=shape, axis=at)


def gather_elements(g, x):
    if not x.rank or 0 in x.shape[at := g.random.randrange(x.rank)]:
        return None
    chosen = picks(g, x.shape[at], x.with_axis(at, g.axis()))
    return g.node("GatherElements", [x, chosen], shape=chosen.shape, axis=at)


def scatter_sum(g, x):
    """Along the first axis, it is the gradient of an embedding."""
    if not x.rank:
        return None
    at, places = g.random.choice([0, g.random.randrange(x.rank)]), g.axis()
    if 0 in places:
        return None
    growth = max(x.shape[at]) + SMALL
    x = g.summand(x, growth, [DType.FLOAT32, DType.INT32, DType.INT64])
    shape = x.with_axis(at, places)
    base = g.fresh(x.dtype, shape)
    if g.chance(0.5):
        base = g.node("Expand", [g.constant(0, x.dtype), g.node("Shape", [base])], shape=shape)
    if at == 0 and g.chance(0.6):
        rows = g.cast(picks(g, places, [x.shape[0], fixed(1)]), DType.INT64)
        return g.node("ScatterND", [base, rows, x], bound=x.bound * growth, reduction="add")
    operands = [base, picks(g, places, x.shape), x]
    return g.node("ScatterElements", operands, bound=x.bound * growth, axis=at, reduction="add")


VIEWS = [transpose, cut, merge_axes, split_axis, expand]
STEPS = [*VIEWS, tile, pad, concat, triangle, split, upsample, gather, gather_elements, scatter_sum]
