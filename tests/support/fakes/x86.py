"""Intel's dot products and tile registers by their definitions, for processors that lack them."""

import ctypes
import re

import numpy as np

from preheat.plan import CPU_TARGETS
from preheat.runtime.cpu import host, host_target
from tests.support import isolated_cpu
from tests.support.isolated_cpu import compile_object

_VECTOR_CALL = re.compile(r"(%\w+) = call <(\d+) x i(\d+)> @llvm\.x86\.[\w.]+\((.*)\)")
_BFLOAT16_CALL = re.compile(
    r"(%\w+) = call <16 x float> @llvm\.x86\.avx512bf16\.dpbf16ps\.512\((.*)\)"
)
_TILE_CALL = re.compile(r"call void @llvm\.x86\.(\w+)\(")
_TILE, _ADDRESS, _STRIDE = ctypes.c_int8, ctypes.c_void_p, ctypes.c_int64


def real_or_emulated(name, monkeypatch):
    """The target of that name, on which `run_guarded` then works. It is real if it can be."""
    if target := host.runnable_targets().get(name):
        return target
    monkeypatch.setattr(isolated_cpu, "compile_object", compile_emulated)
    return CPU_TARGETS[name]


def compile_emulated(source, target):
    """Code that does here what `source` would do on `target`, for which it must also build."""
    if "@llvm.x86" in source:
        compile_object(source, target)
    # As 16-bit integers, which every processor has.
    source = _BFLOAT16_CALL.sub(_bfloat16_call, source).replace("x bfloat>", "x i16>")
    source = _TILE_CALL.sub(_tile_call, _VECTOR_CALL.sub(_vector_call, source))
    return compile_object(source, host_target())


def _vector_call(call):
    """Each lane sums the products of its parts. A lane of 16 bits saturates."""
    name, lanes, bits = call[1], int(call[2]), int(call[3])
    if "vpermi2var" in call[0]:
        return _permute(name, lanes, *re.split(", (?=<)", call[4]))
    *sums, a, b = call[4].split(", ")
    count, wide = int(a[1:].split()[0]), f"<{lanes} x i32>"
    every = f"<{count} x i32>"
    lines = [
        f"{name}.a = {'zext' if 'x i8>' in a else 'sext'} {a} to {every}",
        f"{name}.b = sext {b} to {every}",
        f"{name}.p = mul {every} {name}.a, {name}.b",
        f"{name}.s0 = freeze {sums[0] if sums else f'{wide} zeroinitializer'}",
    ]
    for n in range(terms := count // lanes):
        picks = ", ".join(f"i32 {at}" for at in range(n, count, terms))
        lines.append(
            f"{name}.t{n} = shufflevector {every} {name}.p, {every} poison, {wide} <{picks}>"
        )
        lines.append(f"{name}.s{n + 1} = add {wide} {name}.s{n}, {name}.t{n}")
    if bits == 32:
        return "\n".join([*lines, f"{name} = freeze {wide} {name}.s{terms}"])
    lines += [
        f"{name}.l = call {wide} @llvm.smax({wide} {name}.s{terms}, {wide} splat (i32 -32768))",
        f"{name}.h = call {wide} @llvm.smin({wide} {name}.l, {wide} splat (i32 32767))",
    ]
    return "\n".join([*lines, f"{name} = trunc {wide} {name}.h to <{lanes} x i16>"])


def _bfloat16_call(call):
    """Two fused multiply-adds, the odd pair's first. Every subnormal counts as zero."""
    name, (sums, *operands) = call[1], call[2].split(", ")
    words, floats, lines = "<16 x i32>", "<16 x float>", []

    def emit(text):
        lines.append(f"{name}.{len(lines)} = {text}")
        return f"{name}.{len(lines) - 1}"

    def flushed(bits):
        exponent = emit(f"and {words} {bits}, splat (i32 {0x7F800000})")
        is_tiny = emit(f"icmp eq {words} {exponent}, zeroinitializer")
        sign = emit(f"and {words} {bits}, splat (i32 {-(2**31)})")
        kept = emit(f"select <16 x i1> {is_tiny}, {words} {sign}, {words} {bits}")
        return f"{floats} {emit(f'bitcast {words} {kept} to {floats}')}"

    pairs = [emit(f"bitcast {operand} to {words}") for operand in operands]
    sums = flushed(emit(f"bitcast {sums} to {words}"))
    for opcode, number in (("and", -(2**16)), ("shl", 16)):
        a, b = (flushed(emit(f"{opcode} {words} {x}, splat (i32 {number})")) for x in pairs)
        total = emit(f"call {floats} @llvm.fma({a}, {b}, {sums})")
        sums = flushed(emit(f"bitcast {floats} {total} to {words}"))
    return "\n".join([*lines, f"{name} = freeze {sums}"])


def _permute(name, lanes, first, places, second):
    """Each lane picks one of two vectors' lanes."""
    kind, both = f"<{lanes} x i32>", f"<{2 * lanes} x i32>"
    every = ", ".join(f"i32 {n}" for n in range(2 * lanes))
    lines = [
        f"{name}.both = shufflevector {first}, {second}, {both} <{every}>",
        f"{name}.at = and {places}, splat (i32 {2 * lanes - 1})",
        f"{name}.v0 = freeze {kind} zeroinitializer",
    ]
    for n in range(lanes):
        lines += [
            f"{name}.at{n} = extractelement {kind} {name}.at, i32 {n}",
            f"{name}.x{n} = extractelement {both} {name}.both, i32 {name}.at{n}",
            f"{name}.v{n + 1} = insertelement {kind} {name}.v{n}, i32 {name}.x{n}, i32 {n}",
        ]
    return "\n".join([*lines, f"{name} = freeze {kind} {name}.v{lanes}"])


def _memory(address, stride):
    span = np.ctypeslib.as_array((ctypes.c_uint8 * (15 * stride + 64)).from_address(address))
    return np.lib.stride_tricks.as_strided(span, (16, 64), (stride, 1))


_tiles = {}
"""AMX's tile registers. A fault shows as a wrong result, since a callback cannot raise."""


def _configure(address):
    shapes = np.frombuffer(ctypes.string_at(address, 64), np.uint8)
    assert shapes[:16].tolist() == [1] + [0] * 15
    for tile, shape in enumerate(zip(shapes[48:], shapes[16:48].view("<u2"), strict=True)):
        assert tile < 8 or shape == (0, 0)
        _tiles[tile] = np.zeros(shape, np.uint8)


def _load(tile, address, stride):
    _tiles[tile][:] = _memory(address, stride)


def _store(tile, address, stride):
    _memory(address, stride)[:] = _tiles[tile]


def _multiply(sums, left, right):
    codes = _tiles[left].reshape(16, 16, 4).astype(np.int32)
    weights = _tiles[right].view(np.int8).reshape(16, 16, 4).astype(np.int32)
    _tiles[sums].view(np.int32)[:] += np.einsum("mkb,knb->mn", codes, weights)


def _flushed(numbers):
    """Rounded to float32, without subnormals. A float64 holds products of these exactly."""
    rounded = numbers.astype(np.float32)
    return np.where(abs(rounded) < 2.0**-126, rounded * 0, rounded).astype(np.float64)


def _multiply_bfloat16(sums, left, right):
    """Even and odd terms are summed apart, from zero. Then both are added to the tile."""
    with np.errstate(all="ignore"):
        a, b = (
            _flushed((_tiles[x].view(np.uint16).astype(np.uint32) << 16).view(np.float32))
            for x in (left, right)
        )
        parts = np.zeros((16, 16, 2))
        for term in np.einsum("mkp,knp->kmnp", a.reshape(16, 16, 2), b.reshape(16, 16, 2)):
            parts = _flushed(parts + term)
        total = _tiles[sums].view(np.float32)
        total[:] = _flushed(_flushed(total) + _flushed(parts.sum(axis=2)))


_CALLBACKS = {
    name: ctypes.CFUNCTYPE(None, *parameters)(function)
    for name, function, *parameters in [
        ("ldtilecfg", _configure, _ADDRESS),
        ("tilerelease", _tiles.clear),
        ("tilezero", lambda tile: _tiles[tile].fill(0), _TILE),
        ("tileloadd64", _load, _TILE, _ADDRESS, _STRIDE),
        ("tilestored64", _store, _TILE, _ADDRESS, _STRIDE),
        ("tdpbusd", _multiply, _TILE, _TILE, _TILE),
        ("tdpbf16ps", _multiply_bfloat16, _TILE, _TILE, _TILE),
    ]
}


def _tile_call(call):
    return f"call void inttoptr (i64 {ctypes.cast(_CALLBACKS[call[1]], _ADDRESS).value} to ptr)("
