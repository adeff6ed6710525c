"""The less common operators against ONNX Runtime, in the modes that ONNX's own cases leave out."""

import numpy as np
import onnx
import pytest

from preheat import errors
from tests.frontend.operators.test_operators import WIDE_RANGE, Case, f32, i64, on
from tests.support.models import CPU, assert_close, noise, plan_for, reference, run


def codes(*shape, dtype=np.uint8, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(
        limits.min, limits.max, shape, dtype, True
    )


def i32(values):
    return np.array(values, np.int32)


def floats(*shape, seed=0):
    """As the text of an attribute."""
    return str([round(x, 3) for x in noise(*shape, seed=seed).reshape(-1).tolist()])


def outputs(*kinds):
    return ", ".join(f"{kind}[] {name}" for kind, name in zip(kinds, "yzwv", strict=False))


Q, KV, PAST = (2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 2, 8)
KEEP = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 0, 1, 1]], bool)
ANGLES = {"c": noise(9, 2), "s": noise(9, 2, seed=1)}

ATTENTION = [
    Case("y = Attention(q, k, v, m)", {"q": Q, "k": KV, "v": KV, "m": KEEP}, opset=23),
    Case(
        "y, z, w = Attention<is_causal=1, softcap=2.0>(q, k, v, m, pk, pv)",
        {"q": (2, 4, 5, 8), "k": KV, "v": KV, "m": (2, 1, 5, 7), "pk": PAST, "pv": PAST},
        opset=23,
        outputs=outputs("float", "float", "float"),
    ),
    Case(
        "y = Attention<q_num_heads=2, kv_num_heads=1, is_causal=1>(q, k, v, , , , n)",
        {"q": (2, 2, 8), "k": (2, 6, 4), "v": (2, 6, 3), "n": i64([6, 3])},
        opset=24,
    ),
    Case(
        "y = RotaryEmbedding<interleaved=1, rotary_embedding_dim=4>(x, c, s, p)",
        {"x": (2, 2, 3, 6), "p": i64([[0, 8, 2], [5, 5, 1]])},
        ANGLES,
        opset=23,
    ),
    Case("y = com.microsoft.RotaryEmbedding(x, p, c, s)", {"x": (2, 3, 8), "p": i64([4])}, ANGLES),
    *(
        Case(
            f"y = com.microsoft.Attention<num_heads=2{attributes}>(x, w, b, m)",
            {"x": (2, 3, 8), "m": mask},
            {"w": noise(8, 24, scale=0.4), "b": noise(24)},
        )
        for attributes, mask in [
            (", unidirectional=1", i32([3, 2])),
            (", scale=0.3", i32([3, 2, 1, 0])),
            (", qkv_hidden_sizes=[10, 10, 4]", i32([[1, 0, 1], [1, 1, 0]])),
            (", mask_filter_value=-2.0", i32(np.tri(3)[None].repeat(2, 0))),
        ]
    ),
    Case(
        "y, z = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, b, , past)",
        {"x": (1, 2, 8), "past": (2, 1, 2, 3, 4)},
        {"w": noise(8, 24, scale=0.4), "b": noise(24)},
        outputs=outputs("float", "float"),
    ),
    Case(
        "y, z, w = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, v, b, m, a, pk, pv)",
        {
            **dict.fromkeys("qkv", (2, 3, 16)),
            "m": i32([[1, 1, 0, 1, 1], [0, 1, 1, 1, 0]]),
            "a": (1, 2, 3, 5),
            "pk": PAST,
            "pv": PAST,
        },
        {"b": noise(48)},
        outputs=outputs("float", "float", "float"),
    ),
    Case(
        "y = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, v, b)",
        {"q": (2, 3, 16), "k": KV, "v": KV},
        {"b": noise(48)},
    ),
    on(
        codes(2, 3, 8),
        "y = com.microsoft.QAttention<num_heads=2>(x, w, b, s, s, , xz, wz)",
        w=codes(8, 24),
        b=noise(24),
        s=f32(0.007),
        xz=np.uint8(120),
        wz=np.uint8(131),
    ),
]

TIES = f32([[2, -0.0, 7, 2, 0, -np.inf, 7, 2, np.inf], [1, 1, 1, 1, 1, 1, 1, 1, 1]])
REPEATS = i64([[0, -1, 2], [0, 3, 2], [1, 3, 2], [0, 0, -2], [3, 3, 3]])

ORDERS = [
    *(
        on(x, f"y, z = TopK<{attributes}>(x, k)", outputs=outputs(kind, "int64"), k=i64([k]))
        for x, kind, attributes, k in [
            (TIES, "float", "largest=1", 7),
            (TIES, "float", "largest=0", 9),
            (TIES, "float", "largest=1", 1),
            (TIES, "float", "largest=1", 0),
            (noise(2, 11, 3, dtype=np.float64), "double", "axis=1", 5),
            (codes(70, dtype=np.int64), "int64", "largest=0", 37),
            (codes(3, 20, dtype=np.int32), "int32", "axis=0", 2),
        ]
    ),
    on((3, 6), "y, z = TopK<k=2>(x)", 9, outputs("float", "int64")),
    *(on(TIES.reshape(2, 3, 3), "y = Hardmax<axis=1>(x)", opset) for opset in [11, 13]),
    on((2, 5, 19), "y = CumSum<exclusive=1, reverse=1>(x, axis)", axis=i64(1)),
    on(codes(3, 40, dtype=np.int32), "y = CumSum(x, axis)", outputs="int32[] y", axis=i64(-1)),
    on((7, 2), "y = CumProd<exclusive=1>(x, axis)", 26, axis=i64(0)),
    *(
        Case(
            f'y = ScatterElements<reduction="{reduction}">(x, i, u)',
            {"x": (4, 3), "i": REPEATS, "u": (5, 3)},
        )
        for reduction in ["add", "mul", "max", "min"]
    ),
    Case(
        'y = ScatterElements<axis=1, reduction="add">(x, i, u)',
        {"x": codes(6, 4, dtype=np.int8), "i": REPEATS, "u": codes(5, 3, dtype=np.int8)},
        outputs="int8[] y",
    ),
    Case("y = ScatterND(x, i, u)", {"x": (4, 3, 21), "i": i64([[3, 0], [-4, 2]]), "u": (2, 21)}),
    Case(
        'y = ScatterND<reduction="mul">(x, i, u)',
        {"x": (3, 2, 2), "i": i64([[1], [0], [1]]), "u": (3, 2, 2)},
    ),
    Case(
        "t = Relu(x)  y = ScatterND(t, i, u)  n = Neg(u)  z = ScatterND(t, i, n)  w = Add(t, z)",
        {"x": (5,), "i": i64([[4], [1]]), "u": (2,)},
        outputs=outputs("float", "float", "float"),
    ),
    Case("y = ScatterND(x, i, u)", {"x": (3, 2), "i": i64(np.zeros((0, 1))), "u": (0, 2)}),
    Case(
        'y = TensorScatter<mode="circular">(x, u, i)',
        {"x": (2, 2, 5, 3), "u": (2, 2, 3, 3), "i": i64([4, 11])},
        opset=24,
    ),
    Case("y = ReverseSequence(x, n)", {"x": (4, 3, 2), "n": i64([4, 1, 2])}),
]

PICTURE = (2, 2, 7, 6)
REGIONS = f32([[0.5, 1, 5, 6.5], [-4, -30, 3, 2], [2, 2, 2.4, 2.1], [1, 0, 40, 9]])

IMAGES = [
    *(
        on(PICTURE, f"y, z = MaxPool<{attributes}>(x)", outputs=outputs("float", "int64"))
        for attributes in [
            "kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1]",
            "kernel_shape=[2, 2], dilations=[2, 1], storage_order=1",
        ]
    ),
    on((1, 2, 2), "y = MaxPool<kernel_shape=[2], dilations=[3], pads=[1, 1]>(x)"),
    on(
        (2, 2, 4, 6),
        """p, i = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)
        y = MaxUnpool<kernel_shape=[2, 2], strides=[2, 2]>(p, i)""",
    ),
    on(PICTURE, "y = LpPool<kernel_shape=[3, 2], p=3, pads=[1, 0, 1, 1], strides=[2, 2]>(x)"),
    on(PICTURE, "y = GlobalLpPool(x)"),
    *(
        on(PICTURE, f"y = Resize<{attributes}>(x, , , sizes)", sizes=i64([2, 2, *size]))
        for attributes, size in [
            ('mode="cubic"', (10, 4)),
            ('mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5', (3, 13)),
            ('mode="cubic", antialias=1', (2, 9)),
            ('mode="linear", antialias=1, exclude_outside=1', (3, 4)),
        ]
    ),
    *(
        Case(
            f"""y = Resize<mode="{mode}", coordinate_transformation_mode="tf_crop_and_resize",
            extrapolation_value=9.0>(x, roi, , sizes)""",
            {"x": PICTURE, "roi": f32([0, 0, 0.11, -0.2, 1, 1, 1.3, 0.83])},
            {"sizes": i64([2, 2, 5, 4])},
        )
        for mode in ["nearest", "linear"]
    ),
    on(
        codes(1, 1, 4, 4),
        'y = Resize<mode="linear">(x, , scales)',
        outputs="uint8[] y",
        scales=f32([1, 1, 2, 2]),
    ),
    *(
        Case(
            f'y = GridSample<mode="{mode}", padding_mode="{edge}", align_corners={align}>(x, g)',
            {"x": PICTURE, "g": noise(2, 3, 4, 2, scale=1.5)},
        )
        for mode, edge, align in [
            ("linear", "zeros", 0),
            ("linear", "reflection", 1),
            ("nearest", "border", 0),
            ("nearest", "reflection", 0),
            ("cubic", "border", 1),
            ("cubic", "reflection", 0),
        ]
    ),
    Case("r = Relu(x)  y = GridSample(r, g)", {"x": (2, 9, 3, 4), "g": (2, 5, 3, 2)}),
    Case("y = GridSample(x, g)", {"x": (1, 2, 3, 4, 3), "g": (1, 2, 2, 3, 3)}),
    *(
        Case(
            f"y = RoiAlign<output_height=2, output_width=3{attributes}>(x, r, i)",
            {"x": PICTURE, "r": REGIONS, "i": i64([1, 0, 0, 1])},
        )
        for attributes in [
            "",
            ', mode="max"',
            ", sampling_ratio=2, spatial_scale=0.5",
            ', coordinate_transformation_mode="output_half_pixel"',
        ]
    ),
    Case(
        "y = MaxRoiPool<pooled_shape=[2, 3]>(x, r)",
        {"x": PICTURE, "r": np.hstack([f32([[1], [0], [0], [1]]), REGIONS])},
    ),
    Case(
        "y = DeformConv<group=2, offset_group=2, strides=[2, 1], pads=[1, 0, 0, 0]>(x, w, o, b, m)",
        {"x": (2, 4, 4, 4), "o": (2, 16, 2, 3), "m": (2, 8, 2, 3)},
        {"w": noise(6, 2, 2, 2), "b": noise(6)},
    ),
    on(
        (2, 12, 9),
        "y = Col2Im<strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 1]>(x, size, block)",
        size=i64([6, 6]),
        block=i64([2, 3]),
    ),
    Case("y = ConvTranspose<group=2>(x, w)", {"x": (1, 4, 3, 2), "w": (4, 3, 2, 2)}),
    on((2, 5, 8), "y = CenterCropPad<axes=[1, 2]>(x, size)", size=i64([8, 3])),
]

NUMERICS = [
    *(on(WIDE_RANGE, f"y = {op}(x)") for op in ["Asin", "Acos", "Atan"]),
    on((2, 5, 5), "y = Det(x)"),
    on(f32([[[0, 2], [3, 1]], [[1, 2], [2, 4]], [[0, 1], [0, 1]]]), "y = Det(x)"),
    on((2, 12, 3, 2), "y = DFT(x, n, axis)", n=i64(22), axis=i64(1)),
    on((2, 13, 1), "y = DFT<onesided=1>(x)"),
    on((2, 16, 2), "y = DFT<inverse=1>(x)", 17),
    on((2, 40, 1), "y = STFT(x, step, w)", step=i64(7), w=noise(16)),
    on(
        (3, 2, 4),
        "y, z, w = BatchNormalization<training_mode=1>(x, s, s, s, s)",
        outputs=outputs("float", "float", "float"),
        s=f32([2, 3]),
    ),
    on((3, 2, 4), "y = BatchNormalization<spatial=0>(x, s, s, s, s)", 7, s=abs(noise(2, 4))),
    Case(
        "y = SoftmaxCrossEntropyLoss<ignore_index=1>(x, t, w)",
        {"x": (3, 4, 2), "t": i64([[0, 1], [3, 3], [1, 2]]), "w": abs(noise(4))},
    ),
]

STEP = {"s": f32(0.031), "z0": np.uint8(119), "t": f32(0.043), "z1": np.uint8(130)}
BY_FILTER = {"w": codes(4, 2, 3, 2), "ws": f32([1, 2, 3, 4]) / 1700, "wz": np.uint8([9, 9, 9, 9])}


def quantized(nodes, inputs, **constants):
    return Case(nodes, inputs, STEP | constants, outputs="uint8[] y")


QUANTIZED = [
    on(WIDE_RANGE, "y = QuantizeLinear(x, s, z)", outputs="int8[] y", s=f32(0.2), z=np.int8(-3)),
    on(
        (3, 7),
        """q = QuantizeLinear<block_size=3, output_dtype=22>(x, s)
        y = DequantizeLinear<block_size=3>(q, s)""",
        21,
        s=abs(noise(3, 3)) / 4,
    ),
    on((3, 2, 9), "y, z, w = DynamicQuantizeLinear(x)", outputs=outputs("uint8", "float", "uint8")),
    Case(
        "y = MatMulInteger(a, b, p, q)",
        {"a": codes(2, 3, 300), "b": codes(300, 5), "p": np.array(200, np.uint8), "q": codes(5)},
        outputs="int32[] y",
    ),
    Case(
        "y = ConvInteger<group=2, pads=[1, 0, 2, 1]>(x, w, p, q)",
        {"x": codes(2, 4, 5, 4), "p": np.array(77, np.uint8)},
        {"w": codes(4, 2, 3, 2), "q": np.uint8(140)},
        outputs="int32[] y",
    ),
    quantized(
        "y = QLinearConv<group=2, pads=[1, 1, 1, 1]>(x, s, z0, w, ws, wz, t, z1, b)",
        {"x": codes(2, 4, 5, 4)},
        b=i32([900, -40, 0, 7]),
        **BY_FILTER,
    ),
    quantized(
        "y = com.microsoft.QLinearConv<group=2, channels_last=1>(x, s, z0, w, ws, wz, t, z1)",
        {"x": codes(1, 5, 4, 4)},
        **BY_FILTER,
    ),
    quantized(
        "y = com.microsoft.QGemm<transB=1, alpha=0.01>(x, s, z0, w, s, z1, c, t, z1)",
        {"x": codes(3, 9)},
        w=codes(4, 9),
        c=i32([500, -9000, 3, 0]),
    ),
    on(
        (2, 3, 9),
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, s, z, b)",
        w=codes(9, 4),
        s=abs(noise(4)),
        z=codes(4),
        b=noise(4),
    ),
    *(
        quantized(
            f"y = com.microsoft.QLinear{op}(a, s, z0, b, t, z1, u, z0)",
            {"a": codes(3, 4), "b": codes(4)},
            u=f32(0.0771),
        )
        for op in ["Add", "Mul"]
    ),
    *(
        quantized(
            f"y = com.microsoft.QLinear{op}(x, s, z0, u, low)",
            {"x": codes(1, 3, 4, 3)},
            u=f32(step),
            low=np.uint8(low),
        )
        for op, step, low in [
            ("Sigmoid", 1 / 256, 0),
            ("LeakyRelu<alpha=0.2>", 0.0213, 50),
            ("Softmax<opset=13, axis=2>", 1 / 256, 0),
            ("AveragePool<kernel_shape=[2, 2], pads=[1, 0, 0, 1]>", 0.0213, 128),
            ("GlobalAveragePool<channels_last=1>", 0.0213, 128),
        ]
    ),
    quantized(
        "y = com.microsoft.QLinearConcat<axis=1>(t, z1, a, s, z0, b, t, z1)",
        {"a": codes(2, 3), "b": codes(2, 2)},
    ),
    quantized(
        "y = com.microsoft.QLinearWhere(c, a, s, z0, b, t, z1, t, z1)",
        {"c": KEEP, "a": codes(3, 5), "b": codes(5)},
    ),
    quantized("y = com.microsoft.NhwcMaxPool<kernel_shape=[2, 2]>(x)", {"x": codes(1, 3, 4, 2)}),
]

NORM = {"g": noise(6), "h": noise(6, seed=1), "b": noise(6, seed=2)}
TOKENS = {"t": i32([[3, 0, 1], [2, 2, 4]]), "s": i32([[0, 0, 1], [1, 0, 0]])}

FUSED = [
    *(on(WIDE_RANGE, f"y = com.microsoft.{op}(x)") for op in ["Gelu", "QuickGelu"]),
    *(on((2, 6), f"y = com.microsoft.{op}(x, b)", **NORM) for op in ["BiasGelu", "FastGelu"]),
    on((2, 6), "y = SimplifiedLayerNormalization(x, g)", **NORM),
    on((2, 6), "y = LayerNormalization(x, g, h)", 12, **NORM),
    *(
        Case(
            f"y, , , z = com.microsoft.{call}",
            {"x": (2, 3, 6), "r": (3, 6)},
            NORM,
            outputs=outputs("float", "float"),
        )
        for call in [
            "SkipLayerNormalization(x, r, g, h, b)",
            "SkipSimplifiedLayerNormalization(x, r, g, b)",
        ]
    ),
    Case(
        "y, z, w = com.microsoft.EmbedLayerNormalization(t, s, words, places, kinds, g, h, m)",
        {**TOKENS, "m": i32([[1, 0, 1], [1, 0, 0]])},
        {"words": noise(5, 6), "places": noise(4, 6), "kinds": noise(2, 6), **NORM},
        outputs=outputs("float", "int32", "float"),
    ),
    Case(
        """y, z = com.microsoft.QEmbedLayerNormalization(t, s, words, places, kinds, g, g, ,
        u, u, u, u, u, o, o, o, o, o)""",
        TOKENS,
        {"words": codes(5, 6), "places": codes(4, 6), "kinds": codes(2, 6), "g": codes(6)}
        | {"u": f32(0.02), "o": np.uint8(100)},
        outputs=outputs("float", "int32"),
    ),
    Case(
        "y = com.microsoft.FusedMatMul<alpha=0.5, transA=1, transBatchA=1, transB=1>(a, b)",
        {"a": (4, 2, 3), "b": (2, 5, 4)},
    ),
    on(
        (3, 4),
        'y = com.microsoft.FusedGemm<activation="LeakyRelu", activation_alpha=0.3>(x, w, b)',
        w=noise(4, 6),
        **NORM,
    ),
    *(
        Case(
            f"""y = com.microsoft.FusedConv<activation="{name}",
            activation_params={settings}>(x, w, b, z)""",
            {"x": (1, 2, 4, 4), "z": (1, 6, 3, 3)},
            {"w": noise(6, 2, 2, 2), **NORM},
        )
        for name, settings in [("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.4])]
    ),
]

ROWS = f32([[1, -2, 0.5], [0, 0, 0], [-1, -3, -0.25], [0.3, 2, 1]])
LABELLED = outputs("int64", "float")


def svm(classes, attributes):
    pairs = classes * (classes - 1) // 2
    attributes = attributes.format(a=floats(pairs, seed=3), b=floats(pairs, seed=4))
    return on(
        ROWS,
        f"""y, z = ai.onnx.ml.SVMClassifier<{attributes}, kernel_params=[0.4, 0.5, 2.0],
        classlabels_ints={list(range(5, 5 + classes))}, vectors_per_class={[2] * classes},
        support_vectors={floats(2 * classes, 3)}, rho={floats(pairs)},
        coefficients={floats(classes - 1, 2 * classes)}>(x)""",
        outputs=LABELLED,
    )


CLASSICAL = [
    on(ROWS, f"y = ai.onnx.ml.Scaler<offset={floats(3)}, scale={floats(3, seed=1)}>(x)"),
    *(on(ROWS, f'y = ai.onnx.ml.Normalizer<norm="{norm}">(x)') for norm in ["MAX", "L1", "L2"]),
    on(ROWS, "y = ai.onnx.ml.Binarizer<threshold=0.5>(x)"),
    on(ROWS, f"y = ai.onnx.ml.Imputer<imputed_value_floats={floats(3)}>(x)"),
    on((4,), "y = ai.onnx.ml.ArrayFeatureExtractor(x, i)", i=i64([[3], [0]])),
    Case(
        "y = ai.onnx.ml.FeatureVectorizer<inputdimensions=[2, 3]>(a, b)", {"a": (2, 3), "b": (2, 2)}
    ),
    on(i64([[4, 9], [-1, 2]]), "y = ai.onnx.ml.OneHotEncoder<cats_int64s=[9, -1, 4]>(x)"),
    on(
        i64(range(-2, 10)),
        f"""y = ai.onnx.ml.LabelEncoder<keys_int64s=[8, 1, -1, 4, 3], values_floats={floats(5)},
        default_float=7.0>(x)""",
    ),
    on(
        ROWS,
        f"""y = ai.onnx.ml.LinearRegressor<targets=2, coefficients={floats(2, 3)},
        intercepts={floats(2)}>(x)""",
    ),
    *(
        on(
            ROWS,
            f"""y, z = ai.onnx.ml.LinearClassifier<post_transform="{transform}",
            classlabels_ints={labels}, coefficients={floats(columns, 3)},
            intercepts={floats(columns)}>(x)""",
            outputs=LABELLED,
        )
        for transform, labels, columns in [
            ("SOFTMAX", [7, 3, 5], 3),
            ("SOFTMAX_ZERO", [7, 3, 5], 3),
            ("LOGISTIC", [7, 3], 2),
            ("LOGISTIC", [7, 3], 1),
            ("NONE", [7, 3], 1),
        ]
    ),
    on(
        f32([[0.1], [0.8], [0.999]]),
        'y = ai.onnx.ml.LinearRegressor<post_transform="PROBIT", coefficients=[1.0]>(x)',
    ),
    *(
        on(
            ROWS,
            f"""y = ai.onnx.ml.SVMRegressor<{attributes}, n_supports=2, rho=[0.1],
            kernel_params=[0.4, 0.5, 3.0], support_vectors={floats(2, 3)},
            coefficients={floats(2)}>(x)""",
        )
        for attributes in ['kernel_type="POLY"', 'kernel_type="SIGMOID", one_class=1']
    ),
    svm(2, 'kernel_type="RBF"'),
    svm(2, 'post_transform="LOGISTIC"'),
    svm(4, 'kernel_type="POLY"'),
    svm(2, 'kernel_type="RBF", prob_a={a}, prob_b={b}'),
    svm(3, "prob_a={a}, prob_b={b}"),
]

CASES = [*ATTENTION, *ORDERS, *IMAGES, *NUMERICS, *QUANTIZED, *FUSED, *CLASSICAL]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.nodes.partition("= ")[2][:70])
def test_operator_matches_onnx_runtime(provider, case):
    """Sizes are free on the CPU and fixed on the GPU, since ONNX's cases fix them on the CPU."""
    model, feeds = case.model(symbolic=provider == CPU), case.feeds()
    assert_close(run(model, feeds, provider), reference(model, feeds))


@pytest.mark.parametrize("case", [c for c in ATTENTION if "Attention" in c.nodes])
def test_attention_never_stores_its_scores(case):
    plan = plan_for(case.model(symbolic=True), feeds=case.feeds())
    assert [step.kind for step in plan.steps].count("attention") == 1


def test_each_further_rotation_costs_one_kernel():
    def kernels(nodes):
        inputs = {"x": (2, 2, 3, 4), "p": i64([[0, 8, 2], [5, 5, 1]])}
        return len(plan_for(Case(nodes, inputs, ANGLES, 23).model(symbolic=False)).steps)

    once = "y = RotaryEmbedding(x, c, s, p)"
    twice = "t = RotaryEmbedding(x, c, s, p)  y = RotaryEmbedding(t, c, s, p)"
    assert kernels(twice) == kernels(once) + 1


@pytest.mark.parametrize(("length", "count"), [(1500, 1100), (65, 65), (300, 2)])
def test_top_k_is_a_stable_sort(provider, length, count):
    x = codes(length, dtype=np.int8)
    case = on(x, "y, z = TopK<largest=0>(x, k)", outputs=outputs("int8", "int64"), k=i64([count]))
    order = np.argsort(x, kind="stable")[:count]
    assert_close(run(case.model(symbolic=False), case.feeds(), provider), [x[order], order])


@pytest.mark.skipif(not onnx.defs.has("CausalConvWithState"), reason="needs a newer onnx")
def test_a_body_that_needs_a_length_fixes_it():
    inputs = {"x": (2, 3, 5), "w": (3, 1, 2)}
    case = Case("y, z = CausalConvWithState(x, w)", inputs, {}, 27, outputs("float", "float"))
    x, w = case.feeds().values()
    earlier = np.pad(x, [(0, 0), (0, 0), (1, 0)])[..., :-1]
    got = run(case.model(symbolic=True), case.feeds(), CPU)
    assert_close(got, [earlier * w[..., 0] + x * w[..., 1], x[..., -1:]])


OUT_OF_RANGE = [
    Case("y = ScatterElements(x, i, u)", {"x": (3, 2), "i": i64([[0, 3]]), "u": (1, 2)}),
    Case(
        'y = ScatterND<reduction="add">(x, i, u)',
        {"x": (3, 2), "i": i64([[-(2**63)]]), "u": (1, 2)},
    ),
    Case("y = ScatterElements(x, i, u)", {"x": (3, 1), "i": i64([[0, 1]]), "u": (1, 2)}),
    Case("y = MaxUnpool<kernel_shape=[2]>(x, i)", {"x": (1, 1, 2), "i": i64([[[0, -1]]])}),
    Case("y = ReverseSequence(x, n)", {"x": (3, 2), "n": i64([1, -1])}),
    Case("y = TensorScatter(x, u, i)", {"x": (1, 4, 2), "u": (1, 2, 2), "i": i64([3])}, opset=24),
    Case(
        "y = RoiAlign<sampling_ratio=1>(x, r, i)", {"x": PICTURE, "r": REGIONS[:1], "i": i64([2])}
    ),
    Case("y = RotaryEmbedding(x, c, s, p)", {"x": (1, 1, 1, 4), "p": i64([[-1]])}, ANGLES, 23),
    on(i64([1, 2]), "y = ai.onnx.ml.OneHotEncoder<cats_int64s=[1], zeros=0>(x)"),
]


@pytest.mark.parametrize("case", OUT_OF_RANGE, ids=lambda case: case.nodes[4:20])
def test_a_position_out_of_range_names_its_node(provider, case):
    with pytest.raises(errors.InvalidArgument, match="out of range in node 'y'"):
        run(case.model(symbolic=True), case.feeds(), provider)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_a_wild_grid_reads_only_the_image(provider, padding):
    wild = f32([np.nan, np.inf, -np.inf, 3e38, -3e38, 0]).repeat(2).reshape(1, 1, 6, 2)
    case = Case(
        f'y = GridSample<mode="nearest", padding_mode="{padding}">(x, g)',
        {"x": np.ones((1, 1, 3, 3), np.float32), "g": wild},
    )
    (y,) = run(case.model(symbolic=False), case.feeds(), provider)
    assert y.reshape(-1).tolist() == [padding != "zeros"] * 5 + [1]
