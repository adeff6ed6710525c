"""Operators that move or make elements: reshapes, slices, pads and ranges."""

import numpy as np
import pytest

from tests.support.models import assert_close, noise, open_session, parse_model
from tests.support.operators import Case, assert_matches_onnx_runtime, each_case, f32, i64, on

COMMON = [
    on((1, 8, 2, 3), "y = DepthToSpace<blocksize=2>(x)"),
    on((1, 8, 2, 3), 'y = DepthToSpace<blocksize=2, mode="CRD">(x)'),
    on((1, 2, 4, 6), "y = SpaceToDepth<blocksize=2>(x)"),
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


RARE = [
    on((2, 5, 8), "y = CenterCropPad<axes=[1, 2]>(x, size)", size=i64([8, 3])),
]


@each_case(common=COMMON, rare=RARE)
def test_operator_matches_onnx_runtime(provider, case, symbolic):
    assert_matches_onnx_runtime(case, provider, symbolic)


@pytest.mark.parametrize(
    ("start", "end", "step", "rows"),
    [(-1, -(2**63), -2, [4, 2, 0]), (50, 0, -3, [4, 1]), (1, 3, -1, []), (-8, -8, -1, [0])],
)
def test_a_backward_slice_clamps_by_the_rules_of_onnx(outputs_of, start, end, step, rows):
    x = noise(5, 2)
    bounds = {"start": i64([start]), "end": i64([end]), "step": i64([step])}
    assert_close(outputs_of(on(x, "y = Slice(x, start, end, , step)", **bounds)), [x[rows]])


def test_a_pad_keeps_the_sign_of_its_zero(outputs_of):
    nodes = """a = Pad(x, pads, plus)  b = Pad(x, pads, minus)  c = Pad(b, pads, plus)
        y = Reciprocal(a)  z = Reciprocal(b)  w = Reciprocal(c)"""
    constants = {"pads": i64([0, 1]), "plus": f32(0), "minus": f32(-0.0)}
    case = on(f32([2]), nodes, outputs="float[] y, float[] z, float[] w", **constants)
    want = [[0.5, np.inf], [0.5, -np.inf], [0.5, -np.inf, np.inf]]
    assert [x.tolist() for x in outputs_of(case)] == want


def test_an_input_that_is_compiled_in_keeps_the_sign_of_its_zero(provider):
    text = """g (float start) => (float[?] steps, float y) {
        steps = Range(start, limit, delta)  y = Reciprocal(start) }"""
    session = open_session(parse_model(text, {"limit": f32(3), "delta": f32(1)}), provider)
    inverses = [session.run(None, {"start": f32(zero)})[1] for zero in (0.0, -0.0)]
    assert inverses == [np.inf, -np.inf]
