"""DFT, STFT and mel filters, by a mixed-radix Cooley-Tukey FFT of any length."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from preheat import dims, errors
from preheat.compiler import ir
from preheat.compiler.frontend.onnx.context import Context
from preheat.compiler.frontend.onnx.operators.checks import (
    check,
    check_exact_rank,
    check_rank,
    normalize_axis,
)
from preheat.compiler.frontend.onnx.registry import Int, Number, lowers
from preheat.compiler.frontend.onnx.tensors import element_type
from preheat.compiler.ir import Op, Value
from preheat.dtypes import DType

_WIDEST_RADIX = 8
_LARGEST_TABLE, _LONGEST = 1 << 20, 1 << 24


class Complex(NamedTuple):
    real: Value
    imaginary: Value

    def map(self, change: Callable[[Value], Value]) -> Complex:
        return Complex(change(self.real), change(self.imaginary))


@lowers("DFT", since=17)
def dft_with_fixed_axis(
    context: Context,
    x: Value,
    length: Int | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    return dft(context, x, length, axis, inverse=inverse, onesided=onesided)


@lowers("DFT", since=20)
def dft(
    context: Context,
    x: Value,
    length: Int | None = None,
    axis: Int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    check_rank(x, 2)
    axis = normalize_axis(-2 if axis is None else axis, x.rank)
    check(axis < x.rank - 1, "its axis is the one that holds real and imaginary parts")
    gives_real, last = inverse and onesided, x.rank - 2
    if length is None:
        given = context.specialize(x.shape[axis])
        length = 2 * (given - 1) if gives_real else given
    check(length > 0, f"its length is {length}")
    if length > _LONGEST:
        raise errors.NotImplemented("a transform of over 2**24 points")
    signal = _parts(context, ir.move_axis(x, axis, last))
    if gives_real:
        # The spectrum is Hermitian, so every frequency that has a mirror image counts twice.
        multiplicity = [1 if 2 * n % length == 0 else 2 for n in range(length // 2 + 1)]
        factors = ir.constant(multiplicity, signal.real.dtype)
        signal = signal.map(lambda part: _fitted(part, len(multiplicity)) * factors)
    result = _transform(
        signal.map(lambda part: _fitted(part, length)), length, 1 if inverse else -1
    )
    if not inverse and ir.uniform(signal.imaginary) == 0 and length.bit_count() > 1:
        result = _with_dc_above_axis(result)
    if inverse:
        result = result.map(lambda part: part * (1 / length))
    elif onesided:
        result = result.map(lambda part: ir.narrow(part, last, 0, length // 2 + 1))
    joined = ir.stack(result[:1] if gives_real else result, last + 1).cast(x.dtype)
    return ir.move_axis(joined, last, axis)


@lowers("STFT")
def short_time_dft(
    context: Context,
    signal: Value,
    step: Int,
    window: Value | None = None,
    length: Int | None = None,
    *,
    onesided: int = 1,
) -> Value:
    check_exact_rank("its signal", signal, 2, 3)
    signal = ir.insert_axes(signal, [2]) if signal.rank == 2 else signal
    if length is None:
        length = context.specialize(signal.shape[1] if window is None else window.size)
    check(step > 0 and length > 0, f"its frames have length {length} and step {step}")
    reason = "its signal has {} samples, too few for a frame of {}"
    context.require(dims.at_least(signal.shape[1], length), reason, signal.shape[1], length)
    frames = ir.move_axis(ir.windows(ir.move_axis(signal, 1, 2), [length], [step], [1]), 1, 3)
    if window is not None:
        frames *= ir.insert_axes(context.conform(window, [length], "the window"), [1])
    return dft(context, frames, length, onesided=onesided)


@lowers("MelWeightMatrix")
def mel_weights(
    bands: Int, length: Int, rate: Int, lower: Number, upper: Number, *, output_datatype: int = 1
) -> Value:
    """A mel filter bank: triangles whose corners are evenly spaced in mels, at whole bins."""
    check(min(bands, length, rate) > 0, "its sizes and its sample rate must be positive")
    check(0 <= lower <= upper <= rate, "its edges are out of order, or beyond the sample rate")
    mels = np.linspace(math.log1p(lower / 700), math.log1p(upper / 700), bands + 2, endpoint=False)
    corners = (length + 1) * 700 * np.expm1(mels) // rate
    check(corners[-1] <= length // 2 + 1, "its upper edge is beyond the last bin")
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    rising = (bins - left) / np.maximum(centre - left, 1)
    falling = (right - bins) / np.maximum(right - centre, 1)
    weights = np.where(bins == centre, 1, np.minimum(rising, falling).clip(0))
    return ir.constant(weights, element_type(output_datatype))


def _parts(context: Context, x: Value) -> Complex:
    count = context.specialize(x.shape[-1])
    check(count in (1, 2), f"its last axis has length {count}, not 1 or 2")
    real = ir.select(x.widened(), x.rank - 1, 0)
    if count == 1:
        return Complex(real, ir.full(real.shape, 0, real.dtype))
    return Complex(real, ir.select(x.widened(), x.rank - 1, 1))


def _with_dc_above_axis(spectrum: Complex) -> Complex:
    """Give a negative DC bin of a real signal the phase +pi, by far less than a rounding error.

    The bin lies on atan2's branch cut. PyTorch gives +pi there, and vocoders are trained on that.
    An exported atan2 gives -pi for an imaginary part of exactly 0. ONNX Runtime's rounding leaves
    a positive one, except where the length is a power of two.
    """
    real, imaginary = spectrum
    is_dc = ir.positions(real.shape, real.rank - 1) < 1
    return Complex(real, ir.where(is_dc & (real < 0), real * -(2.0**-40), imaginary))


def _fitted(x: Value, length: int) -> Value:
    return ir.pad(x, [(0, length - x.shape[-1])])


def _transform(x: Complex, length: int, sign: int) -> Complex:
    """The FFT along the last axis, by decimation in frequency.

    Each stage is a sum and not a matmul, which a GPU may round to TF32.
    """
    if length == 1:
        return x
    radix = _radix(length)
    lead, rest = x.real.shape[:-1], length // radix
    shape = (*lead, radix, radix, rest)
    *outer, _, part, place = ir.axes(shape)
    terms = x.map(lambda y: ir.view(y, shape, (*outer, part * rest + place)))
    cos, sin = _twiddles(radix, rest, sign, x.real.dtype)
    twiddled = Complex(terms.real * cos, terms.real * sin)
    if ir.uniform(x.imaginary) != 0:
        twiddled = Complex(
            twiddled.real - terms.imaginary * sin, twiddled.imaginary + terms.imaginary * cos
        )
    summed = twiddled.map(lambda y: ir.reduce(Op.ADD, y, [len(lead) + 1], over_window=True))
    inner = _transform(summed, rest, sign)
    return inner.map(lambda y: ir.reshape(ir.move_axis(y, -1, -2), (*lead, length)))


def _radix(length: int) -> int:
    small = (n for n in range(_WIDEST_RADIX, 1, -1) if length % n == 0)
    large = (n for n in range(_WIDEST_RADIX, math.isqrt(length) + 1) if length % n == 0)
    return next(itertools.chain(small, large), length)


def _twiddles(radix: int, rest: int, sign: int, dtype: DType) -> Complex:
    """One stage's DFT matrix times its twiddle factors: `[radix, radix, rest]`."""
    length, shape = radix * rest, (radix, radix, rest)
    circle = np.exp(sign * 2j * np.pi * np.arange(length) / length)
    circle = np.where(4 * np.arange(length) % length, circle, circle.round())  # Exact on the axes.
    if radix * length <= _LARGEST_TABLE:
        table = circle[np.outer(range(radix), range(length)) % length].reshape(shape)
        return Complex(ir.constant(table.real, dtype), ir.constant(table.imag, dtype))
    frequency, part, place = ir.axes(shape)
    index = [dims.mod(frequency * (part * rest + place), length)]
    return Complex(
        *(ir.view(ir.constant(x, dtype), shape, index) for x in (circle.real, circle.imag))
    )
