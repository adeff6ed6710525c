"""Triton functions that kernels call. Each kernel's source carries the ones that it uses."""

_IMPORTS = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice
"""

_FUNCTIONS = {
    "floor_divide": """
def floor_divide(a, b):
    return a // b - (a % b < 0).to(a.dtype)
""",
    "floor_remainder": """
def floor_remainder(a, b):
    return tl.where(a % b < 0, a % b + b, a % b)
""",
    "add_powers": """
def add_powers(peak, mass, x):
    # The mass is the sum of exp(x - peak), to which no subnormal number makes a difference.
    higher = fold_max(peak, tl.reduce(x, 1, fold_max)[:, None])
    shift = tl.where(higher == float('-inf'), 0, higher)
    more = tl.sum(tl.exp2(subtract(x, shift) * 1.44269504), 1)[:, None]
    return higher, mass * tl.exp(peak - shift) + more
""",
    "as_dealt": """
def as_dealt(x):
    # Each of four threads has loaded eight neighbours. Tensor cores deal them out in pairs.
    return tl.reshape(tl.permute(tl.reshape(x, (x.shape[0], 4, 4, 2)), (0, 2, 1, 3)), x.shape)
""",
    "twice": """
def twice(x):
    # Tensor cores take 16 rows.
    both = tl.broadcast_to(tl.reshape(x, (1, 8, x.shape[1])), (2, 8, x.shape[1]))
    return tl.reshape(both, (16, x.shape[1]))
""",
    "upper_half": """
def upper_half(x):
    return tl.split(tl.permute(tl.reshape(x, (2, 8, x.shape[1])), (1, 2, 0)))[0]
""",
    "keep_order": """
def keep_order():
    # To save registers, ptxas puts loads off until they are needed, and then waits for each in
    # turn. It moves nothing across this signal to a profiler, though it does across a barrier.
    tl.inline_asm_elementwise("pmevent 0; mov.u32 $0,0;", "=r", [], tl.int32, False, 1)
""",
    "add_slices": """
def add_slices(x, HALVINGS: tl.constexpr):
    # tl.sum would pass each element from thread to thread.
    for _ in tl.static_range(HALVINGS):
        pairs = tl.reshape(x, (x.shape[0] // 2, 2, x.shape[1], x.shape[2]))
        even, odd = tl.split(tl.permute(pairs, (0, 2, 3, 1)))
        x = even + odd
    return tl.reshape(x, (x.shape[1], x.shape[2]))
""",
    "banded_row": """
def banded_row(block, rows, columns):
    # Blocks go down the columns of a band of 16 rows, and then on to the next band.
    top = block // (16 * columns) * 16
    return top + block % (16 * columns) % tl.minimum(rows - top, 16)
""",
    "banded_column": """
def banded_column(block, rows, columns):
    return block % (16 * columns) // tl.minimum(rows - block // (16 * columns) * 16, 16)
""",
    "guarded_divide": """
def guarded_divide(a, b):
    # Division by zero and INT_MIN / -1 are undefined; in both cases the answer is a * b.
    trivial = b == 0
    if b.dtype.is_int_signed():
        trivial |= b == -1
    return tl.where(trivial, a * b, a // tl.where(trivial, 1, b).to(b.dtype))
""",
    "halve": """
def halve(x):
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))
""",
    "integer_power": """
def integer_power(base, exponent):
    base, exponent = tl.broadcast(base, exponent)
    result = tl.where((exponent < 0) & (base != 1) & (base + 1 != 0), 0, 1).to(base.dtype)
    for bit in range(base.dtype.int_bitwidth):
        result = tl.where((exponent >> bit) & 1 != 0, result * base, result)
        base *= base
    return result
""",
    "rough_erf": """
def rough_erf(x):
    # Within 1e-6 of erf, which no half-precision result can show, at a third of the cost.
    size = tl.abs(x)
    fit = (((-0.00294416 * size + 0.02959005) * size - 0.14866563) * size - 0.91850936) * size
    tail = tl.exp2((fit - 1.62788901) * size)
    return tl.where(x < 0, tail - 1, 1 - tail)
""",
    "straight_tanh": """
def straight_tanh(x):
    # Within a few units in the last place. The library's branches for every element.
    square, tail = x * x, tl.exp2(tl.abs(x) * -2.88539008)
    near = x * (1 + square * (-0.33331882 + square * (0.13277623 - square * 0.04779393)))
    far = libdevice.fast_dividef(1 - tail, 1 + tail)
    return tl.where(square < 0.16, near, tl.where(x < 0, -far, far))
""",
    "round_to_tf32": """
def round_to_tf32(x):
    bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    # Beyond this, rounding up would give infinity. NaN fails the test too.
    return tl.where(tl.abs(x) < 3.4e38, bits.to(tl.float32, bitcast=True), x)
""",
    "subtract": """
def subtract(a, b):
    # A plain a - b fuses with a product in a. Then x - max(x) is that product's rounding error,
    # not zero, and for a large x its exponential overflows.
    a, b = tl.broadcast(a, b)
    text: tl.constexpr = "sub.rn.f64 $0,$1,$2;" if a.dtype.is_fp64() else "sub.rn.f32 $0,$1,$2;"
    registers: tl.constexpr = "=d,d,d" if a.dtype.is_fp64() else "=f,f,f"
    return tl.inline_asm_elementwise(text, registers, [a, b], a.dtype, True, 1)
""",
    "select_least": """
def select_least(
    keys, key_stride, length, chosen, stride, count,
    WIDTH: tl.constexpr, SORTED: tl.constexpr, INDEX: tl.constexpr,
):
    # Find the greatest key that is chosen, a bit at a time.
    lane = tl.arange(0, WIDTH)
    kind: tl.constexpr = keys.dtype.element_ty
    limit, fewer = tl.full((), 0, kind), tl.full((), 0, INDEX)
    bit = tl.full((), 1 << kind.int_bitwidth - 1, kind)
    for _ in range(kind.int_bitwidth):
        tally = tl.full((WIDTH,), 0, tl.int32)
        for start in range(0, length, WIDTH):
            at = (start + lane).to(tl.int64)
            key = tl.load(keys + at * key_stride, at < length, 0)
            tally += ((key < (limit | bit)) & (at < length)).to(tl.int32)
        below = tl.sum(tally.to(INDEX), 0)
        limit = tl.where(below < count, limit | bit, limit)
        fewer = tl.where(below < count, below, fewer)
        bit >>= 1

    # Collect all that are less, and the earliest that are equal.
    placed, ties = tl.full((), 0, INDEX), count - fewer
    for start in range(0, length, WIDTH):
        at = (start + lane).to(tl.int64)
        key = tl.load(keys + at * key_stride, at < length, 0)
        tied = (key == limit) & (at < length)
        tied &= tl.cumsum(tied.to(tl.int32), 0) <= ties
        kept = tied | (key < limit) & (at < length)
        place = placed + tl.cumsum(kept.to(tl.int32), 0) - 1
        tl.store(chosen + place.to(tl.int64) * stride, at, kept)
        placed += tl.sum(kept.to(tl.int32), 0)
        ties -= tl.sum(tied.to(tl.int32), 0)

    # Sort them where they lie. This bitonic network only ever moves the lesser of two forwards,
    # so it serves any count.
    run = tl.full((), 1, tl.int64)
    while run < count:
        gap = run
        while gap > 0:
            tl.debug_barrier()
            for first in range(0, count, SORTED):
                low = (first + tl.arange(0, SORTED)).to(tl.int64)
                high = low ^ tl.where(gap == run, 2 * run - 1, gap)
                paired = (low < high) & (high < count)
                a = tl.load(chosen + low * stride, paired, 0)
                b = tl.load(chosen + high * stride, paired, 0)
                key_a, key_b = tl.load(keys + a * key_stride), tl.load(keys + b * key_stride)
                swapped = paired & ((key_b < key_a) | (key_b == key_a) & (b < a))
                tl.debug_barrier()
                tl.store(chosen + low * stride, b, swapped)
                tl.store(chosen + high * stride, a, swapped)
            gap >>= 1
        run *= 2
""",
    "add_pairs": """
def add_pairs(a, b, x, y):
    return a + x, b + y
""",
    "add_triples": """
def add_triples(a, b, c, x, y, z):
    return a + x, b + y, c + z
""",
    "fold_add": """
def fold_add(a, b):
    return a + b
""",
    "fold_max": """
def fold_max(a, b):
    return tl.maximum(a, b, tl.PropagateNan.ALL)
""",
    "fold_min": """
def fold_min(a, b):
    return tl.minimum(a, b, tl.PropagateNan.ALL)
""",
    "fold_mul": """
def fold_mul(a, b):
    return a * b
""",
}


def prelude_for(body: str) -> str:
    used = ""
    for name, text in _FUNCTIONS.items():  # Each comes before those that it calls.
        if name in body or name in used:
            used += f"\n\n@triton.jit{text}"
    return _IMPORTS + used
