"""From a seed to a case. Each seed first draws a style, so that rare mixtures are tried deeply."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

from preheat.dtypes import DType
from tests.random_graphs import (
    arithmetic,
    attention,
    control,
    endings,
    language,
    layers,
    matmuls,
    shuffles,
    slices,
    views,
    vision,
    windows,
)
from tests.random_graphs.builder import CALLS, TYPES, Builder, size_of
from tests.random_graphs.case import Case, prune


@dataclass(frozen=True)
class Scale:
    lengths: tuple
    most_elements: int
    least_elements: int = 0
    """Of the first input."""


SCALES = {
    "small": Scale((1, 2, 3, 4, 5, 6, 8, 9, 12, 16, 17, 20, 35, 64), 6000),
    # Several tiles, with ragged edges.
    "medium": Scale((1, 2, 3, 8, 14, 16, 24, 33, 48, 64, 96, 127, 130, 256, 520), 80_000, 4000),
    # Sums that are split between blocks, and rows that do not fit in registers.
    "large": Scale(
        (1, 2, 4, 16, 64, 128, 136, 256, 384, 771, 1100, 4608, 9000, 70_001), 1_300_000, 65_000
    ),
    # Images and sequences as models have them, where the terms of an address can pass 32 bits.
    "real": Scale(
        (1, 2, 3, 7, 12, 49, 64, 80, 128, 197, 224, 224, 384, 512, 768, 3000), 10**7, 10**5
    ),
}
_SHARES = 16, 3, 1, 0
_COMMON = [DType.FLOAT32] * 4 + [DType.INT32, DType.INT64]
_MIXED = [DType.FLOAT32, DType.BFLOAT16, DType.BFLOAT16]
_PALETTES = [_COMMON] * 3 + [_MIXED, [DType.FLOAT32, DType.FLOAT16], TYPES + _COMMON]


@dataclass(frozen=True)
class Family:
    """A kind of model, whose layers need shapes that chance would seldom give."""

    first_shape: Callable
    layers: list
    endings: list


def _any_shape(g):
    return [g.axis() for _ in range(g.random.choice([1, 2, 2, 3, 3, 4, 4]))]


FAMILIES = {
    "any": Family(_any_shape, [], []),
    "language": Family(
        language.first_shape, [*language.STEPS, layers.quantised_matmul], attention.ENDINGS
    ),
    "vision": Family(vision.first_shape, [*vision.STEPS, layers.quantised_conv], vision.ENDINGS),
}
_FAMILY_SHARES = 4, 1, 1


@dataclass(frozen=True)
class Style:
    scale: Scale
    family: Family
    types: list
    steps: list
    free_share: float
    """Of axes."""
    weight_share: float
    """Of the operands that could be constants. In training, all are inputs."""
    steers_by_data: bool
    """The oracle cannot run such a graph, so it keeps to types that ONNX Runtime has."""


def generate(seed, scale=None, family=None):
    g = Builder(seed, lambda random: _style(random, scale, family))
    g.tensors.append(g.input(g.random.choice(g.style.types), _first_shape(g)))
    for _ in range(g.random.randint(3, 10)):
        g.grow(g.tensors[-1] if g.chance(0.7) else g.random.choice(g.tensors))
    last = g.tensors[-1]
    others = g.random.sample(g.tensors, g.random.randint(0, 2))
    outputs = [*(endings.round_off(g, x) for x in (last, *others)), *g.wanted]
    # TF32 holds small whole numbers exactly, but not the weights of a softmax.
    use_tf32 = g.chance(0.7)
    if not use_tf32 and (attended := endings.attend(g, last)):
        outputs.append(attended)
    if (own := g.style.family.endings) and (ended := g.random.choice(own)(g, last)):
        outputs.append(ended)
        use_tf32 = False
    outputs = [part for x in outputs for part in slices.sliced(g, x)]
    return _finish(g, [g.node("Identity", [x]) for x in outputs], use_tf32)


def _style(random, scale, family):
    drawn = random.choices(list(SCALES), _SHARES)[0]
    types, steps = random.choice(_PALETTES), views.STEPS + arithmetic.STEPS + matmuls.STEPS
    extras = [], windows.STEPS, windows.STEPS * 4, control.STEPS * 3, matmuls.TRAINING * 5
    steps += random.choice(extras)
    steps += random.choice([[], slices.STEPS * 2, shuffles.STEPS * 2, layers.STEPS * 2])
    if random.random() < 0.4:
        steps = random.sample(steps, len(steps) // 3) + arithmetic.ELEMENTWISE[:3]
    if scale == "real" and random.random() < 0.5:
        steps = views.VIEWS * 3 + [views.transpose, views.merge_axes] * 3 + views.STEPS
    shares = random.choice([0, 0.3, 0.6]), random.choice([0, 0.6, 1])
    by_data = types is _COMMON and random.random() < 0.5
    family = FAMILIES[family or random.choices(list(FAMILIES), _FAMILY_SHARES)[0]]
    if family.layers:
        steps = family.layers * 3 + arithmetic.ELEMENTWISE + random.sample(steps, 8)
        types, shares = random.choice([_COMMON, _MIXED, [DType.FLOAT16]]), (shares[0], 0.9)
        drawn, by_data = random.choice([drawn, "medium"]), False
    return Style(SCALES[scale or drawn], family, types, steps, *shares, by_data)


def _first_shape(g):
    least, most = g.style.scale.least_elements, g.style.scale.most_elements
    for _ in range(100):
        shape = g.style.family.first_shape(g)
        if least <= size_of(shape) <= most // 2:
            return shape
    return [g.axis()]


def _finish(g, outputs, use_tf32):
    def data(x, make, call):
        lengths = [axis[call or 0] for axis in x.shape]
        return np.array(make(call, lengths), order="C").astype(x.dtype.numpy)

    needed = {x.name for x in outputs}
    nodes = prune(g.nodes, needed)
    inputs, constants = (
        [(x, make) for x, make in recipes.items() if x.name in needed]
        for recipes in (g.inputs, g.constants)
    )
    calls = [{x.name: data(x, make, call) for x, make in inputs} for call in range(CALLS)]
    if any(x.dtype.is_float for x, _ in inputs) and _is_defined_for_nan(nodes):
        specials = [np.nan, np.inf, -np.inf] if _keeps_infinities(nodes) else [np.nan]
        calls.append({name: _spoiled(g, x, specials) for name, x in calls[0].items()})
    return Case.of(
        nodes,
        [numpy_helper.from_array(data(x, make, None), x.name) for x, make in constants],
        calls,
        [helper.make_tensor_value_info(x.name, x.dtype.value, [None] * x.rank) for x in outputs],
        use_tf32,
    )


def _is_defined_for_nan(nodes):
    """What it becomes as an integer is left open, as is whether a hidden key's spreads."""
    return all(
        node.op_type not in ("QuantizeLinear", "Attention", "GroupQueryAttention")
        and not any(x.name == "to" and DType(x.i).is_integer for x in node.attribute)
        and all(_is_defined_for_nan(x.g.node) for x in node.attribute)
        for node in nodes
    )


def _keeps_infinities(nodes):
    """Activations that are rounded to int8 have no scale for one, here as in ONNX Runtime.

    In a norm, the rounding of the mean decides whether an infinite gain meets a zero.
    """
    if any(node.op_type == "LayerNormalization" for node in nodes):
        return False
    attributes = [x for node in nodes for x in node.attribute]
    return all(x.name != "accuracy_level" and _keeps_infinities(x.g.node) for x in attributes)


def _spoiled(g, array, specials):
    """With a few elements that are not finite, which must spread just as far as in the oracle."""
    array = array.copy()
    if DType.of(array).is_float and array.size > 1:
        for _ in range(g.random.randint(0, 2)):
            array.flat[g.random.randrange(array.size)] = g.random.choice(specials)
    return array
