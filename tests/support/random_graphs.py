"""Seeded random models, each with a few calls of different sizes.

Every tensor holds whole numbers that its type represents exactly, so results do not depend on the
order of a sum or on where a value is rounded. Operators that do round come only at the outputs.
"""

import math
import random
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper

from preheat.dtypes import DType

CALLS = 3
"""An axis is a tuple of its length in each call. Only the last call has empty axes."""

TYPES = [dtype for dtype in DType if not dtype.is_narrow and dtype is not DType.STRING]
FLOATS = [dtype for dtype in DType if dtype.is_float]
SUMMABLE = [*FLOATS, DType.INT32, DType.INT64, DType.UINT32, DType.UINT64]
_MOST_ELEMENTS = 6000
_SMALL = 4


def fixed(length):
    return (length,) * CALLS


def is_fixed(axis):
    return len(set(axis)) == 1


def each(function, *axes):
    return tuple(map(function, *axes))


def exact_up_to(dtype):
    widths = {DType.BOOL: 1, DType.BFLOAT16: 256, DType.FLOAT16: 2048}
    return widths.get(dtype, min(dtype.highest, 2**22))


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: DType
    shape: tuple
    bound: float
    """No element is larger in magnitude."""

    @property
    def rank(self):
        return len(self.shape)

    @property
    def size(self):
        return max(math.prod(axis[call] for axis in self.shape) for call in range(CALLS))

    def with_axis(self, number, axis):
        return (*self.shape[:number], axis, *self.shape[number + 1 :])


class RandomGraph:
    """Each step takes a tensor and returns another, or `None` if it does not apply."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.nodes, self.inputs, self.constants = [], [], []
        self.calls = [{} for _ in range(CALLS)]
        self.free_axes = [self.free_axis() for _ in range(3)]
        shape = [self.axis() for _ in range(self.random.choice([1, 2, 2, 3, 3, 4, 4]))]
        while Tensor("", DType.BOOL, tuple(shape), 1).size > _MOST_ELEMENTS // 2:
            shape.remove(max(shape, key=max))
        self.tensors = [self.input(self.dtype(), shape)]
        for _ in range(self.random.randint(3, 12)):
            self.grow()
        others = self.random.sample(self.tensors, self.random.randint(0, 2))
        outputs = [self.round_off(x) for x in (self.tensors[-1], *others)]
        # TF32 holds small whole numbers exactly, but not the weights of a softmax.
        self.use_tf32 = self.chance(0.6)
        if not self.use_tf32 and (attended := self.attend(self.tensors[-1])):
            outputs.append(attended)
        self.model = self.finish(outputs)

    def grow(self):
        steps = [
            *(self.transpose, self.slice, self.merge_axes, self.split_axis, self.expand, self.tile),
            *(self.pad, self.concat, self.gather, self.gather_elements, self.convert, self.unary),
            *(self.binary, self.binary, self.binary, self.select, self.reduce, self.reduce),
            *(self.centre, self.arg_max, self.matmul, self.matmul, self.sibling_products),
            *(self.conv, self.conv, self.max_pool, self.triangle),
        ]
        while True:
            x = self.tensors[-1] if self.chance(0.7) else self.random.choice(self.tensors)
            y = self.random.choice(steps)(x)
            if y is not None and y.size <= _MOST_ELEMENTS and y.rank <= 5:
                self.tensors.append(y)
                return

    def finish(self, outputs):
        outputs = [self.node("Identity", [x]) for x in outputs]
        needed, nodes = {x.name for x in outputs}, []
        for node in reversed(self.nodes):
            if node.output[0] in needed:
                needed.update(node.input)
                nodes.insert(0, node)
        self.calls = [{n: x for n, x in call.items() if n in needed} for call in self.calls]
        graph = helper.make_graph(
            nodes,
            "random",
            [x for x in self.inputs if x.name in needed],
            [
                helper.make_tensor_value_info(x.name, x.dtype.value, [None] * x.rank)
                for x in outputs
            ],
            [x for x in self.constants if x.name in needed],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)

    # Ingredients

    def chance(self, probability):
        return self.random.random() < probability

    def dtype(self):
        return DType.FLOAT32 if self.chance(0.5) else self.random.choice(TYPES)

    def free_axis(self):
        choose = self.random.choice
        return choose([2, 3, 6, 9, 17, 35]), choose([1, 1, 4, 5, 16]), choose([0, 0, 1, 7])

    def axis(self):
        if self.chance(0.4):
            return self.random.choice(self.free_axes)
        return fixed(self.random.choice([1, 2, 3, 4, 5, 6, 8, 12, 16, 20, 64]))

    def data(self, dtype, shape):
        low = 0 if dtype.lowest == 0 else -_SMALL
        high = 1 if dtype is DType.BOOL else _SMALL
        return np.asarray(self.numbers.integers(low, high + 1, shape)).astype(dtype.numpy)

    def input(self, dtype, shape, make=None):
        name = f"input{len(self.inputs)}"
        declared = [x[0] if is_fixed(x) else "n" + "_".join(map(str, x)) for x in shape]
        self.inputs.append(helper.make_tensor_value_info(name, dtype.value, declared))
        for call, feeds in enumerate(self.calls):
            lengths = [axis[call] for axis in shape]
            feeds[name] = make(call, lengths) if make else self.data(dtype, lengths)
        return Tensor(name, dtype, tuple(shape), _SMALL)

    def constant(self, data, dtype=DType.INT64):
        name, array = f"constant{len(self.constants)}", np.asarray(data).astype(dtype.numpy)
        self.constants.append(onnx.numpy_helper.from_array(array, name))
        return Tensor(name, dtype, tuple(map(fixed, array.shape)), _SMALL)

    def fresh(self, dtype, shape):
        if all(map(is_fixed, shape)) and self.chance(0.6):
            return self.constant(self.data(dtype, [axis[0] for axis in shape]), dtype)
        return self.input(dtype, shape)

    def partner(self, x):
        """A tensor of the same type that broadcasts to `x`."""
        fitting = [
            y
            for y in self.tensors
            if y is not x
            and y.rank <= x.rank
            and all(b in (a, fixed(1)) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))
        ]
        if fitting and self.chance(0.7):
            return self.small(self.cast(self.random.choice(fitting), x.dtype))
        shape = [fixed(1) if self.chance(0.3) else axis for axis in x.shape]
        return self.fresh(x.dtype, shape[self.random.randint(0, x.rank) :])

    def node(self, op_type, operands, *, shape=None, dtype=None, bound=None, **attributes):
        name, like = f"value{len(self.nodes)}", operands[0]
        names = [x.name for x in operands]
        self.nodes.append(helper.make_node(op_type, names, [name], name, **attributes))
        shape = like.shape if shape is None else tuple(shape)
        return Tensor(name, dtype or like.dtype, shape, bound or like.bound)

    def small(self, x):
        if x.bound <= 2 * _SMALL or x.dtype is DType.BOOL:
            return x
        return self.node("Mod", [x, self.constant(7, x.dtype)], bound=6, fmod=1)

    def cast(self, x, dtype):
        if dtype is x.dtype:
            return x
        if x.bound > exact_up_to(dtype) and dtype is not DType.BOOL:
            x = self.small(x)
        if dtype.is_integer and dtype.lowest == 0 and x.dtype.lowest != 0:
            x = self.node("Abs", [x])
        return self.node("Cast", [x], dtype=dtype, to=dtype.value)

    def summand(self, x, growth, allowed=SUMMABLE):
        """`x` in a type that still holds it exactly once it is `growth` times as large."""
        x = self.small(x)
        fits = x.dtype in allowed and x.bound * growth <= exact_up_to(x.dtype)
        return x if fits else self.cast(x, DType.FLOAT32)

    def length(self, x, number):
        return self.node("Shape", [x], dtype=DType.INT64, start=number, end=number + 1)

    def reshape(self, x, lengths, shape):
        target = self.node("Concat", lengths, axis=0)
        return self.node("Reshape", [x, target], shape=shape, allowzero=1)

    # Views

    def transpose(self, x):
        if x.rank < 2:
            return None
        order = self.random.sample(range(x.rank), x.rank)
        return self.node("Transpose", [x], shape=[x.shape[n] for n in order], perm=order)

    def slice(self, x):
        if not x.rank:
            return None
        number, choose = self.random.randrange(x.rank), self.random.choice
        if self.chance(0.3):
            bounds = -1, -1000, choose([-1, -2])
        else:
            bounds = choose([0, 0, 1, 2, -3]), choose([1000, 1000, -1, 4]), choose([1, 1, 2, 3])
        axis = each(lambda n: len(range(n)[slice(*bounds)]), x.shape[number])
        if 0 in axis[:-1]:
            return None
        operands = [self.constant([n]) for n in (*bounds[:2], number, bounds[2])]
        return self.node("Slice", [x, *operands], shape=x.with_axis(number, axis))

    def merge_axes(self, x):
        if x.rank < 2:
            return None
        at = self.random.randrange(x.rank - 1)
        lengths, shape = [self.length(x, n) for n in range(x.rank)], list(x.shape)
        lengths[at : at + 2] = [self.node("Mul", lengths[at : at + 2])]
        shape[at : at + 2] = [each(int.__mul__, *shape[at : at + 2])]
        return self.reshape(x, lengths, shape)

    def split_axis(self, x):
        if not x.rank:
            return None
        at, parts = self.random.randrange(x.rank), self.random.choice([1, 2, 2, 3, 4])
        if any(n % parts for n in x.shape[at]):
            return None
        lengths, shape = [self.length(x, n) for n in range(x.rank)], list(x.shape)
        count, order = self.constant([parts]), self.random.choice([1, -1])
        lengths[at : at + 1] = [count, self.node("Div", [lengths[at], count])][::order]
        shape[at : at + 1] = [fixed(parts), each(lambda n: n // parts, shape[at])][::order]
        return self.reshape(x, lengths, shape)

    def expand(self, x):
        at, copies = self.random.randint(0, x.rank), self.random.choice([1, 2, 5])
        shape = (*x.shape[:at], fixed(copies), *x.shape[at:])
        target = self.constant([copies] + [1] * (x.rank - at))
        x = self.node("Unsqueeze", [x, self.constant([at])])
        return self.node("Expand", [x, target], shape=shape)

    def tile(self, x):
        if not x.rank or x.dtype is DType.BFLOAT16:
            return None
        repeats = [self.random.choice([1, 1, 2]) for _ in x.shape]
        shape = [each(int.__mul__, a, fixed(n)) for a, n in zip(x.shape, repeats, strict=True)]
        return self.node("Tile", [x, self.constant(repeats)], shape=shape)

    def pad(self, x):
        if not x.rank:
            return None
        number, mode = self.random.randrange(x.rank), "constant"
        shortest = min(x.shape[number])
        widths = [self.random.randint(-1 if shortest > 2 else 0, 2) for _ in range(2)]
        if shortest > 2 and min(widths) >= 0:
            mode = self.random.choice(["constant", "edge", "reflect", "wrap"])
        fill = self.constant(self.random.choice([0, 0, 1, 3]), x.dtype)
        shape = x.with_axis(number, each(lambda n: n + sum(widths), x.shape[number]))
        operands = [x, self.constant(widths), fill, self.constant([number])]
        return self.node("Pad", operands, shape=shape, bound=max(x.bound, 3), mode=mode)

    def concat(self, x):
        if not x.rank:
            return None
        number = self.random.randrange(x.rank)
        parts = [x, self.fresh(x.dtype, x.with_axis(number, self.axis()))]
        alike = [
            y
            for y in self.tensors
            if y.rank == x.rank and y.with_axis(number, x.shape[number]) == x.shape
        ]
        parts.append(self.cast(self.random.choice(alike), x.dtype))
        parts = self.random.sample(parts, self.random.randint(2, 3))
        axis = each(lambda *lengths: sum(lengths), *(part.shape[number] for part in parts))
        bound = max(part.bound for part in parts)
        return self.node("Concat", parts, shape=x.with_axis(number, axis), bound=bound, axis=number)

    def triangle(self, x):
        if x.rank < 2:
            return None
        diagonal = self.constant(self.random.randint(-2, 2))
        return self.node("Trilu", [x, diagonal], upper=self.random.randint(0, 1))

    # Gathers

    def picks(self, axis, shape):
        dtype = self.random.choice([DType.INT32, DType.INT64])

        def make(call, lengths):
            return np.asarray(self.numbers.integers(-axis[call], axis[call], lengths), dtype.numpy)

        if all(map(is_fixed, shape)) and self.chance(0.5):
            return self.constant(make(axis.index(min(axis)), [n[0] for n in shape]), dtype)
        return self.input(dtype, shape, make)

    def gather(self, x):
        if not x.rank or 0 in x.shape[at := self.random.randrange(x.rank)]:
            return None
        picks = self.picks(x.shape[at], [self.axis() for _ in range(self.random.randint(0, 2))])
        shape = (*x.shape[:at], *picks.shape, *x.shape[at + 1 :])
        return self.node("Gather", [x, picks], shape=shape, axis=at)

    def gather_elements(self, x):
        if not x.rank or 0 in x.shape[at := self.random.randrange(x.rank)]:
            return None
        picks = self.picks(x.shape[at], x.with_axis(at, self.axis()))
        return self.node("GatherElements", [x, picks], shape=picks.shape, axis=at)

    # Arithmetic

    def convert(self, x):
        return self.cast(x, self.random.choice(TYPES))

    def unary(self, x):
        if x.dtype is DType.BOOL:
            return self.node("Not", [x])
        signed = ["Neg", "Relu"] if x.dtype.lowest else []
        return self.node(self.random.choice(["Abs", "Sign", *signed]), [x])

    def binary(self, x):
        x = self.small(x)
        y = self.partner(x)
        if x.dtype is DType.BOOL:
            return self.node(self.random.choice(["And", "Or", "Xor"]), [x, y])
        bounds = dict.fromkeys(["Add", "Max", "Min"], x.bound + y.bound)
        bounds["Mul"] = x.bound * y.bound
        if x.dtype.lowest:
            bounds["Sub"] = x.bound + y.bound
        if x.dtype.is_integer and self.chance(0.3):
            divisor = self.constant(
                self.random.choice([2, 3, -3 if x.dtype.lowest else 1]), x.dtype
            )
            return self.node(self.random.choice(["Div", "Mod"]), [x, divisor])
        op_type = self.random.choice(list(bounds))
        return self.node(
            op_type, self.random.sample([x, y], 2), shape=x.shape, bound=bounds[op_type]
        )

    def select(self, x):
        if x.dtype is DType.BOOL:
            return None
        comparison = self.random.choice(["Less", "Equal", "GreaterOrEqual"])
        test = self.node(comparison, [x, self.partner(x)], dtype=DType.BOOL)
        if self.chance(0.2):
            return test
        options = self.random.sample([x, self.partner(x)], 2)
        return self.node(
            "Where", [test, *options], dtype=x.dtype, bound=max(y.bound for y in options)
        )

    # Reductions

    def reduce(self, x, keep=None):
        if not x.rank:
            return None
        axes = self.random.sample(range(x.rank), self.random.randint(1, min(x.rank, 2)))
        keep = self.chance(0.5) if keep is None else keep
        count = math.prod(max(x.shape[number]) for number in axes)
        op_type = self.random.choice(["ReduceSum", "ReduceL1", "ReduceMax", "ReduceMin"])
        if op_type in ("ReduceSum", "ReduceL1"):
            x = self.summand(x, count)
            x = replace(x, bound=x.bound * count)
        elif x.dtype in (DType.INT16, DType.UINT16) or any(0 in x.shape[n] for n in axes):
            return None
        shape = [
            fixed(1) if n in axes else a for n, a in enumerate(x.shape) if keep or n not in axes
        ]
        return self.node(op_type, [x, self.constant(axes)], shape=shape, keepdims=int(keep))

    def centre(self, x):
        """The pattern of a norm: a row meets its own reduction."""
        if x.dtype is DType.BOOL or (folded := self.reduce(x, keep=True)) is None:
            return None
        x, folded = self.small(x), self.small(self.cast(folded, x.dtype))
        return self.node("Add", [x, folded], bound=x.bound + folded.bound)

    def arg_max(self, x):
        if not x.rank or x.dtype is DType.BOOL or 0 in x.shape[at := self.random.randrange(x.rank)]:
            return None
        return self.node(
            self.random.choice(["ArgMax", "ArgMin"]),
            [x],
            shape=x.with_axis(at, fixed(1)),
            dtype=DType.INT64,
            bound=max(x.shape[at]),
            axis=at,
            select_last_index=self.random.randint(0, 1),
        )

    # Products and windows

    def matmul(self, x):
        if x.rank < 2:
            return None
        *groups, rows, columns = x.shape
        growth = max(*rows, *columns) * 2 * _SMALL
        x, other = self.summand(x, growth), self.axis()
        batch = self.random.choice(
            [[], groups, [fixed(1) if self.chance(0.5) else n for n in groups]]
        )
        if self.chance(0.2):
            flipped = self.node("Transpose", [x], perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
            operands, shape = [x, flipped], (rows, rows)
        elif self.chance(0.7):
            operands, shape = [x, self.fresh(x.dtype, [*batch, columns, other])], (rows, other)
        else:
            operands, shape = [self.fresh(x.dtype, [*batch, other, rows]), x], (other, columns)
        return self.node("MatMul", operands, shape=(*groups, *shape), bound=x.bound * growth)

    def sibling_products(self, x):
        if not x.rank or not is_fixed(x.shape[-1]):
            return None
        growth = (x.shape[-1][0] + 1) * _SMALL
        x, parts = self.summand(x, growth), []
        widths = [self.random.choice([1, 3, 8]) for _ in range(self.random.randint(2, 3))]
        for width in widths:
            weights = self.constant(self.data(x.dtype, (x.shape[-1][0], width)), x.dtype)
            parts.append(self.node("MatMul", [x, weights]))
            if self.chance(0.6):
                bias = self.constant(self.data(x.dtype, width), x.dtype)
                parts[-1] = self.node("Add", [parts[-1], bias])
        shape = (*x.shape[:-1], fixed(sum(widths)))
        return self.node("Concat", parts, shape=shape, bound=x.bound * growth, axis=-1)

    def window(self, x, dilate=True):
        """Attributes of a window that fits `x`, and the axes that it gives."""
        attributes, axes = {"kernel_shape": [], "strides": [], "dilations": []}, []
        before, after = [], []
        for axis in x.shape[2:]:
            taps, stride = self.random.randint(1, 3), self.random.randint(1, 2)
            dilation = self.random.choice([1, 1, 2]) if dilate else 1
            before.append(self.random.randrange(taps))
            after.append(self.random.randrange(taps))
            slack = before[-1] + after[-1] - (taps - 1) * dilation - 1
            if min(axis) == 0 or min(axis) + slack < 0:
                return None
            axes.append(tuple((n + slack) // stride + 1 for n in axis))
            for values, value in zip(attributes.values(), (taps, stride, dilation), strict=True):
                values.append(value)
        return attributes | {"pads": before + after}, axes

    def conv(self, x):
        if x.rank < 3 or not is_fixed(x.shape[1]) or not (window := self.window(x)):
            return None
        (attributes, axes), channels = window, x.shape[1][0]
        groups = self.random.choice([1, 1, channels, 2 - channels % 2])
        filters = groups * self.random.choice([1, 2, 4, 7])
        shape = [filters, channels // groups, *attributes["kernel_shape"]]
        growth = (math.prod(shape[1:]) + 1) * _SMALL
        x = self.summand(x, growth, FLOATS)
        operands = [x, self.fresh(x.dtype, list(map(fixed, shape)))]
        if self.chance(0.5):
            operands.append(self.fresh(x.dtype, [fixed(filters)]))
        shape = (x.shape[0], fixed(filters), *axes)
        return self.node(
            "Conv", operands, shape=shape, bound=x.bound * growth, group=groups, **attributes
        )

    def max_pool(self, x):
        if x.rank < 3 or 0 in x.shape[1] or not (window := self.window(x, dilate=False)):
            return None
        attributes, axes = window
        x = self.summand(x, 1, [*FLOATS, DType.INT8, DType.UINT8])
        return self.node("MaxPool", [x], shape=(*x.shape[:2], *axes), **attributes)

    def attend(self, x):
        """Attention, or something near it: any view or arithmetic may come before the softmax."""
        x = self.matmul(self.cast(x, DType.FLOAT32))
        steps = [self.transpose, self.slice, self.merge_axes, self.split_axis, self.expand]
        for step in self.random.choices([*steps, self.triangle, self.shift, self.shift], k=2):
            x = x and (step(x) or x)
        if x is None or x.rank < 2 or x.size > _MOST_ELEMENTS:
            return None
        weights = self.node("Softmax", [self.node("Div", [x, self.constant(64, x.dtype)])])
        values = self.fresh(x.dtype, [*x.shape[:-2], x.shape[-1], self.axis()])
        return self.node("MatMul", [weights, self.node("Abs", [values])])

    def shift(self, x):
        return self.node(self.random.choice(["Add", "Sub", "Max"]), [x, self.partner(x)])

    def round_off(self, x):
        if not x.rank or not x.dtype.is_float or self.chance(0.6):
            return x
        x = self.small(x)
        if x.rank >= 3 and 0 not in x.shape[1] and (window := self.window(x, dilate=False)):
            counts_pads = self.random.randint(0, 1)
            return self.node("AveragePool", [x], count_include_pad=counts_pads, **window[0])
        return self.node("Softmax", [x], axis=self.random.randrange(x.rank))
