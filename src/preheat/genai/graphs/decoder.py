"""Edits a folder's decoder to take a step of the engine, as `contract` describes it.

The attention mask goes, so no shape changes as a text grows. The KV cache is paged, and is updated
in place.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from preheat import dims, errors
from preheat.compiler import ir
from preheat.compiler.frontend.onnx import ParsedModel, read_model
from preheat.compiler.frontend.onnx.context import Context
from preheat.compiler.frontend.onnx.model import Node, needed_for
from preheat.compiler.frontend.onnx.operators.microsoft.grouped_attention import is_decoding
from preheat.compiler.ir import Value
from preheat.dtypes import DType
from preheat.genai import contract
from preheat.genai.contract import BLOCK_TABLE, CU_SEQLENS, TOKENS, paged_name
from preheat.genai.graphs import attention, lora
from preheat.genai.graphs.logit_rows import LOGITS, with_logit_rows
from preheat.genai.graphs.long_rope import Definitions, find_long_rope
from preheat.genai.graphs.nodes import alias, cache_declarations, own_node
from preheat.genai.graphs.one_token import lower_one_token
from preheat.genai.graphs.per_token import run_per_token
from preheat.genai.graphs.token_scales import with_token_scales
from preheat.genai.stages import DecoderIO
from preheat.plan import Declaration, Interface
from preheat.sources import ModelSource

_STEP: dict[str, tuple[int | str, ...]] = {
    contract.PER_TOKEN: (len(contract.PLANES), "rows", "tokens"),
    BLOCK_TABLE: ("sequences", "table width"),
    CU_SEQLENS: ("bounds",),
    contract.LOGIT_INDICES: ("logits",),
}
_SOURCE: dict[str, tuple[int | str, ...]] = {
    contract.SOURCE_TABLE: ("sequences", "source table width"),
    contract.SOURCE_LAST_KEYS: ("rows", "tokens"),
}
_KEEPING_ORDER = ("Add", "Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def read_decoder(
    source: ModelSource,
    io: DecoderIO,
    block_size: int,
    lora_kinds: Collection[str] = (),
    groups_beams: bool = False,
) -> ParsedModel:
    """The edited decoder. Its outputs are float32 logits, `[rows, vocabulary]`, and the cache."""
    return _Editor(read_model(source), io, block_size, groups_beams).model(lora_kinds)


class _Editor:
    def __init__(
        self, model: ParsedModel, io: DecoderIO, block_size: int, groups_beams: bool
    ) -> None:
        self._model, self._io, self._block_size = model, io, block_size
        self._step = _STEP
        if io.cross_pasts:
            self._step = _STEP | _SOURCE | ({contract.BEAMS: ("beams",)} if groups_beams else {})
        self._constants = dict(model.initializers)
        self._graph = Definitions(model)
        self._producers = self._graph.producers
        self._declared = {x.name: x for x in model.interface.inputs}
        self._replaced: dict[Node, list[Node]] = {}
        self._facts: dict[str, str] = {}
        self._check_names()
        self._cache_type = self._declared[io.pasts[0]].dtype

    def model(self, lora_kinds: Collection[str]) -> ParsedModel:
        model, io = self._model, self._io
        self._take_over_long_rope()
        bank = self._add_lora(lora_kinds)
        layers = [node for node in model.nodes if node.operator in attention.OPERATORS]
        caches = {name: paged_name(name) for name in io.pasts}
        self._replaced |= {node: [attention.paged(node, caches)] for node in layers}
        edited = [new for node in model.nodes for new in self._replaced.get(node, [node])]
        nodes = self._in_place(edited, layers) if layers else self._per_token(edited, bank)

        outputs = LOGITS, *map(paged_name, io.presents)
        needed = needed_for(outputs, [*_planes(), *nodes])
        read = {name for node in needed for name in node.reads}
        initializers = {name: x for name, x in self._constants.items() if name in read}
        return ParsedModel(self._interface(bank), initializers, needed, outputs)

    def _in_place(self, edited: Sequence[Node], layers: Sequence[Node]) -> Sequence[Node]:
        """The model's own nodes take a whole step, if their attention is told its lengths."""
        io, is_flat = self._io, any(x.operator == attention.PAGED_ATTENTION for x in layers)
        before = [
            own_node(_as_declared, [source], name, dtype=declared.dtype, is_flat=is_flat)
            for source, name in ((TOKENS, io.ids), (contract.POSITIONS, io.positions))
            if (declared := self._declared.get(name))
        ]
        after = [alias(name, paged_name(name)) for name in io.presents]
        presents = tuple(map(paged_name, io.presents))
        nodes = needed_for((io.logits, *presents), [*before, *edited, *after])
        picking, is_pruned = with_logit_rows([*with_token_scales(nodes)], self._graph, io)
        if is_pruned:
            self._facts[contract.IS_PRUNED] = "1"

        nodes = needed_for((LOGITS, *presents), picking)
        _refuse_choices(x for x in nodes if x.operator == "If")
        _refuse_choices(_highest_of({io.positions}, nodes))
        read = {name for node in nodes for name in node.reads}
        self._refuse_unfed(read - {name for node in nodes for name in node.outputs})
        return nodes

    def _per_token(self, edited: Sequence[Node], bank: Sequence[Declaration]) -> Sequence[Node]:
        """Any other model is lowered for one token, and that is batched."""
        io, ends = self._io, self._model.interface
        nodes = needed_for((io.logits, *io.presents), edited)
        _refuse_choices(_highest_of({io.positions}, nodes))
        ends = replace(ends, inputs=(*self._declared.values(), *bank))
        decoder = lower_one_token(ParsedModel(ends, self._constants, nodes, ()), io)
        self._refuse_unfed(
            decoder.inputs.keys() - {io.ids, io.positions, *io.pasts, *io.cross_pasts}
        )

        self._cache_type = decoder.cache_type
        limits = [] if decoder.past.high is None else [decoder.past.high + 1]
        if contract.ROPE_SWITCH in self._facts and io.positions not in decoder.inputs:
            # Only the positions can pick LongRoPE's long table.
            limits.append(int(self._facts[contract.ROPE_SWITCH]))
        if limits:
            self._facts[contract.MAX_POSITIONS] = str(min(limits))
        logits = next((x for x in ends.typed_outputs if x.name == io.logits), None)
        if logits and logits.shape and logits.shape[1:-1] in ((), (1,)):
            self._facts[contract.IS_PRUNED] = "1"
        names = [*contract.PLANES, *(x.name for x in self._interface(bank).inputs)]
        node = own_node(run_per_token, names, LOGITS, names=names, decoder=decoder, io=io)
        return [replace(node, name="decoder", outputs=(LOGITS, *map(paged_name, io.presents)))]

    def _check_names(self) -> None:
        io = self._io
        absent = [x for x in (io.ids, *io.pasts, *io.cross_pasts) if x not in self._declared]
        absent += [x for x in (io.logits, *io.presents) if x not in self._producers]
        if absent:
            raise errors.InvalidGraph(
                f"genai_config.json names {absent[0]!r}, which the model does not have. "
                "Take both files from the same folder."
            )

    def _interface(self, bank: Sequence[Declaration]) -> Interface:
        io = self._io
        dtype = DType.FLOAT8_E4M3FN if io.has_float8_cache else self._cache_type
        pasts, presents = cache_declarations(io, self._block_size, dtype)
        inputs = [*(Declaration(name, DType.INT32, x) for name, x in self._step.items()), *bank]
        outputs = Declaration(LOGITS, DType.FLOAT32, None), *presents
        metadata = replace(self._model.interface.metadata, custom_metadata_map=self._facts)
        return Interface((*inputs, *pasts), (), outputs, metadata)

    def _add_lora(self, kinds: Collection[str]) -> list[Declaration]:
        """Lets adapters update the matmuls of those kinds, and gives the inputs for that."""
        sites = lora.find_sites(self._graph, self._declared[self._io.pasts[0]].dtype)
        self._facts[contract.LORA_TARGETS] = json.dumps({k: x.target for k, x in sites.items()})
        for name, site in sites.items():
            factors = (name, site.target.b_input) if site.target.b_input else ()
            is_empty = not all(x in self._constants and self._constants[x].any() for x in factors)
            for factor in factors:
                self._declared.pop(factor, None)
            updates = site.target.kind in kinds
            self._replaced[site.node] = lora.replacement(name, site, is_empty, updates=updates)
        return list(lora.bank_inputs(sites, kinds)) if kinds else []

    def _take_over_long_rope(self) -> None:
        """Leaves the choice of RoPE table to the positions."""
        if (rope := find_long_rope(self._graph, self._io)) is None:
            return
        self._facts[contract.ROPE_SWITCH] = str(rope.switch)
        self._facts[contract.LONG_ROPE_OFFSET] = str(rope.long_offset)
        self._constants |= rope.tables
        self._replaced |= {self._producers[name]: [] for name in rope.tables}
        if name := rope.offset_positions:
            self._replaced[self._producers[name]] = [alias(self._io.positions, name)]

    def _refuse_unfed(self, read: set[str]) -> None:
        unfed = read & self._declared.keys()
        if self._io.mask in unfed:
            raise errors.NotImplemented(
                f"The model uses {self._io.mask!r} for more than GroupQueryAttention's lengths."
            )
        if unfed:
            raise errors.NotImplemented(f"Generation has nothing to feed the input {min(unfed)!r}.")


def _highest_of(positions: set[str], nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes that take the highest position, adding the names that those go by to `positions`.

    It would be the highest of a step, or a token's own, and not the text's length.
    """
    for node in nodes:
        for block in node.blocks.values():
            yield from _highest_of(positions, block.nodes)
        if positions.intersection(node.inputs[: 1 + (node.operator == "Add")]):
            if node.operator == "ReduceMax":
                yield node
            elif node.operator in _KEEPING_ORDER:
                positions.update(node.outputs)


def _refuse_choices(nodes: Iterable[Node]) -> None:
    for node in nodes:
        raise errors.NotImplemented(f"Generation cannot follow the choice made in {node}.")


def _planes() -> Iterator[Node]:
    yield own_node(_in_form, (contract.PER_TOKEN, BLOCK_TABLE, CU_SEQLENS), "\0planes")
    for number, name in enumerate(contract.PLANES):
        yield own_node(_plane, ["\0planes"], name, number=number)


def _in_form(context: Context, planes: Value, block_table: Value, cu_seqlens: Value) -> Value:
    """The planes, under the guards that tell this variant's form from the others."""
    (_, rows, count), sequences = planes.shape, block_table.shape[0]
    reason = "a step has {} where it needs {}"
    if is_decoding(context, rows, count):
        context.unify(sequences, rows, reason)
        context.assume(dims.at_least(ir.FEW_ROWS, rows))
    else:
        context.unify(rows, 1, reason)
        context.require(dims.at_least(sequences, 1), reason)
        context.unify(cu_seqlens.size, sequences + 1, reason)
    return planes


def _plane(planes: Value, *, number: int) -> Value:
    return ir.select(planes, 0, number)


def _as_declared(x: Value, *, dtype: DType, is_flat: bool) -> Value:
    return (ir.reshape(x, [x.size]) if is_flat else x).cast(dtype)
