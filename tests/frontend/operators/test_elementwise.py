"""Arithmetic, activations, logic and casts."""

import numpy as np
import pytest
from onnx.helper import np_dtype_to_tensor_dtype

from tests.support.models import assert_close, noise, open_session, parse_model
from tests.support.operators import (
    IMAGE,
    WIDE_RANGE,
    Case,
    assert_matches_onnx_runtime,
    each_case,
    f32,
    i64,
    on,
)

INTEGERS = {"a": i64([[-7], [0], [9]]), "b": i64([2, -3, 4])}
UNARY = """
    Abs Neg Ceil Floor Round Sign Exp Log Sqrt Reciprocal Sin Cos Tan Sinh Cosh Tanh Asinh Acosh
    Atanh Erf Relu LeakyRelu<alpha=0.3> ThresholdedRelu Elu<alpha=2.0> Selu Celu<alpha=2.0>
    Sigmoid HardSigmoid<alpha=0.3,beta=0.4> HardSwish Gelu Gelu<approximate="tanh"> Softplus
    Softsign Mish Shrink<bias=0.25> Dropout"""

COMMON = [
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
    Case("y = Pow(a, b)", {"a": f32([-2, 0.5, 3, -1]), "b": i64([3, -2, 0, 2**24 + 1])}),
    Case("y = Sum(a, b, c)", {"a": (3,), "b": (2, 1), "c": ()}),
    Case("y = PRelu(x, slope)", {"x": IMAGE, "slope": (4, 1, 1)}),
    Case("c = Greater(a, b)  y = Where(c, a, b)", {"a": (3, 1), "b": (4,)}),
    Case("y = Clip(x, , high)", {"x": (7,), "high": f32(0.2)}),
    on((7,), "y = Clip(x, low, high)", low=f32(1), high=f32(-1)),
    on((7,), "y = Clip<min=-0.5>(x)", 7),
    on(f32([1, np.inf, -np.inf, np.nan]), "y = IsInf<detect_negative=0>(x)", outputs="bool[] y"),
    on(WIDE_RANGE, "y = CastLike(x, like)", outputs="int64[] y", like=i64(0)),
]


RARE = [
    *(on(WIDE_RANGE, f"y = {op}(x)") for op in ["Asin", "Acos", "Atan"]),
    on(np.float16([-np.inf, -6e4, 1, np.inf]), "y = Asinh(x)", outputs="float16[] y"),
]


@each_case(common=COMMON, rare=RARE)
def test_operator_matches_onnx_runtime(provider, case, symbolic):
    assert_matches_onnx_runtime(case, provider, symbolic)


@pytest.mark.parametrize("middle", [np.int32, np.bool_, np.float16])
def test_a_lossy_cast_is_not_skipped(outputs_of, middle):
    x = f32([-3.5, -0.25, 0, 0.75, 1.0004, 2049.5])
    nodes = f"t = Cast<to={np_dtype_to_tensor_dtype(np.dtype(middle))}>(x)  y = Cast<to=1>(t)"
    assert_close(outputs_of(on(x, nodes)), [f32(x.astype(middle))], tolerance=0)


def test_mod_takes_the_right_sign_and_keeps_large_integers(outputs_of):
    a, b = i64([-13, 13, -13, 13, -8, 2**61 + 5]), i64([4, -4, -4, 4, 4, 9])
    for fmod, want in enumerate([np.mod(a, b), np.fmod(a, b)]):
        case = Case(f"y = Mod<fmod={fmod}>(a, b)", {"a": a, "b": b}, outputs="int64[] y")
        assert_close(outputs_of(case), [want])


def test_an_initializer_that_is_an_input_can_be_overridden(provider):
    text = "g (float[3] x, float[3] gain) => (float[3] y) { g2 = Mul(gain, gain)  y = Mul(x, g2) }"
    session = open_session(parse_model(text, {"gain": f32([2, 2, 2])}), provider)
    x, gain = noise(3), noise(3, seed=1)
    assert_close(session.run(None, {"x": x}), [x * 4])
    assert_close(session.run(None, {"x": x, "gain": gain}), [x * gain**2])
    assert_close(session.run(None, {"x": x}), [x * 4])
