"""Attention and its gradients as a training step meets them, for the benchmark and the tests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.frontend.lowered import Lowered
from preheat.compiler.passes.simplify import simplifier
from preheat.dims import Dim, Shape
from preheat.dtypes import Array, DType


@dataclass(frozen=True)
class Layer:
    """Inputs and results are `[batch, length, heads * depth]`."""

    heads: int = 2
    groups: int = 2
    depth: int = 16
    value_depth: int = 16
    dtype: DType = DType.FLOAT32
    causal: bool = False
    rate: float = 0.0
    cross: bool = False
    """Whether keys have a length of their own."""
    bias: DType | None = None
    bias_axes: str = "bqk"
    """Of batch, heads, queries and keys, those along which the bias varies."""
    scale: float = 0.25
    static: bool = False
    """Whether the batch and lengths are compiled in."""

    def feeds(self, batch: int, queries: int, keys: int = 0) -> dict[str, Array]:
        """With a bias of noise, which as a mask has holes."""
        random = np.random.default_rng(0)
        feeds = {}
        for name, (dtype, shape) in self._inputs(batch, queries, keys or queries).items():
            noise = random.standard_normal([dims.evaluate(n, {}) for n in shape], np.float32)
            feeds[name] = np.asarray(noise > 0 if dtype is DType.BOOL else noise, dtype.numpy)
        return feeds | {"seed": np.array(7)}

    def lower(
        self, feeds: Mapping[str, Array], outputs: Sequence[str] = ("out", "dq", "dk", "dv")
    ) -> Lowered:
        """Other outputs are `lse`, `dscores`, `joint` for the three gradients side by side, and
        `buffer` for what `joint` is a view of.

        If `out` and `lse` are among the feeds, the gradients start from those.
        """
        symbols = {"b": ("q", 0), "q": ("q", 1)} | ({"k": ("k", 1)} if self.cross else {})
        hints = {name: feeds[x].shape[axis] for name, (x, axis) in symbols.items()}
        sizes = {x: n if self.static else dims.Symbol(x, 1).expr for x, n in hints.items()}
        inputs = self._inputs(sizes["b"], sizes["q"], sizes.get("k", sizes["q"]))
        inputs["out"] = inputs["grad"]
        inputs["lse"] = DType.FLOAT32, (sizes["b"], self.heads, sizes["q"])
        results = self._results({x: ir.Value(ir.Input(x), (), *inputs[x]) for x in feeds})
        graph = simplifier().graph(ir.Graph(tuple(results[name] for name in outputs)))
        ranks = {name: feed.ndim for name, feed in feeds.items()}
        return Lowered(graph, tuple(outputs), dims.Assumptions(hints), ranks, symbols, {})

    def _inputs(self, batch: Dim, queries: Dim, keys: Dim) -> dict[str, tuple[DType, Shape]]:
        inputs: dict[str, tuple[DType, Shape]] = {
            "q": (self.dtype, (batch, queries, self.heads * self.depth)),
            "k": (self.dtype, (batch, keys, self.groups * self.depth)),
            "v": (self.dtype, (batch, keys, self.groups * self.value_depth)),
            "grad": (self.dtype, (batch, queries, self.heads * self.value_depth)),
            "seed": (DType.INT64, ()),
        }
        if self.bias:
            lengths = zip("bhqk", (batch, self.heads, queries, keys), strict=True)
            inputs["bias"] = self.bias, tuple(n if x in self.bias_axes else 1 for x, n in lengths)
        return inputs

    def _results(self, given: Mapping[str, ir.Value]) -> dict[str, ir.Value]:
        q, grad = (_by_head(given[name], self.heads) for name in ("q", "grad"))
        k, v = (_by_head(given[name], self.groups) for name in "kv")
        operands = q, k, v, given.get("bias"), given["seed"]
        how: dict[str, Any] = {"scale": self.scale, "causal": self.causal, "rate": self.rate}
        out, lse = ir.sdpa(*operands, **how)
        if "out" in given:
            out, lse = _by_head(given["out"], self.heads), given["lse"]
        *gradients, dscores = ir.sdpa_backward(grad, *operands, out, lse, **how)
        dq, dk, dv = map(_by_token, gradients)
        found = {"out": _by_token(out), "lse": lse, "dq": dq, "dk": dk, "dv": dv}
        joint = {} if self.cross else {"joint": ir.concat([dq, dk, dv], 2)}
        buffer = gradients[0]
        while isinstance(buffer.op, ir.Reindex):
            (buffer,) = buffer.inputs
        return found | joint | {"dscores": dscores, "buffer": buffer}


def _by_head(x: ir.Value, heads: int) -> ir.Value:
    return ir.move_axis(
        ir.reshape(x, (*x.shape[:2], heads, dims.floordiv(x.shape[2], heads))), 2, 1
    )


def _by_token(x: ir.Value) -> ir.Value:
    batch, heads, length, depth = x.shape
    return ir.reshape(ir.move_axis(x, 1, 2), (batch, length, heads * depth))
