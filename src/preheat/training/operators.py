"""Custom operators, which replace PyTorch's attention and dropout while AOTAutograd traces.

PyTorch saves its dropout masks, or draws them in ways that no other kernel can repeat. Here a mask
is a function of one seed, so the backward pass rematerialises it. These operators have only fake
kernels: the front end lowers them.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

NAMESPACE = "preheat"
_ATTENTION_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_MAX_HEAD_DIM = 256
_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? seed"
_OPTIONS = "float scale, bool causal, float rate"

_library = torch.library.Library(NAMESPACE, "DEF")
_library.define("seed(Tensor like) -> Tensor", tags=torch.Tag.nondeterministic_seeded)
_library.define("dropout_mask(SymInt[] shape, Tensor seed, float rate) -> Tensor")
_library.define("gradient_of(Tensor total, int position) -> Tensor")
_library.define(f"attend({_OPERANDS}, {_OPTIONS}) -> (Tensor, Tensor)")
_library.define(
    f"attend_backward(Tensor grad, {_OPERANDS}, Tensor result, Tensor log_sum_exp, {_OPTIONS})"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
ours = getattr(torch.ops, NAMESPACE)


def _empty_bshd(like: Tensor, head_dim: int) -> Tensor:
    """`[B, H, S, D]`, stored as `[B, S, H, D]`, which is what the projections read and write."""
    batch, heads, length, _ = like.shape
    return like.new_empty(batch, length, heads, head_dim).transpose(1, 2)


def _attend_types(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, ...]:
    return _empty_bshd(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=torch.float32)


def _attend_backward_types(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object
) -> tuple[Tensor, ...]:
    scores = q.new_empty(*q.shape[:3], k.shape[2], dtype=torch.float32)
    return *(_empty_bshd(x, x.shape[3]) for x in (q, k, v)), scores


for _name, _types in {
    "seed": lambda like: like.new_empty((), dtype=torch.int64),
    "dropout_mask": lambda shape, seed, _: seed.new_empty(shape, dtype=torch.bool),
    "gradient_of": lambda total, _: torch.empty_like(total),
    "attend": _attend_types,
    "attend_backward": _attend_backward_types,
}.items():
    torch.library.register_fake(f"{NAMESPACE}::{_name}", _types, lib=_library)


def dropout(x: Tensor, rate: float, train: bool | None) -> Any:
    """A decomposition of `aten.native_dropout`."""
    if train is False or not isinstance(rate, float) or not 0 < rate < 1:
        return NotImplemented
    mask = ours.dropout_mask(x.shape, ours.seed(x), rate)
    return torch.ops.aten.native_dropout_backward(x, mask, 1 / (1 - rate)), mask


def remove_noop_dropout(captured: fx.GraphModule) -> None:
    """Remove dropout that is off: eager PyTorch returns its input, but AOTAutograd a copy."""
    function = torch.nn.functional.dropout
    for node in captured.graph.find_nodes(op="call_function", target=function):
        given = inspect.signature(function).bind(*node.args, **node.kwargs)
        given.apply_defaults()
        if given.arguments["p"] == 0 or given.arguments["training"] is False:
            node.replace_all_uses_with(given.arguments["input"])
            captured.graph.erase_node(node)
    captured.recompile()


class _Attend(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        result, log_sum_exp = ours.attend(*arguments)
        ctx.save_for_backward(*arguments[:5], result, log_sum_exp)
        ctx.options = arguments[5:]
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *grads, scores = ours.attend_backward(grad, *ctx.saved_tensors, *ctx.options)
        # Autograd sums the scores' gradient to the bias's shape.
        return *grads, scores if ctx.needs_input_grad[3] else None, None, None, None, None


def _attention(
    is_contiguous: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    q, k, v, bias = map(_autocast, (query, key, value, attn_mask))
    is_supported = (
        q.dim() == k.dim() == v.dim() == 4
        and q.dtype in _ATTENTION_TYPES
        and all(isinstance(x, int | float) for x in (dropout_p, is_causal, scale or 1))
        and dropout_p < 1
        and q.shape[0] == k.shape[0]
        and k.shape[:3] == v.shape[:3]
        and (enable_gqa or q.shape[1] == k.shape[1])
        and all(0 < int(x.shape[3]) <= _MAX_HEAD_DIM and x.numel() > 0 for x in (q, v))
    )
    if not is_supported:
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    scale = 1 / math.sqrt(int(q.shape[3])) if scale is None else scale
    seed = ours.seed(q.detach()) if dropout_p else None
    result = _Attend.apply(q, k, v, bias, seed, float(scale), bool(is_causal), float(dropout_p))
    # The model may take a view that only the strides of PyTorch's result allow.
    return result.contiguous() if is_contiguous else result


def _autocast(x: Tensor | None) -> Any:
    if x is None or x.dtype not in _ATTENTION_TYPES or not torch.is_autocast_enabled(x.device.type):
        return x
    return x.to(torch.get_autocast_dtype(x.device.type))


@contextlib.contextmanager
def own_attention(captured: fx.GraphModule) -> Iterator[None]:
    """Swap in our SDPA, and back again, since the graph also runs if compiling fails."""
    theirs = torch.nn.functional.scaled_dot_product_attention
    graphs = [x.graph for x in captured.modules() if isinstance(x, fx.GraphModule)]
    nodes = [node for graph in graphs for node in graph.nodes if node.target is theirs]
    for node in nodes:
        node.target = functools.partial(_attention, node.meta["example_value"].is_contiguous())
        node.target.__name__ = theirs.__name__
    try:
        yield
    finally:
        for node in nodes:
            node.target = theirs


def draw_seeds_at_once(graph: fx.Graph) -> None:
    """Draw all dropout seeds in one `randint` for each device, so `torch.manual_seed` applies."""
    sites: dict[torch.device, list[fx.Node]] = {}
    for node in graph.find_nodes(op="call_function", target=ours.seed.default):
        sites.setdefault(node.meta["val"].device, []).append(node)
    for device, nodes in sites.items():
        first = next(node for node in graph.nodes if node.op != "placeholder")
        with graph.inserting_before(first):
            draw = torch.ops.aten.randint.low
            seeds = graph.call_function(draw, (0, 2**62, [len(nodes)]), {"device": device})
        seeds.meta["val"] = nodes[0].meta["val"].new_empty(len(nodes))
        for position, node in enumerate(nodes):
            node.target, node.args = torch.ops.aten.select.int, (seeds, 0, position)
