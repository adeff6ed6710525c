"""Operators against ONNX Runtime, with their sizes fixed and free."""

from dataclasses import dataclass, field

import numpy as np
import onnx
import pytest

from tests.support.models import assert_close, noise, parse_model, reference, run


@dataclass
class Case:
    """Nodes that compute `y`. A tuple among the inputs stands for noise of that shape."""

    nodes: str
    inputs: dict
    constants: dict = field(default_factory=dict)
    opset: int = 20
    outputs: str = "float[] y"

    def feeds(self):
        return {
            name: np.asarray(noise(*x, seed=seed)) if isinstance(x, tuple) else x
            for seed, (name, x) in enumerate(self.inputs.items())
        }

    def model(self, symbolic):
        def declare(name, x):
            kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(x.dtype))
            axes = ",".join("?" if symbolic else str(extent) for extent in x.shape)
            return f"{kind.lower()}[{axes}] {name}" if axes else f"{kind.lower()} {name}"

        inputs = ", ".join(declare(name, x) for name, x in self.feeds().items())
        text = f"case ({inputs}) => ({self.outputs}) {{ {self.nodes} }}"
        model = onnx.load_from_string(parse_model(text, self.constants, self.opset))
        for domain, version in {"ai.onnx.ml": 4, "com.microsoft": 1}.items():
            if domain in self.nodes:
                model.opset_import.add(domain=domain, version=version)
        return model.SerializeToString()


def f32(values):
    return np.array(values, np.float32)


def i64(values):
    return np.array(values, np.int64)


def on(x, nodes, opset=20, outputs="float[] y", **constants):
    """A case with the one input `x`."""
    return Case(nodes, {"x": x}, constants, opset, outputs)


WIDE_RANGE = f32([-30, -3, -1, -0.5, -1e-4, 0, 1e-4, 0.5, 1, 1.5, 2.5, 30])
IMAGE = (2, 4, 5, 6)
INTEGERS = {"a": i64([[-7], [0], [9]]), "b": i64([2, -3, 4])}

UNARY = """
    Abs Neg Ceil Floor Round Sign Exp Log Sqrt Reciprocal Sin Cos Tan Sinh Cosh Tanh Asinh Acosh
    Atanh Erf Relu LeakyRelu<alpha=0.3> ThresholdedRelu Elu<alpha=2.0> Selu Celu<alpha=2.0>
    Sigmoid HardSigmoid<alpha=0.3,beta=0.4> HardSwish Gelu Gelu<approximate="tanh"> Softplus
    Softsign Mish Shrink<bias=0.25> Dropout"""

ELEMENTWISE = [
    *(on(WIDE_RANGE, f"y = {op}(x)", 22) for op in UNARY.split()),
    *(
        Case(f"y = {op}(a, b)", {"a": (3, 1, 4), "b": (2, 1)})
        for op in ["Add", "Sub", "Mul", "Div", "Max", "Min", "Mean", "Mod<fmod=1>"]
    ),
    *(
        Case(f"y = {op}(a, b)", INTEGERS, outputs="int64[] y")
        for op in ["Div", "Mod", "BitwiseXor"]
    ),
    *(
        Case(f"y = {op}(a, b)", INTEGERS, outputs="bool[] y")
        for op in ["Equal", "Less", "GreaterOrEqual"]
    ),
    Case("y = Pow(a, b)", {"a": i64([3, -2, 7]), "b": i64([5, 3, 0])}, outputs="int64[] y"),
    Case("y = Pow(a, b)", {"a": f32([-2, 0.5, 3]), "b": i64([3, -2, 0])}),
    Case("y = Sum(a, b, c)", {"a": (3,), "b": (2, 1), "c": ()}),
    Case("y = PRelu(x, slope)", {"x": IMAGE, "slope": (4, 1, 1)}),
    Case("c = Greater(a, b)  y = Where(c, a, b)", {"a": (3, 1), "b": (4,)}),
    Case("y = Clip(x, , high)", {"x": (7,), "high": f32(0.2)}),
    on((7,), "y = Clip(x, low, high)", low=f32(1), high=f32(-1)),
    on((7,), "y = Clip<min=-0.5>(x)", 7),
    on(f32([1, np.inf, -np.inf, np.nan]), "y = IsInf<detect_negative=0>(x)", outputs="bool[] y"),
    on(WIDE_RANGE, "y = CastLike(x, like)", outputs="int64[] y", like=i64(0)),
]

REDUCTIONS = [
    *(
        on((3, 4, 5), f"y = Reduce{kind}<keepdims=0>(x, axes)", axes=i64([0, -1]))
        for kind in ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"]
    ),
    on((3, 4), "y = ReduceMean<axes=[1]>(x)", 11),
    on((3, 4), "y = ReduceSum(x)"),
    on((3, 4), "y = ReduceSum<noop_with_empty_axes=1>(x)"),
    on(i64([[1, -8], [4, 3]]), "y = ReduceMean<axes=[1]>(x)", 13, "int64[] y"),
    on(f32([[1, 3, 3], [2, 2, 0]]), "y = ArgMax<axis=1>(x)", outputs="int64[] y"),
    on(f32([[1, 3], [1, 2]]), "y = ArgMin<select_last_index=1>(x)", outputs="int64[] y"),
    *(
        on((2, 3, 4), f"y = {op}<axis=1>(x)", opset)
        for op in ["Softmax", "LogSoftmax"]
        for opset in [11, 13]
    ),
    on(
        (2, 3, 4),
        "y, m, r = LayerNormalization<axis=1>(x, s, b)",
        outputs="float[] y, float[] m, float[] r",
        s=noise(3, 4),
        b=noise(4),
    ),
    on((2, 3, 4), "y = RMSNormalization(x, s)", 23, s=noise(4)),
    on(IMAGE, "y = InstanceNormalization(x, s, b)", s=noise(4), b=noise(4, seed=1)),
    on(IMAGE, "y = GroupNormalization<num_groups=2>(x, s, s)", 21, s=noise(4)),
    on(
        (2, 4, 13, 11),
        "far = Add(x, k)  g = Reshape(far, rows)  y = InstanceNormalization(g, s, s)",
        k=f32(20),
        rows=i64([0, 2, -1]),
        s=noise(2),
    ),
    on(IMAGE, "y = BatchNormalization(x, s, s, s, v)", 9, s=noise(4), v=f32([1, 2, 3, 4])),
    on(IMAGE, "y = LRN<size=3, alpha=0.5>(x)"),
    on((3, 4), "y = LpNormalization<p=1>(x)"),
    on(IMAGE, "y = MeanVarianceNormalization(x)"),
]

PRODUCTS = [
    *(
        Case("y = MatMul(a, b)", {"a": a, "b": b})
        for a, b in [
            ((2, 3, 4), (4, 5)),
            ((3, 4), (2, 4, 5)),
            ((2, 1, 3, 4), (3, 4, 2)),
            ((4,), (2, 4, 5)),
            ((2, 3, 4), (4,)),
            ((4,), (4,)),
        ]
    ),
    Case(
        "y = Gemm<transA=1, alpha=0.5, beta=2.0>(a, b, c)", {"a": (4, 3), "b": (4, 5), "c": (3, 1)}
    ),
    *(
        Case(f'y = Einsum<equation="{equation}">(a, b)', {"a": a, "b": b})
        for equation, a, b in [
            ("bqhd,bkhd->bhqk", (2, 3, 2, 4), (2, 5, 2, 4)),
            ("...ij,jk", (2, 3, 4), (4, 5)),
            ("i,j->ji", (3,), (4,)),
            ("iij,jk->i", (3, 3, 2), (2, 4)),
            ("...i,...i->...", (2, 1, 3), (1, 4, 3)),
        ]
    ),
    on((3, 4), "y = Gemm<transB=1>(x, w)", w=noise(5, 4)),
    *(
        on(IMAGE, f"y = Conv<{attributes}>(x, w, b)", w=noise(4, depth, 3, 2), b=noise(4))
        for depth, attributes in [
            (4, "pads=[1, 0, 2, 1], strides=[2, 1]"),
            (2, "group=2, dilations=[1, 2]"),
            (1, 'group=4, auto_pad="SAME_UPPER", strides=[2, 3]'),
            (4, 'auto_pad="SAME_LOWER"'),
            (4, 'auto_pad="VALID", kernel_shape=[3, 2]'),
        ]
    ),
    Case("y = Conv<pads=[1, 1]>(x, w)", {"x": (2, 3, 7), "w": (2, 3, 3)}),
    on((1, 2, 3, 4, 3), "y = Conv(x, w)", w=noise(2, 2, 2, 2, 2)),
    *(
        on((2, 4, 3, 2), f"y = ConvTranspose<{attributes}>(x, w)", w=noise(4, 3, *window))
        for window, attributes in [
            ((2, 2), "strides=[2, 2]"),
            ((3, 4), "strides=[2, 3], pads=[1, 0, 1, 2], output_padding=[1, 2]"),
            ((3, 2), "group=2, strides=[2, 1], dilations=[2, 3]"),
            ((1, 2), "strides=[3, 3]"),
            ((3, 1), 'strides=[2, 2], auto_pad="SAME_UPPER"'),
            ((3, 3), 'strides=[2, 2], auto_pad="SAME_LOWER"'),
            ((3, 3), "strides=[2, 2], output_shape=[6, 4]"),
        ]
    ),
    on((1, 2, 4), "y = ConvTranspose<strides=[2]>(x, w, b)", w=noise(2, 3, 3), b=noise(3)),
]

IMAGES = [
    *(
        on((1, 2, 7, 6), f"y = {op}<kernel_shape=[3, 2], {attributes}>(x)")
        for op in ["MaxPool", "AveragePool"]
        for attributes in [
            "strides=[2, 2], pads=[1, 0, 2, 1]",
            "strides=[3, 3], pads=[0, 1, 0, 1], ceil_mode=1",
            "dilations=[2, 3], pads=[1, 1, 1, 1]",
            'strides=[2, 1], auto_pad="SAME_LOWER"',
        ]
    ),
    on((1, 2, 7), "y = AveragePool<kernel_shape=[3], pads=[2, 1], count_include_pad=1>(x)"),
    on(
        (1, 1, 11),
        "y = AveragePool<kernel_shape=[3], dilations=[2], strides=[4], ceil_mode=1, "
        "count_include_pad=1>(x)",
    ),
    on((1, 2, 2), "y = MaxPool<kernel_shape=[3], strides=[2]>(x)"),
    on((1, 2, 2), "y = AveragePool<kernel_shape=[3]>(x)"),
    on(IMAGE, "y = AveragePool<kernel_shape=[99, 99], strides=[99, 99], ceil_mode=1>(x)"),
    on(IMAGE, "y = MaxPool<kernel_shape=[20, 2], pads=[3, 0, 14, 0]>(x)"),
    on(IMAGE, "y = MaxPool<kernel_shape=[5, 4], pads=[2, 1, 2, 3]>(x)"),
    on(IMAGE, "y = AveragePool<kernel_shape=[4, 6], strides=[1, 2], pads=[2, 1, 0, 3]>(x)"),
    on(IMAGE, "y = GlobalAveragePool(x)"),
    on(IMAGE, "y = GlobalMaxPool(x)"),
    *(
        on(
            (1, 2, 5, 4),
            f'y = Resize<{mode}, coordinate_transformation_mode="{rule}">(x, , {operand})',
            **constants,
        )
        for rule, rounding in [
            ("half_pixel", "round_prefer_floor"),
            ("asymmetric", "floor"),
            ("align_corners", "round_prefer_ceil"),
            ("pytorch_half_pixel", "ceil"),
            ("half_pixel_symmetric", "floor"),
        ]
        for mode in ['mode="linear"', f'nearest_mode="{rounding}"']
        for operand, constants in [
            ("scales", {"scales": f32([1, 1, 0.75, 2])}),
            (", sizes", {"sizes": i64([1, 2, 8, 1])}),
        ]
    ),
    on((1, 1, 10, 5), "y = Resize(x, , scales)", scales=f32([1, 1, 0.7, 1.6])),
    on((1, 1, 5, 4), "y = Resize(x, scales)", 10, scales=f32([1, 1, 0.75, 1.5])),
    on((1, 1, 3, 4), 'y = Upsample<mode="linear", scales=[1.0, 1.0, 2.0, 1.5]>(x)', 7),
    on((1, 1, 3, 4), "y = Upsample(x, scales)", 9, scales=f32([1, 1, 2, 3])),
    Case(
        's = Shape(like)  y = Resize<mode="linear">(x, , , s)',
        {"x": (1, 2, 3, 4), "like": (1, 2, 7, 5)},
    ),
    on((1, 8, 2, 3), "y = DepthToSpace<blocksize=2>(x)"),
    on((1, 8, 2, 3), 'y = DepthToSpace<blocksize=2, mode="CRD">(x)'),
    on((1, 2, 4, 6), "y = SpaceToDepth<blocksize=2>(x)"),
]

MOVEMENT = [
    *(
        on((4, 5), f'y = Pad<mode="{mode}">(x, pads)', pads=i64(pads))
        for mode in ["constant", "edge", "reflect", "wrap"]
        for pads in [[1, 2, 3, 0], [-1, 2, 1, -2]]
    ),
    Case(
        "y = Pad(x, pads, v, axes)",
        {"x": (2, 3), "v": f32(7)},
        {"pads": i64([1, 2]), "axes": i64([-1])},
    ),
    on((2, 3), "y = Pad<pads=[0, 1, 1, 0], value=2.5>(x)", 7),
    *(
        on(
            (3, 7),
            "y = Slice(x, a, b, axis, step)",
            a=i64([a]),
            b=i64([b]),
            axis=i64([-1]),
            step=i64([step]),
        )
        for a, b, step in [
            (1, 2**63 - 1, 2),
            (-3, 99, 1),
            (5, 2, 1),
            (-2, -(2**63), -3),
            (4, 2**63 - 1, -1),
        ]
    ),
    on((3, 7), "y = Slice<starts=[1, 0], ends=[3, -1]>(x)", 9),
    on((2, 7), "y, z = Split<axis=1, num_outputs=2>(x)", outputs="float[] y, float[] z"),
    on((5, 2), "y, z = Split<split=[1, 4]>(x)", 11, "float[] y, float[] z"),
    on((6, 2), "y, z = Split(x)", 13, "float[] y, float[] z"),
    Case("y = Concat<axis=-1>(a, b, c)", {"a": (2, 3), "b": (2, 0), "c": (2, 1)}),
    on((2, 3, 4), "y = Reshape(x, shape)", shape=i64([0, -1, 3])),
    on((2, 3, 4), "t = Transpose<perm=[2, 0, 1]>(x)  y = Flatten<axis=2>(t)"),
    on((1, 3, 1), "y = Squeeze(x)"),
    on((3, 1), "s = Squeeze<axes=[1]>(x)  y = Unsqueeze<axes=[-1, 0]>(s)", 11),
    on((3, 1), "y = Expand(x, shape)", shape=i64([2, 1, 4])),
    on((2, 3), "y = Tile(x, repeats)", repeats=i64([2, 3])),
    on((2, 3, 4), "y = Trilu<upper=0>(x, k)", k=i64(1)),
    on((3, 4), "y = EyeLike<k=1>(x)"),
    Case("y = Gather<axis=1>(x, i)", {"x": (2, 5, 3), "i": i64([[4, -1], [0, 2]])}),
    Case("y = GatherElements<axis=1>(x, i)", {"x": (3, 4), "i": i64([[3, -4], [1, 1]])}),
    Case("y = GatherND(x, i)", {"x": (3, 4, 2), "i": i64([[2, -1], [0, 1]])}),
    Case("y = GatherND<batch_dims=1>(x, i)", {"x": (2, 4, 3), "i": i64([[3], [0]])}),
    Case("y = OneHot<axis=0>(i, n, v)", {"i": i64([2, -1, 9])}, {"n": i64(4), "v": f32([-1, 5])}),
    on((3, 4), "s = Shape<start=-1>(x)  y = ConstantOfShape<value=float[1] {2.5}>(s)"),
    on(
        (3, 4),
        "n = Size(x)  y = Range(n, zero, step)",
        outputs="int64[] y",
        zero=i64(0),
        step=i64(-5),
    ),
    Case("y = Range(a, b, c)", {"a": f32(0.5), "b": f32(2), "c": f32(0.25)}),
]

CASES = [*ELEMENTWISE, *REDUCTIONS, *PRODUCTS, *IMAGES, *MOVEMENT]


@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "free"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.nodes.removeprefix("y = "))
def test_operator_matches_onnx_runtime(provider, case, symbolic):
    model, feeds = case.model(symbolic), case.feeds()
    assert_close(run(model, feeds, provider), reference(model, feeds))


@pytest.mark.parametrize(
    "nodes",
    ["y = ReduceMean(x)", "y = Softmax(x)", "y = LayerNormalization(x, scale)", "y = Gelu(x)"],
)
def test_float16_is_worked_in_float32(provider, nodes):
    """These sums pass 65504, the largest float16."""
    x, scale = noise(2, 200, dtype=np.float16, scale=300) + 900, noise(200, dtype=np.float16)
    half = on(x, nodes, outputs="float16[] y", scale=scale)
    single = on(f32(x), nodes, scale=f32(scale))
    (want,) = reference(single.model(symbolic=False), single.feeds())
    assert_close(run(half.model(symbolic=False), half.feeds(), provider), [want.astype(np.float16)])
