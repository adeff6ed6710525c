"""Runs a decoder of one token for each token of a step, with its attention on the paged cache.

The tokens are just rows, whether they decode or are packed chunks. Only attention knows of
sequences.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from preheat import dims, errors
from preheat.compiler import ir
from preheat.compiler.frontend.onnx.context import Context
from preheat.compiler.frontend.onnx.operators.microsoft.grouped_attention import attend_in_groups
from preheat.compiler.ir import Op, Value
from preheat.compiler.passes.vmap import Ragged, Vmap
from preheat.dims import Dim, Symbol
from preheat.dtypes import DType
from preheat.genai import contract
from preheat.genai.graphs.nodes import CACHE_SITE
from preheat.genai.graphs.one_token import Cached, Layer, OneToken
from preheat.genai.stages import DecoderIO

_LENGTH_SITE = "the decoder: a text is longer than its graph allows"


class _Keys(NamedTuple):
    """Where the keys of self-attention are, or those of cross-attention."""

    table: Value
    last: Value
    beams: Dim = 1
    """Each run of this many rows has the same keys."""


def run_per_token(
    context: Context, *operands: Value, names: Sequence[str], decoder: OneToken, io: DecoderIO
) -> Sequence[Value]:
    """The logits and the cache. `names` are those of the operands, as `contract` has them."""
    return _Step(context, dict(zip(names, operands, strict=True)), decoder, io).results()


class _Step:
    def __init__(
        self, context: Context, given: Mapping[str, Value], decoder: OneToken, io: DecoderIO
    ) -> None:
        self._context, self._given, self._decoder, self._io = context, given, decoder, io
        self._form = given[contract.TOKENS].shape
        self._caches = [given[contract.paged_name(name)] for name in io.pasts]
        self._written: set[int] = set()
        context.require(dims.at_least(self._caches[0].shape[0], 1), "the cache has no blocks")

        self._own = self._keys(contract.BLOCK_TABLE, contract.LAST_KEYS)
        self._sizes: dict[Symbol, Ragged | Dim] = {
            symbol: self._axis(symbol, given[name].shape[axis])
            for symbol, (name, axis) in decoder.others.items()
            if name in given
        }
        self._sizes[decoder.past] = self._length(decoder.past, self._own, 0)
        if io.cross_pasts:
            self._cross = self._keys(contract.SOURCE_TABLE, contract.SOURCE_LAST_KEYS)
            self._cross = self._cross._replace(beams=self._beams())
            if decoder.source:
                self._sizes[decoder.source] = self._length(decoder.source, self._cross, 1)

    def results(self) -> list[Value]:
        decoder, each = self._decoder, Vmap(dims.product(self._form), self._sizes)
        per_token = {
            self._io.ids: contract.TOKENS,
            self._io.positions: contract.POSITIONS,
            contract.ADAPTERS: contract.ADAPTERS,
        }
        for name, x in decoder.inputs.items():
            if name in per_token:
                tokens = self._given[per_token[name]].cast(x.dtype)
                each.bind(x, ir.reshape(tokens, (tokens.size, *x.shape)))
            elif name in self._given:
                each.bind(x, self._given[name])
        for layer in decoder.layers:
            each.bind(layer.node, self._attend(layer, each))

        (logits,) = decoder.graph.outputs
        if logits.size != logits.shape[-1]:
            raise errors.NotImplemented("logits that do not have a row for each token")
        if self._form[1] != 1:
            # After the last attention, only the tokens whose logits are wanted go on.
            each = each.of_rows(self._given[contract.LOGIT_INDICES], "the rows of logits")
        found = each(logits)
        return [ir.reshape(found, (found.shape[0], logits.size)).cast(DType.FLOAT32), *self._caches]

    def _attend(self, layer: Layer, each: Vmap) -> Value:
        node, (rows, tokens) = layer.node, self._form
        assert isinstance(node.op, ir.Attention)
        x, keys = node.op.operands(node.inputs), self._own if layer.k.new else self._cross

        def by_head(value: Value) -> Value:
            """`[rows, heads, tokens, last axis]`."""
            batched, heads = each(value), dims.product(value.shape[:-1])
            return ir.move_axis(ir.reshape(batched, (rows, tokens, heads, batched.shape[-1])), 1, 2)

        def updated(cached: Cached) -> Value:
            number, slots = cached.tensor, self._given[contract.SLOTS]
            if cached.new and number not in self._written:
                self._written.add(number)
                past, new = self._caches[number], by_head(cached.new)
                self._caches[number] = ir.update_paged_kv_cache(past, new, slots, CACHE_SITE)
            return self._caches[number]

        k, v, width = updated(layer.k), updated(layer.v), self._capacity(keys)
        scale, steps, captured = _score_function(node.op, x.captured)
        wide = (ir.pad(y, [(0, width - y.shape[3])]) for y in map(by_head, captured))
        operands = ir.AttentionOperands(
            by_head(x.q).cast(self._decoder.cache_type),
            *(k, v, keys.last, tuple(wide)),
            sink=x.sink and ir.reshape(x.sink, [x.sink.size]).cast(x.q.dtype),
            cu_seqlens_q=None if tokens == 1 else self._given[contract.CU_SEQLENS],
            block_table=keys.table,
        )
        op = ir.Attention(scale, steps=steps, site=CACHE_SITE)
        y = _attend_by_source(op, operands, keys.beams)
        return ir.reshape(ir.move_axis(y, 1, 2), (rows * tokens, *node.shape)).cast(node.dtype)

    def _keys(self, table_name: str, last_name: str) -> _Keys:
        context, table = self._context, self._given[table_name]
        sequences = self._given[contract.BLOCK_TABLE].shape[0]
        context.require(dims.at_least(table.shape[1], 1), "a block table is empty")
        table = context.conform(table, (sequences, table.shape[1]), "a block table")
        return _Keys(table, context.conform(self._given[last_name], self._form, "the last keys"))

    def _beams(self) -> Dim:
        rows = self._form[0]
        if rows == 1 or contract.BEAMS not in self._given:
            return 1
        (beams,) = self._given[contract.BEAMS].shape
        self._context.require(dims.at_least(beams, 1), "a source has no beams")
        self._context.require(dims.at_least(contract.MOST_BEAMS, beams), "a run is too long")
        return beams

    def _capacity(self, keys: _Keys) -> Dim:
        return keys.table.shape[1] * self._caches[0].shape[2]

    def _length(self, symbol: Symbol, keys: _Keys, added: int) -> Ragged:
        """Each token's last key plus `added`. A length that the graph does not serve fails."""
        last = ir.reshape(keys.last, [keys.last.size]).at_least(0).cast(DType.INT64)
        lengths = last + added
        if symbol.high is not None:
            lengths = ir.take(ir.positions([symbol.high + 1], 0), lengths, 0, _LENGTH_SITE)
        return Ragged(lengths, self._capacity(keys) - 1 + added)

    def _axis(self, symbol: Symbol, length: Dim) -> Dim:
        self._context.require(dims.at_least(length, symbol.low), "an input is too short")
        if symbol.high is not None:
            self._context.require(dims.at_least(symbol.high, length), "an input is too long")
        return length


def _attend_by_source(op: ir.Attention, x: ir.AttentionOperands[Value], beams: Dim) -> Value:
    """Each run of `beams` rows is one sequence with so many queries. The last may be cut short."""
    if beams == 1:
        return attend_in_groups(op, x)
    assert x.last_key
    assert x.block_table
    rows = x.q.shape[0]
    runs = dims.ceildiv(rows, beams)

    def as_queries(y: Value) -> Value:
        run, head, beam, last = ir.axes(shape := (runs, y.shape[1], beams, y.shape[3]))
        return ir.view(y, shape, (dims.minimum(run * beams + beam, rows - 1), head, 0, last))

    operands = x._replace(
        q=as_queries(x.q),
        captured=tuple(map(as_queries, x.captured)),
        last_key=ir.view(x.last_key, (runs, beams), (ir.axes([runs])[0] * beams, 0)),
        block_table=ir.narrow(x.block_table, 0, 0, runs, beams),
    )
    row, head, _, channel = ir.axes(x.q.shape)
    index = dims.floordiv(row, beams), head, dims.mod(row, beams), channel
    return ir.view(attend_in_groups(op, operands), x.q.shape, index)


def _score_function(
    op: ir.Attention, captured: Sequence[Value]
) -> tuple[float, tuple[ir.ScoreStep, ...], list[Value]]:
    """The scale, the other steps and their tensors. A mask that adds only zeros is dropped."""
    scale, steps, kept, pending = op.scale, list[ir.ScoreStep](), list[Value](), iter(captured)
    for step in op.steps:
        operands = [next(pending) for _ in range(step.arity - 1)]
        number = ir.uniform(operands[0]) if step.arity == 2 else None
        if step.op is Op.MUL and not steps and number is not None and number > 0:
            scale *= float(number)
        elif step == ir.ScoreStep(Op.DIV) and not steps and number is not None and number > 0:
            scale /= float(number)
        elif step.op is not Op.ADD or number != 0:
            steps.append(step)
            kept += operands
    return scale, tuple(steps), kept
