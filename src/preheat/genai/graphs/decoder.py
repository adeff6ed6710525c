"""Edits a folder's decoder so that one binding serves every token.

The mask gives way to each row's length, so no shape changes as the text grows. The caches keep
their capacity, and can be updated in place. Only the last position reaches the output head.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from preheat import errors
from preheat.compiler import ir
from preheat.compiler.frontend.onnx import Model, read_model
from preheat.compiler.frontend.onnx.model import Block, Node, needed_for
from preheat.compiler.frontend.onnx.registry import Lowering
from preheat.compiler.frontend.onnx.rewriting import Rewriter, literal_of
from preheat.compiler.ir import Value
from preheat.dtypes import Array, DType
from preheat.genai.config import Wiring
from preheat.genai.contract import LAST_POSITIONS, LONG_ROWS, ROTARY_SWITCH
from preheat.plan import Declaration, Interface
from preheat.sources import Source

_ATTENTION = "com.microsoft.GroupQueryAttention"
_PAST_KEY, _SEQLENS, _TOTAL, _COSINES, _POSITIONS = 3, 5, 6, 7, 9
_HEADS = ("MatMul", "com.microsoft.MatMulNBits")
_POINTWISE = ("Add", "Cast", "Div", "Identity", "Mul", "Tanh")
_LOGITS = "\0logits"


def read_decoder(source: Source, wiring: Wiring) -> Model:
    return _Editor(read_model(source), wiring).model()


class _Editor:
    def __init__(self, model: Model, wiring: Wiring) -> None:
        self._model, self._wiring, self._make = model, wiring, Rewriter()
        self._producers = {name: node for node in model.nodes for name in node.outputs}
        self._declared = {x.name: x for x in model.interface.inputs}
        self._replaced: dict[Node, list[Node]] = {}
        self._facts: dict[str, str] = {}

    def model(self) -> Model:
        model, wiring = self._model, self._wiring
        self._check_names()
        joined = self._join_rotary_tables()
        for node in model.nodes:
            if node.operator == _ATTENTION:
                self._replaced[node] = self._attention(node, joined)
        self._narrow_head()
        nodes = [new for node in model.nodes for new in self._replaced.get(node, [node])]
        last = self._producers[wiring.logits]
        nodes.append(self._node(last, _last_logits, [wiring.logits], _LOGITS))

        outputs = (_LOGITS, *wiring.presents)
        needed = needed_for(outputs, nodes)
        read = {name for node in needed for name in node.reads}
        constants = {**model.initializers, **self._make.added}
        initializers = {name: x for name, x in constants.items() if name in read}
        return Model(self._interface(read), initializers, needed, outputs)

    def _check_names(self) -> None:
        wiring = self._wiring
        absent = [x for x in (wiring.ids, *wiring.pasts) if x not in self._declared]
        absent += [x for x in (wiring.logits, *wiring.presents) if x not in self._producers]
        if absent:
            raise errors.InvalidGraph(
                f"genai_config.json names {absent[0]!r}, which the model does not have. "
                "Take both files from the same folder."
            )
        if extra := self._declared.keys() - {
            wiring.ids,
            wiring.mask,
            wiring.positions,
            *wiring.pasts,
        }:
            raise errors.NotImplemented(f"Generation has nothing to feed the input {min(extra)!r}.")

    def _interface(self, read: set[str]) -> Interface:
        wiring, declared = self._wiring, self._declared
        if wiring.mask in read:
            raise errors.NotImplemented(
                f"The model uses {wiring.mask!r} for more than GroupQueryAttention's lengths."
            )
        tokens = ("rows", "tokens")
        cache = ("rows", wiring.kv_heads, "capacity", wiring.head_size)
        dtype = declared[wiring.pasts[0]].dtype
        positions = declared.get(wiring.positions, Declaration(wiring.positions, DType.INT64, None))
        inputs = [
            replace(declared[wiring.ids], shape=tokens),
            Declaration(LAST_POSITIONS, DType.INT32, ("rows",)),
            *([replace(positions, shape=tokens)] if wiring.positions in read else []),
            *(Declaration(name, dtype, cache) for name in wiring.pasts),
        ]
        outputs = [
            Declaration(_LOGITS, DType.FLOAT32, ("rows", None)),
            *(Declaration(name, dtype, cache) for name in wiring.presents),
        ]
        metadata = replace(self._model.interface.metadata, custom_metadata_map=self._facts)
        return Interface(tuple(inputs), (), tuple(outputs), metadata)

    def _attention(self, node: Node, joined: Sequence[str]) -> list[Node]:
        inputs = [*node.inputs, *[""] * (_POSITIONS + 1 - len(node.inputs))]
        capacity = self._node(node, _capacity, [inputs[_PAST_KEY]])
        inputs[_SEQLENS], inputs[_TOTAL] = LAST_POSITIONS, capacity.outputs[0]
        if inputs[_COSINES] in joined and not inputs[_POSITIONS]:
            inputs[_POSITIONS] = self._wiring.positions
        while not inputs[-1]:
            inputs.pop()
        return [capacity, replace(node, inputs=tuple(inputs))]

    def _join_rotary_tables(self) -> Sequence[str]:
        """LongRoPE's `If` picks tables by the text's length. Joined, a position picks for it."""
        for node in self._model.nodes:
            if node.operator != "If" or (switch := self._length_limit(node.inputs[0])) is None:
                continue
            short, long = (self._tables(node.blocks[f"{x}_branch"]) for x in ("else", "then"))
            if short and long and len(short[0]) >= switch:
                for name, *tables in zip(node.outputs, short, long, strict=True):
                    self._make.constant(node, np.concatenate(tables), name)
                self._replaced[node] = []
                self._facts = {ROTARY_SWITCH: str(switch), LONG_ROWS: str(len(short[0]))}
                return node.outputs
        return ()

    def _length_limit(self, condition: str) -> int | None:
        """The n of `mask.shape[1] > n`."""
        test = self._producers.get(condition)
        if test is None or test.operator not in ("Greater", "GreaterOrEqual"):
            return None
        length, limit = test.inputs[0], self._constant(test.inputs[1])
        for operator in ("Cast", "Gather", "Shape"):
            if (node := self._producers.get(length)) and node.operator == operator:
                length = node.inputs[0]
        if length != self._wiring.mask or limit is None:
            return None
        return int(limit.item()) - (test.operator == "GreaterOrEqual")

    def _tables(self, branch: Block) -> list[Array]:
        literals = {node.outputs[0]: literal_of(node) for node in branch.nodes}
        found = [literals.get(name, self._constant(name)) for name in branch.outputs]
        tables = [x for x in found if x is not None and x.ndim == 2]
        return tables if len(tables) == len(found) else []

    def _constant(self, name: str) -> Array | None:
        node = self._producers.get(name)
        return literal_of(node) if node else self._model.constants.get(name)

    def _narrow_head(self) -> None:
        """Follows the logits back to the product that makes them, if nothing else reads them."""
        name = self._wiring.logits
        while node := self._producers.get(name):
            if sum(name in other.reads for other in self._model.nodes) > (
                name != self._wiring.logits
            ):
                return
            if node.operator in _HEADS:
                last = self._node(node, _last_position, node.inputs[:1])
                head = replace(node, inputs=(*last.outputs, *node.inputs[1:]))
                self._replaced[node] = [last, head]
                return
            varying = [x for x in node.inputs if self._constant(x) is None]
            if node.operator not in _POINTWISE or len(varying) != 1:
                return
            (name,) = varying

    def _node(
        self,
        origin: Node,
        lowering: Callable[[Value], Value],
        inputs: Sequence[str],
        output: str = "",
    ) -> Node:
        output = output or f"{origin.outputs[0]}\0{lowering.__name__}"
        return self._make.node(origin, Lowering(lowering, (), None), inputs, [output])


def _capacity(cache: Value) -> Value:
    return ir.sizes([cache.shape[2]], [], DType.INT32)


def _last_position(x: Value) -> Value:
    return ir.narrow(x, 1, x.shape[1] - 1, 1) if x.rank == 3 else x


def _last_logits(logits: Value) -> Value:
    last = ir.select(logits, 1, logits.shape[1] - 1) if logits.rank == 3 else logits
    return last.cast(DType.FLOAT32)
