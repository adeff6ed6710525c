"""Convolutions and pools."""

import math

from preheat.dtypes import DType
from tests.random_graphs.builder import FLOATS, MOST_WORK, SMALL, fixed, is_fixed


def window(g, x, dilate=True):
    """Attributes of a window that fits `x`, and the axes that it gives."""
    attributes, axes = {"kernel_shape": [], "strides": [], "dilations": []}, []
    before, after, is_usual = [], [], g.chance(0.3)
    for axis in x.shape[2:]:
        taps, stride = g.random.randint(1, 3), g.random.randint(1, 2)
        dilation = g.random.choice([1, 1, 2]) if dilate else 1
        if is_usual:
            taps, stride, dilation = 3, 1, 1
        before.append(g.random.randrange(taps))
        after.append(g.random.randrange(taps))
        slack = before[-1] + after[-1] - (taps - 1) * dilation - 1
        if min(axis) == 0 or min(axis) + slack < 0:
            return None
        axes.append(tuple((n + slack) // stride + 1 for n in axis))
        for values, value in zip(attributes.values(), (taps, stride, dilation), strict=True):
            values.append(value)
    return attributes | {"pads": before + after}, axes


def conv(g, x):
    if x.rank < 3 or not is_fixed(x.shape[1]) or not (placed := window(g, x)):
        return None
    (attributes, axes), channels = placed, x.shape[1][0]
    groups = g.random.choice([1, 1, channels, 2 - channels % 2])
    filters = groups * g.random.choice([1, 2, 4, 7, 16, 24])
    shape = [filters, channels // groups, *attributes["kernel_shape"]]
    growth = (math.prod(shape[1:]) + 1) * SMALL
    if x.size * growth * filters > MOST_WORK * channels:
        return None
    may_round = shape[2:] == [3, 3] and shape[1] >= 16  # Winograd's transforms hold fractions.
    x = g.summand(x, growth, FLOATS)
    operands = [x, g.fresh(x.dtype, list(map(fixed, shape)))]
    if g.chance(0.5):
        operands.append(g.fresh(x.dtype, [fixed(filters)]))
    shape = (x.shape[0], fixed(filters), *axes)
    y = g.node("Conv", operands, shape=shape, bound=x.bound * growth, group=groups, **attributes)
    return g.node("Round", [y]) if may_round else y


def max_pool(g, x):
    if x.rank < 3 or 0 in x.shape[1] or not (placed := window(g, x, dilate=False)):
        return None
    attributes, axes = placed
    x = g.summand(x, 1, [*FLOATS, DType.INT8, DType.UINT8])
    return g.node("MaxPool", [x], shape=(*x.shape[:2], *axes), **attributes)


def conv_transpose(g, x):
    if x.rank not in (3, 4) or not is_fixed(x.shape[1]) or any(0 in a for a in x.shape[1:]):
        return None
    taps, strides, dilations = (
        [g.random.choice(options) for _ in x.shape[2:]]
        for options in ([1, 2, 3, 4], [1, 2, 2, 3], [1, 1, 1, 2])
    )
    before, after, extra = ([g.random.randrange(n) for n in most] for most in (taps, taps, strides))
    channels, filters = x.shape[1][0], g.random.choice([1, 3, 8])
    groups = g.random.choice([1, 1, channels, 2 - channels % 2])
    growth = channels * math.prod(taps) * SMALL
    x = g.summand(x, growth, FLOATS)
    weights = g.fresh(x.dtype, list(map(fixed, [channels, filters, *taps])))
    axes = []
    for at, axis in enumerate(x.shape[2:]):
        margin = (taps[at] - 1) * dilations[at] + 1 + extra[at] - before[at] - after[at]
        axes.append(tuple((n - 1) * strides[at] + margin for n in axis))
    if min(map(min, axes)) < 1:
        return None
    how = {"strides": strides, "dilations": dilations, "pads": before + after, "group": groups}
    shape, bound = (x.shape[0], fixed(groups * filters), *axes), x.bound * growth
    y = g.node("ConvTranspose", [x, weights], shape=shape, bound=bound, output_padding=extra, **how)
    return g.node("Round", [y]) if channels >= 16 else y


STEPS = [conv, conv, conv, max_pool, conv_transpose]
