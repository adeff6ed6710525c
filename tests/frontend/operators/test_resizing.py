"""Resize, and the operators that sample an image: GridSample and regions of interest."""

import math
from fractions import Fraction

import numpy as np
import pytest

from tests.support.models import assert_close, noise, run
from tests.support.operators import (
    PICTURE,
    Case,
    assert_matches_onnx_runtime,
    assert_out_of_range,
    codes,
    each_case,
    f32,
    i64,
    on,
)

REGIONS = f32([[0.5, 1, 5, 6.5], [-4, -30, 3, 2], [2, 2, 2.4, 2.1], [1, 0, 40, 9]])

COMMON = [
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
]


RARE = [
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
]


@each_case(common=COMMON, rare=RARE)
def test_operator_matches_onnx_runtime(provider, case, symbolic):
    assert_matches_onnx_runtime(case, provider, symbolic)


def test_a_region_in_an_image_out_of_range_names_its_node(provider):
    case = Case(
        "y = RoiAlign<sampling_ratio=1>(x, r, i)", {"x": PICTURE, "r": REGIONS[:1], "i": i64([2])}
    )
    assert_out_of_range(case, provider)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_a_wild_grid_reads_only_the_image(provider, padding):
    wild = f32([np.nan, np.inf, -np.inf, 3e38, -3e38, 0]).repeat(2).reshape(1, 1, 6, 2)
    case = Case(
        f'y = GridSample<mode="nearest", padding_mode="{padding}">(x, g)',
        {"x": np.ones((1, 1, 3, 3), np.float32), "g": wild},
    )
    (y,) = run(case.model(symbolic=False), case.feeds(), provider)
    assert y.reshape(-1).tolist() == [padding != "zeros"] * 5 + [1]


@pytest.mark.parametrize(("old", "new"), [(28, 6), (26, 22)])
@pytest.mark.parametrize("preference", ["ceil", "floor"])
def test_nearest_resize_breaks_exact_ties_as_told(outputs_of, old, new, preference):
    half = Fraction(1, 2)
    exact = [(i + half) * old / new - half for i in range(new)]
    want = [math.floor(at + half) if preference == "ceil" else math.ceil(at - half) for at in exact]
    nodes = f'y = Resize<nearest_mode="round_prefer_{preference}">(x, , , sizes)'
    assert_close(outputs_of(on(f32(range(old)), nodes, sizes=i64([new]))), [f32(want)])
