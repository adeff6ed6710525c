"""The graphs of a training step, written by hand as autograd would: a block and a tied head."""

from dataclasses import dataclass

import numpy as np

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.frontend.lowered import Lowered
from preheat.compiler.ir import Op
from preheat.compiler.passes.simplify import simplifier
from preheat.dtypes import DType

B, S = (dims.Symbol(name, 1).expr for name in "bs")
ROWS, REAL = B * S, DType.FLOAT32


def given(name, dtype, *shape):
    return ir.Value(ir.Input(name), (), dtype, shape)


def flat(x):
    return ir.reshape(x, (ROWS, x.shape[-1]))


def batched(x):
    return ir.reshape(x, (B, S, x.shape[-1]))


def turned(x):
    return ir.transpose(x, (1, 0))


def each_row(x):
    return ir.insert_axes(x, [x.rank])


def mean(x):
    return each_row(ir.reduce(Op.ADD, x, [2]) * (1 / x.shape[2]))


def gelu(x):
    return x * 0.5 * (1 + ir.apply(Op.ERF, x * 0.5**0.5))


def gelu_slope(x):
    bell = ir.apply(Op.EXP, x * x * -0.5) * (2 * np.pi) ** -0.5
    return 0.5 * (1 + ir.apply(Op.ERF, x * 0.5**0.5)) + x * bell


def dropped(x, site):
    return ir.where(ir.kept(x.shape, given(f"seed{site}", DType.INT64), 0.1), x * (1 / 0.9), 0)


@dataclass(frozen=True)
class Network:
    width: int
    vocabulary: int = 0
    layers: int = 1
    half: DType = DType.BFLOAT16

    def weight(self, name, *shape):
        return given(name, REAL, *shape).cast(self.half)

    def forward(self):
        """Each layer is `x + dropout(linear(gelu(linear(norm(x)))))`."""
        n, saved = self.width, []
        x = given("x", REAL, B, S, n)
        for k in range(self.layers):
            centred = x - (centre := mean(x))
            scale = ir.apply(Op.RSQRT, mean(centred * centred) + 1e-5)
            normed = centred * scale * given(f"gain{k}", REAL, n) + given(f"shift{k}", REAL, n)
            up, down = self.weight(f"up{k}", 4 * n, n), self.weight(f"down{k}", 4 * n, n)
            h = ir.matmul(flat(normed.cast(self.half)), turned(up)) + self.weight(f"a{k}", 4 * n)
            x += dropped(batched(ir.matmul(gelu(h), down) + self.weight(f"c{k}", n)), k).widened()
            saved += [centre, scale, h, x]
        return saved

    def backward(self):
        """GELU's result and the norm's are computed again."""
        n, half, gradients = self.width, self.half, []
        dx = given("dy", REAL, B, S, n)
        for k in range(self.layers):
            h, gain = given(f"h{k}", half, ROWS, 4 * n), given(f"gain{k}", REAL, n)
            centre, scale = (given(f"{name}{k}", REAL, B, S, 1) for name in ("centre", "scale"))
            unit = (given(f"x{k}", REAL, B, S, n) - centre) * scale
            normed = flat((unit * gain + given(f"shift{k}", REAL, n)).cast(half))
            dz = flat(dropped(dx.cast(half), k))
            dh = ir.matmul(dz, turned(self.weight(f"down{k}", 4 * n, n))) * gelu_slope(h)
            dn = batched(ir.matmul(dh, self.weight(f"up{k}", 4 * n, n))).widened()
            du = dn * gain
            dx += (du - mean(du) - unit * mean(du * unit)) * scale
            gradients[:0] = [
                *(ir.reduce(Op.ADD, x, [0, 1]) for x in (dn * unit, dn)),
                ir.matmul(turned(dh), normed).widened(),
                ir.matmul(turned(gelu(h)), dz).widened(),
                *(ir.reduce(Op.ADD, x.widened(), [0]) for x in (dh, dz)),
            ]
        return [dx, *gradients]

    def head(self):
        table = self.weight("table", self.vocabulary, self.width)
        logits = ir.matmul(given("x", self.half, ROWS, self.width), turned(table))
        peak = ir.reduce(Op.MAX, logits.widened(), [1])
        shifted = logits.widened() - each_row(peak)
        scale = ir.apply(Op.LOG, ir.reduce(Op.ADD, ir.apply(Op.EXP, shifted), [1]))
        places = [ir.positions((ROWS,), 0), given("labels", DType.INT64, ROWS)]
        losses = -ir.gather(shifted - each_row(scale), places, "labels")
        return [ir.reduce(Op.ADD, losses, [0]), logits, peak + scale]

    def head_backward(self):
        """The table is also the embedding, so two gradients are added."""
        n, shape = self.width, (ROWS, self.vocabulary)
        labels, ids = (each_row(given(name, DType.INT64, ROWS)) for name in ("labels", "ids"))
        scores = given("logits", self.half, *shape).widened() - each_row(given("lse", REAL, ROWS))
        hot = ir.where(ir.positions(shape, 1).equals(labels), -given("dloss", REAL), 0)
        slope = hot - ir.apply(Op.EXP, scores) * each_row(ir.reduce(Op.ADD, hot, [1]))
        slope = slope.cast(self.half)
        dx = ir.matmul(slope, self.weight("table", self.vocabulary, n)).widened()
        dtable = ir.matmul(turned(slope), given("x", self.half, ROWS, n)).widened()
        places = [ir.broadcast(ids, dx.shape), ir.positions(dx.shape, 1)]
        looked_up = ir.scatter(ir.full(dtable.shape, 0, REAL), dx, places, Op.ADD, "ids")
        return [dtable + looked_up, ir.reduce(Op.ADD, slope.widened(), [0])]


def lowered(outputs):
    graph = simplifier().graph(ir.Graph(tuple(outputs)))
    names = tuple(f"y{n}" for n in range(len(outputs)))
    return Lowered(graph, names, dims.Assumptions({"b": 2, "s": 3}), {}, {}, {})


def feeds_for(graph, **sizes):
    random, feeds = np.random.default_rng(0), {}
    for x in (x for x in graph.values if isinstance(x.op, ir.Input)):
        shape = [dims.evaluate(n, sizes) for n in x.shape]
        numbers = (
            random.integers(0, 5, shape) if x.dtype.is_integer else random.normal(0, 0.3, shape)
        )
        feeds[x.op.name] = np.asarray(numbers).astype(x.dtype.numpy)
    return feeds
