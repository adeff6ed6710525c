"""The types of fewer than 16 bits, and packed blocks, against ml_dtypes and ONNX's reference."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from preheat.compiler.frontend.onnx.operators.gguf import _FORMATS
from preheat.dtypes import DType
from tests.support.models import CPU, assert_close, parse_model, run
from tests.support.operators import Case, i64, on

NARROW = [dtype for dtype in DType if dtype.is_narrow]
FLOATS = [dtype for dtype in NARROW if "FLOAT" in dtype.name and dtype is not DType.FLOAT8_E8M0FNU]


def every(dtype):
    return np.arange(2**dtype.bits).astype(f"u{dtype.itemsize}").view(dtype.numpy)


def outputs(case, provider):
    return run(case.model(symbolic=False), case.feeds(), provider)


def declared(dtype):
    return f"{dtype.onnx_name.removeprefix('tensor(').removesuffix(')')}[] y"


def assert_same_numbers(got, want):
    got, want = got.astype(np.float32), want.astype(np.float32)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_code_is_widened_exactly(provider, dtype):
    (y,) = outputs(on(every(dtype), "y = Cast<to=1>(x)", 28), provider)
    assert_same_numbers(y, every(dtype))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_packed_weights_are_read(dtype):
    weights = every(dtype)[1:]
    (y,) = run(
        parse_model("g () => (float[] y) { y = Cast<to=1>(w) }", {"w": weights}, 28), {}, CPU
    )
    assert_same_numbers(y, weights)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_ties_and_overflows_round_as_ml_dtypes_does(provider, dtype):
    levels = np.unique(every(dtype).astype(np.float32))
    levels = levels[np.isfinite(levels)]
    levels = np.append(levels, [2 * levels[-1] - levels[-2], 1e30, np.inf]).astype(np.float32)
    ties = (levels[1:] + levels[:-1]) / 2
    x = np.concatenate([levels, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    x = np.concatenate([x, -x])
    case = on(x, f"y = Cast<to={dtype.value}, saturate=0>(x)", 28, declared(dtype))
    with np.errstate(all="ignore"):
        assert_same_numbers(*outputs(case, provider), x.astype(dtype.numpy))


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16], ids=str)
def test_the_bits_of_a_half_type_survive_a_round_trip(dtype):
    bits = every(DType.UINT16)
    nodes = f"y = BitCast<to={dtype.value}>(x)  z = BitCast<to=4>(y)"
    y, z = outputs(on(bits, nodes, 26, f"{declared(dtype)}, uint16[] z"), CPU)
    with np.errstate(invalid="ignore"):
        assert_same_numbers(y, every(dtype))
        is_number = ~np.isnan(y.astype(np.float32))
    np.testing.assert_array_equal(z[is_number], bits[is_number])


def test_narrow_elements_are_moved_and_padded(provider):
    x = every(DType.INT4).reshape(4, 4)
    constants = {"pads": i64([1, 0, 0, 2]), "fill": np.array(-3, x.dtype)}
    case = Case("t = Transpose(x)  y = Pad(t, pads, fill)", {"x": x}, constants, 25, "int4[] y")
    want = np.pad(x.T.astype(np.int8), [(1, 0), (0, 2)], constant_values=-3)
    assert_same_numbers(*outputs(case, provider), want)


@pytest.mark.skipif(not onnx.defs.has("DequantizePacked"), reason="needs a newer onnx")
@pytest.mark.parametrize("name", _FORMATS)
def test_packed_blocks_match_the_reference(name):
    elements, size, _ = _FORMATS[name]
    x = np.random.default_rng(size).integers(0, 256, 6 * size, np.uint8)
    case = on(x, f'y = DequantizePacked<format="{name}", shape=[3, {2 * elements}]>(x)', 29)
    with np.errstate(all="ignore"):
        want = ReferenceEvaluator(case.model(symbolic=False)).run(None, case.feeds())
    assert_close(outputs(case, CPU), want)
