"""Partitions an ATen graph between preheat and PyTorch, in few segments.

Views, and values that read no tensor, belong to neither. Each side makes those that it needs, so
only whole buffers cross, and nothing is copied to give it another shape.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from preheat.compiler.frontend.aten.graph import (
    CONSTANT,
    AtenGraph,
    Operation,
    Ref,
    mapped,
    references,
)
from preheat.compiler.frontend.aten.lowering import can_lower
from preheat.compiler.frontend.aten.peak_memory import segment_starts
from preheat.compiler.frontend.aten.registry import LOWERINGS, is_view
from preheat.compiler.ir import walk


@dataclass(frozen=True, eq=False)
class AtenSegment:
    """What one plan computes. `reads` and `results` are its inputs and outputs in the whole."""

    graph: AtenGraph
    device: str
    reads: tuple[int, ...]
    results: tuple[int, ...]


def cut(graph: AtenGraph, *, deterministic: bool) -> list[AtenSegment | Operation]:
    cutter, starts = _Cutter(graph, deterministic), segment_starts(graph)
    for operation in graph.operations:
        if operation in starts:
            cutter.close()
        cutter.place(operation)
    return cutter.finish()


class _Cutter:
    def __init__(self, graph: AtenGraph, deterministic: bool) -> None:
        self._graph, self._deterministic = graph, deterministic
        self._stages: list[Operation | tuple[str, list[Operation]]] = []
        self._free: dict[int, Operation] = {}
        self._given_to_pytorch: set[Operation] = set()
        self._device = ""
        self._open: list[Operation] = []
        self._unfinished: set[int] = set()
        """What the open segment computes, and views of that."""
        self._verdicts: dict[Hashable, bool] = {}

    def place(self, operation: Operation) -> None:
        if not self._can_lower(operation):
            self._leave_to_pytorch(operation)
        elif self._is_free(operation):
            self._free |= dict.fromkeys(operation.results, operation)
            if not self._unfinished.isdisjoint(operation.reads):
                self._unfinished.update(operation.results)
        elif (device := self._device_for(operation)) is None:
            self._leave_to_pytorch(operation)
        else:
            if device != self._device:
                self.close()
            self._device = device
            self._open.append(operation)
            self._unfinished.update(operation.results)

    def close(self) -> None:
        if self._open:
            self._stages.append((self._device, self._open))
        self._open, self._unfinished = [], set()

    def finish(self) -> list[AtenSegment | Operation]:
        self.close()
        wanted = set(references(self._graph.outputs))
        self._provide(sorted(wanted))
        stages: list[AtenSegment | Operation] = []
        for stage in reversed(self._stages):
            if isinstance(stage, Operation):
                stages.append(stage)
            elif (segment := self._segment(*stage, wanted)).results:
                stages.append(segment)
            wanted.update(stages[-1].reads if stages else ())
        return stages[::-1]

    def _can_lower(self, operation: Operation) -> bool:
        """Finding out takes a trial lowering, whose verdict serves for equal operations too."""
        if operation.operator == CONSTANT:
            return True

        def form(x: object) -> Hashable:
            return self._graph.types[x.number] if isinstance(x, Ref) else (type(x), x)

        results = tuple(map(Ref, operation.results))
        fields = operation.operator, operation.arguments, (*operation.keywords.items(),), results
        if (key := mapped(form, fields)) not in self._verdicts:
            self._verdicts[key] = can_lower(self._graph, operation)
        return self._verdicts[key]

    def _is_free(self, operation: Operation) -> bool:
        if not operation.reads or is_view(operation):
            return True
        # Arithmetic on plain numbers, which PyTorch puts on the host whatever they are used with.
        kinds = (self._graph.types[number] for number in (*operation.reads, *operation.results))
        return all(kind and not kind.shape for kind in kinds) and not self._in_memory(operation)

    def _in_memory(self, operation: Operation) -> list[int]:
        return self._sources(operation.reads, self._free_behind(operation.reads))

    def _device_for(self, operation: Operation) -> str | None:
        """The device on which a generated kernel can compute it, if there is one."""
        types = self._graph.types
        results = [kind for number in operation.results if (kind := types[number])]
        in_memory = self._in_memory(operation)
        devices = {kind.device for kind in (*results, *(types[n] for n in in_memory)) if kind}
        device = devices.pop()
        if devices or any(kind.order is None for kind in results):
            return None
        races = self._deterministic and device != "cpu" and LOWERINGS[operation.operator].races
        return None if races else device

    def _leave_to_pytorch(self, operation: Operation) -> None:
        """It ends the open segment only if it reads from that. Otherwise it runs ahead of it."""
        if not self._unfinished.isdisjoint(operation.reads):
            self.close()
        self._provide(operation.reads)
        self._stages.append(operation)

    def _provide(self, numbers: Iterable[int]) -> None:
        for operation in self._free_behind(numbers):
            if operation not in self._given_to_pytorch:
                self._given_to_pytorch.add(operation)
                self._stages.append(operation)

    def _free_behind(self, numbers: Iterable[int]) -> list[Operation]:
        """The free operations that give `numbers`, each after those that it reads."""

        def makers(numbers: Iterable[int]) -> list[Operation]:
            return [self._free[number] for number in numbers if number in self._free]

        return list(walk(makers(numbers), lambda operation: makers(operation.reads)))

    def _sources(self, reads: Iterable[int], operations: Sequence[Operation]) -> list[int]:
        """What of `reads`, and of all that `operations` read, is not made by them."""
        made = {number for operation in operations for number in operation.results}
        every = [*reads, *(number for operation in operations for number in operation.reads)]
        return [number for number in dict.fromkeys(every) if number not in made]

    def _segment(self, device: str, own: Sequence[Operation], wanted: set[int]) -> AtenSegment:
        needed = (x for operation in own for x in (*self._free_behind(operation.reads), operation))
        operations = list(dict.fromkeys(needed))
        reads = self._sources((), operations)
        # In the order of the graph, which the schedule follows, so that values die young.
        results = [number for operation in own for number in operation.results if number in wanted]
        every = [*reads, *(number for operation in operations for number in operation.results)]
        numbers = {old: new for new, old in enumerate(every)}
        graph = AtenGraph(
            types=tuple(self._graph.types[number] for number in every),
            inputs=len(reads),
            operations=tuple(operation.renumbered(numbers) for operation in operations),
            outputs=tuple(Ref(numbers[number]) for number in results),
            symbols={},
        )
        return AtenSegment(graph, device, tuple(reads), tuple(results))
