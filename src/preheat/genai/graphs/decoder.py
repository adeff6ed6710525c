"""Edits a folder's decoder to static shapes, so that one binding serves every decode step.

Each row's length replaces the attention mask, so no shape changes as the text grows. The KV cache
has a fixed capacity, and is updated in place. Only the last position reaches the LM head, unless
the logits of every position are asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from preheat import errors
from preheat.compiler import ir
from preheat.compiler.frontend.onnx import ParsedModel, read_model
from preheat.compiler.frontend.onnx.model import Node, needed_for
from preheat.compiler.frontend.onnx.node_builder import UNCHECKED
from preheat.compiler.frontend.onnx.registry import Lowering
from preheat.compiler.ir import Value
from preheat.dtypes import DType
from preheat.genai.config import DecoderIO
from preheat.genai.contract import LAST_POSITIONS, LONG_ROPE_OFFSET, ROPE_SWITCH, static_name
from preheat.genai.graphs.long_rope import Definitions, find_long_rope
from preheat.genai.graphs.static_cache import padded_mask, padded_past, updated_cache
from preheat.plan import Declaration, Interface
from preheat.sources import ModelSource

_ATTENTION = "com.microsoft.GroupQueryAttention"
_PAST_KEY, _SEQLENS, _TOTAL, _COSINES, _POSITIONS = 3, 5, 6, 7, 9
_HEADS = ("MatMul", "com.microsoft.MatMulNBits")
_POINTWISE = ("Add", "Cast", "Div", "Identity", "Mul", "Tanh")
_LOGITS = "\0logits"

_Ends: TypeAlias = tuple[list[Node], list[Node]]
"""The nodes that go before the model's own, and those that go after."""


def read_decoder(source: ModelSource, io: DecoderIO, *, all_positions: bool = False) -> ParsedModel:
    """The edited decoder. Its logits are `[rows, vocabulary]`.

    With `all_positions` they are `[rows, tokens, vocabulary]`. Each KV cache tensor is `[rows,
    kv_heads, capacity, head_size]`.
    """
    return _Editor(read_model(source), io).model(all_positions)


class _Editor:
    def __init__(self, model: ParsedModel, io: DecoderIO) -> None:
        self._model, self._io = model, io
        self._constants = dict(model.initializers)
        self._graph = Definitions(model)
        self._producers = self._graph.producers
        self._declared = {x.name: x for x in model.interface.inputs}
        self._replaced: dict[Node, list[Node]] = {}
        self._facts: dict[str, str] = {}
        self._check_names()

    def model(self, all_positions: bool) -> ParsedModel:
        model, io = self._model, self._io
        has_long_rope = self._take_over_long_rope()
        if not all_positions:
            self._narrow_head()
        attention = [node for node in model.nodes if node.operator == _ATTENTION]
        before, after = self._in_place(attention, has_long_rope) if attention else self._padded()
        edited = (new for node in model.nodes for new in self._replaced.get(node, [node]))
        logits = own_node(_all_logits if all_positions else _last_logits, [io.logits], _LOGITS)
        nodes = [*before, *edited, *after, logits]

        outputs = (_LOGITS, *map(static_name, io.presents))
        needed = needed_for(outputs, nodes)
        self._check_independence(needed)
        read = {name for node in needed for name in node.reads}
        initializers = {name: x for name, x in self._constants.items() if name in read}
        return ParsedModel(self._interface(needed, read), initializers, needed, outputs)

    def _check_names(self) -> None:
        io = self._io
        absent = [x for x in (io.ids, *io.pasts) if x not in self._declared]
        absent += [x for x in (io.logits, *io.presents) if x not in self._producers]
        if absent:
            raise errors.InvalidGraph(
                f"genai_config.json names {absent[0]!r}, which the model does not have. "
                "Take both files from the same folder."
            )
        if extra := self._declared.keys() - {
            io.ids,
            io.mask,
            io.positions,
            *io.pasts,
        }:
            raise errors.NotImplemented(f"Generation has nothing to feed the input {min(extra)!r}.")

    def _interface(self, nodes: Sequence[Node], read: set[str]) -> Interface:
        io, declared = self._io, self._declared
        if io.mask in read - {x for node in nodes for x in node.outputs}:
            raise errors.NotImplemented(
                f"The model uses {io.mask!r} for more than GroupQueryAttention's lengths."
            )
        tokens = ("rows", "tokens")
        cache = ("rows", io.kv_heads, "capacity", io.head_size)
        dtype = declared[io.pasts[0]].dtype
        positions = declared.get(io.positions, Declaration(io.positions, DType.INT64, None))
        inputs = [
            replace(declared[io.ids], shape=tokens),
            Declaration(LAST_POSITIONS, DType.INT32, ("rows",)),
            *([replace(positions, shape=tokens)] if io.positions in read else []),
            *(Declaration(static_name(name), dtype, cache) for name in io.pasts),
        ]
        outputs = [
            Declaration(_LOGITS, DType.FLOAT32, None),
            *(Declaration(static_name(name), dtype, cache) for name in io.presents),
        ]
        metadata = replace(self._model.interface.metadata, custom_metadata_map=self._facts)
        return Interface(tuple(inputs), (), tuple(outputs), metadata)

    def _in_place(self, attention: Sequence[Node], has_long_rope: bool) -> _Ends:
        """For GroupQueryAttention, which already supports a KV cache of fixed capacity."""
        io = self._io
        self._replaced |= {node: self._attention(node, has_long_rope) for node in attention}
        return (
            [own_node(_same, [static_name(name)], name) for name in io.pasts],
            [own_node(_same, [name], static_name(name)) for name in io.presents],
        )

    def _padded(self) -> _Ends:
        """For any other attention, which sees the KV cache as a left-padded past."""
        io = self._io
        if not {io.mask, io.positions} <= self._declared.keys():
            raise errors.NotImplemented(
                f"A model without GroupQueryAttention needs the inputs {io.mask!r} and "
                f"{io.positions!r}, to generate."
            )
        reads = [(static_name(name), io.ids, LAST_POSITIONS) for name in io.pasts]
        mask = own_node(padded_mask, reads[0], io.mask)
        mask = replace(mask, attributes={"dtype": self._declared[io.mask].dtype})
        before, after = [mask], []
        for own, past, present in zip(reads, io.pasts, io.presents, strict=True):
            before.append(own_node(padded_past, own, past))
            after.append(own_node(updated_cache, [*own, present], static_name(present)))
        return before, after

    def _attention(self, node: Node, has_long_rope: bool) -> list[Node]:
        inputs = [*node.inputs, *[""] * (_POSITIONS + 1 - len(node.inputs))]
        capacity = own_node(_capacity, [inputs[_PAST_KEY]], f"{node.outputs[0]}\0capacity")
        inputs[_SEQLENS], inputs[_TOTAL] = LAST_POSITIONS, capacity.outputs[0]
        if has_long_rope and inputs[_COSINES] and not inputs[_POSITIONS]:
            inputs[_POSITIONS] = self._io.positions
        while not inputs[-1]:
            inputs.pop()
        # Our cache keeps every token, so `local_window_size` alone gives the same attention.
        attributes = {k: x for k, x in node.attributes.items() if k != "sliding_window_cache"}
        return [capacity, replace(node, inputs=tuple(inputs), attributes=attributes)]

    def _take_over_long_rope(self) -> bool:
        """Leaves the choice of RoPE table to the positions. False if the model has only one."""
        if (rope := find_long_rope(self._graph, self._io)) is None:
            return False
        self._facts = {ROPE_SWITCH: str(rope.switch), LONG_ROPE_OFFSET: str(rope.long_offset)}
        self._constants |= rope.tables
        self._replaced |= {self._producers[name]: [] for name in rope.tables}
        if name := rope.offset_positions:
            self._replaced[self._producers[name]] = [own_node(_same, [self._io.positions], name)]
        return True

    def _check_independence(self, nodes: Sequence[Node]) -> None:
        """Refuses a graph that still branches on the text's length, which the edits hide."""
        for node in nodes:
            is_highest = node.operator == "ReduceMax" and self._io.positions in node.inputs
            if node.operator == "If" or is_highest:
                raise errors.NotImplemented(f"Generation cannot follow the choice made in {node}.")

    def _narrow_head(self) -> None:
        """Gives the LM head's matmul only the last position, if nothing else reads its result."""
        name = self._io.logits
        while node := self._producers.get(name):
            if sum(name in other.reads for other in self._model.nodes) > (name != self._io.logits):
                return
            if node.operator in _HEADS:
                last = own_node(_last_position, node.inputs[:1], f"{node.inputs[0]}\0last")
                head = replace(node, inputs=(*last.outputs, *node.inputs[1:]))
                self._replaced[node] = [last, head]
                return
            varying = [x for x in node.inputs if self._graph.constant(x) is None]
            if node.operator not in _POINTWISE or len(varying) != 1:
                return
            (name,) = varying


def own_node(lowering: Callable[..., Value], inputs: Sequence[str], output: str) -> Node:
    name, how = output.replace("\0", " ").strip(), Lowering(lowering, (), None)
    return Node("", "Generation", name, tuple(inputs), (output,), {}, UNCHECKED, how)


def _same(x: Value) -> Value:
    return x


def _capacity(cache: Value) -> Value:
    return ir.sizes([cache.shape[2]], [], DType.INT32)


def _last_position(x: Value) -> Value:
    return ir.narrow(x, 1, x.shape[1] - 1, 1) if x.rank == 3 else x


def _all_logits(logits: Value) -> Value:
    return (logits if logits.rank == 3 else ir.insert_axes(logits, [1])).cast(DType.FLOAT32)


def _last_logits(logits: Value) -> Value:
    last = ir.select(logits, 1, logits.shape[1] - 1) if logits.rank == 3 else logits
    return last.cast(DType.FLOAT32)
