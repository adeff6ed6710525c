"""Multi-tensor Adam. A table has a row for each tensor, in 64-bit fields.

`advance` has a block for each row: it counts the step, and applies the bias correction.
`update` has a block for each `CHUNK` elements of each tensor.
"""

from __future__ import annotations

from preheat.compiler.codegen.triton import scalars
from preheat.compiler.codegen.triton.prelude import IMPORTS
from preheat.compiler.ir import Op
from preheat.dtypes import DType
from preheat.plan import IntegerType, Kernel, PointerType
from preheat.plan.adam import Coefficients, Corrections

CHUNK = 2048
ADDRESSES = ("weights", "grads", "means", "squares", "step")
FIELDS = (*ADDRESSES, "count", "first_block", *Coefficients._fields, *Corrections._fields)
"""Integers, and from the coefficients on, floats."""

_ADVANCE = """
@triton.jit
def adam_advance(table, loss_scale, overflow):
    # The last two are addresses of floats, or 0.
    row = table + tl.program_id(0) * {width}
    real = row.to(tl.pointer_type(tl.float64))
    single: tl.constexpr = tl.pointer_type(tl.float32)
    counter = tl.load(row + {step}).to(single)
    step = tl.load(counter).to(tl.float64) + 1
    first = -libdevice.expm1(step * tl.load(real + {log_beta1}))
    second = libdevice.sqrt(-libdevice.expm1(step * tl.load(real + {log_beta2})))
    rate = tl.load(real + {rate}) * second / first
    eps = tl.load(real + {eps}) + tl.load(real + {corrected_eps}) * second
    scale = tl.load(loss_scale.to(single), loss_scale != 0, 1).to(tl.float64)
    skips = tl.load(overflow.to(single), overflow != 0, 0) != 0
    tl.debug_barrier()
    tl.store(real + {rate}, rate)
    tl.store(real + {eps}, eps)
    tl.store(real + {unscale}, 1 / scale)
    tl.store(counter, step.to(tl.float32), ~skips)
    tl.store(row + {count}, 0, skips)
"""

_UPDATE = """
@triton.jit
def move(real, weights, grads, means, squares, at, inside):
    weight = tl.load(weights + at, inside).to({wide})
    grad = tl.load(grads + at, inside).to({wide})
    mean = tl.load(means + at, inside).to({wide})
    square = tl.load(squares + at, inside).to({wide})
    grad = grad * tl.load(real + {unscale}).to({wide}) + weight * tl.load(real + {l2}).to({wide})
    mean += (grad - mean) * tl.load(real + {mean_share}).to({wide})
    square *= tl.load(real + {beta2}).to({wide})
    square += grad * grad * tl.load(real + {square_share}).to({wide})
    spread = {root} + tl.load(real + {eps}).to({wide})
    weight *= tl.load(real + {kept}).to({wide})
    weight -= {quotient} * tl.load(real + {rate}).to({wide})
    tl.store(weights + at, weight.to({stored}), inside)
    tl.store(means + at, mean.to({stored}), inside)
    tl.store(squares + at, square.to({stored}), inside)


@triton.jit
def adam_update(table, rows):
    block = tl.program_id(0)
    low, high = rows * 0, rows
    while high - low > 1:
        middle = (low + high) // 2
        has_begun = tl.load(table + middle * {width} + {first_block}) <= block
        low, high = tl.where(has_begun, middle, low), tl.where(has_begun, high, middle)
    row = table + low * {width}
    real = row.to(tl.pointer_type(tl.float64))
    start = (block - tl.load(row + {first_block})) * {chunk}
    left = tl.load(row + {count}) - start
    w, g = tl.load(row + {weights}), tl.load(row + {grads})
    m, s = tl.load(row + {means}), tl.load(row + {squares})
    kind: tl.constexpr = tl.pointer_type({stored})
    if (left >= {chunk}) & ((w | g | m | s) % 16 == 0):
        move(
            real,
            tl.multiple_of(w.to(kind), 16) + start,
            tl.multiple_of(g.to(kind), 16) + start,
            tl.multiple_of(m.to(kind), 16) + start,
            tl.multiple_of(s.to(kind), 16) + start,
            tl.arange(0, {chunk}),
            None,
        )
    else:
        for done in range(0, tl.minimum(left, {chunk}).to(tl.int32), {chunk} // 4):
            at = done + tl.arange(0, {chunk} // 4)
            move(real, w.to(kind), g.to(kind), m.to(kind), s.to(kind), start + at, at < left)
"""


def kernels(dtype: DType) -> tuple[Kernel, Kernel]:
    """`advance` and `update`."""
    wide = dtype.arithmetic
    blanks = {name: column for column, name in enumerate(FIELDS)} | {
        "width": len(FIELDS),
        "chunk": CHUNK,
        "stored": f"tl.{dtype}",
        "wide": f"tl.{wide}",
        "root": scalars.operation(Op.SQRT, wide).format("square"),
        "quotient": scalars.operation(Op.DIV, wide).format("mean", "spread"),
    }
    advance, update = (f"{IMPORTS}\n{x.format_map(blanks)}" for x in (_ADVANCE, _UPDATE))
    return (
        Kernel("adam_advance", advance, (PointerType(DType.INT64), *[IntegerType(64)] * 2)),
        Kernel("adam_update", update, (PointerType(DType.INT64), IntegerType(32)), warps=4),
    )
