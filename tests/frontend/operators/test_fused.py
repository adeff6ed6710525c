"""The fused operators that ONNX Runtime's optimiser writes."""

import numpy as np

from tests.support.models import noise
from tests.support.operators import (
    WIDE_RANGE,
    Case,
    assert_matches_onnx_runtime,
    codes,
    each_case,
    f32,
    i32,
    on,
    outputs,
)

NORM = {"g": noise(6), "h": noise(6, seed=1), "b": noise(6, seed=2)}
TOKENS = {"t": i32([[3, 0, 1], [2, 2, 4]]), "s": i32([[0, 0, 1], [1, 0, 0]])}

RARE = [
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


@each_case(rare=RARE)
def test_operator_matches_onnx_runtime(provider, case, symbolic):
    assert_matches_onnx_runtime(case, provider, symbolic)
