"""Edits a decoder so that a rank holds the cache of its own heads, and no others."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from preheat import errors
from preheat.compiler import ir
from preheat.compiler.frontend.onnx import Model
from preheat.compiler.ir import Graph, Value
from preheat.compiler.passes.sharding import Shard, take_shard
from preheat.genai.config import DecoderIO
from preheat.genai.contract import held
from preheat.genai.graphs.decoder import own_node
from preheat.plan import Declaration

_HEADS = 1
"""The axis of a cache."""


def with_own_heads(model: Model, wiring: DecoderIO, shard: Shard) -> Model:
    """It gathers the whole cache, and keeps its part of the new one. Sharding undoes both."""
    pasts, presents = ([*map(held, names)] for names in (wiring.pasts, wiring.presents))
    whole = {name: f"{name}\0whole" for name in (*pasts, *presents)}
    heads = wiring.kv_heads // shard.ranks

    def renamed(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(whole.get(name, name) for name in names)

    def declared(each: Iterable[Declaration]) -> tuple[Declaration, ...]:
        return tuple(
            replace(x, shape=(x.shape[0], heads, *x.shape[2:]))
            if x.shape and x.name in whole
            else x
            for x in each
        )

    def gathered(cache: Value) -> Value:
        return ir.all_gather(cache, _HEADS, shard.ranks)

    def own(cache: Value) -> Value:
        return ir.narrow(cache, _HEADS, shard.rank * heads, heads)

    nodes = (
        *(own_node(gathered, [name], whole[name]) for name in pasts),
        *(replace(x, inputs=renamed(x.inputs), outputs=renamed(x.outputs)) for x in model.nodes),
        *(own_node(own, [whole[name]], name) for name in presents),
    )
    ends = model.interface
    interface = replace(ends, inputs=declared(ends.inputs), outputs=declared(ends.outputs))
    return replace(model, interface=interface, nodes=nodes)


def shard_decoder(graph: Graph, shard: Shard) -> Graph:
    graph = take_shard(graph, shard)
    for cache in graph.outputs[1:]:
        if not (
            isinstance(cache.op, ir.KVCacheUpdate) and isinstance(cache.inputs[0].op, ir.Input)
        ):
            raise errors.NotImplemented(
                "The model cannot be sharded by head: some attention does not lead straight to a "
                "product with float or block-quantised weights, whose rows are in the heads' order."
            )
    return graph
