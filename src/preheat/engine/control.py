"""Drives the control flow that no plan can hold."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from preheat import dims, errors
from preheat.dtypes import Array
from preheat.engine.opening import OpenModel
from preheat.engine.stages import misfit
from preheat.plan import HostCall, Segment

if TYPE_CHECKING:
    from preheat.engine.graphs import LoadedGraph

Captures: TypeAlias = Mapping[str, Sequence[Any]]


class Driven:
    """An If, Loop, Scan or SequenceMap."""

    def __init__(self, call: HostCall, bodies: Mapping[str, LoadedGraph], model: OpenModel) -> None:
        self.call, self.bodies, self._model = call, bodies, model
        # Unbound, as a cycle would keep the device's memory until the collector runs.
        drivers: dict[str, Callable[..., Sequence[Any]]] = {
            "If": Driven._branch,
            "Loop": Driven._loop,
            "Scan": Driven._scan,
            "SequenceMap": Driven._map,
        }
        self._drive = drivers[call.operator]

    def run(self, captures: Sequence[Sequence[Any]], *operands: Any) -> Sequence[Any]:
        """`captures` has, for each body, the values that it takes from around it."""
        return self._drive(self, dict(zip(self.bodies, captures, strict=True)), *operands)

    def _branch(self, captures: Captures, condition: Array) -> list[Any]:
        taken = "then_branch" if self._number(condition) else "else_branch"
        return self.bodies[taken].run(*captures[taken])

    def _map(self, captures: Captures, *operands: Any) -> list[list[Array]]:
        """An operand that is no sequence goes to every turn."""
        count, *others = (len(x) for x in operands if isinstance(x, list))
        if any(other != count for other in others):
            raise misfit(self.call, f"its sequences have the lengths {[count, *others]}")
        columns = (x if isinstance(x, list) else [x] * count for x in operands)
        rows = [self._turn(captures, arguments) for arguments in zip(*columns, strict=True)]
        return [[row[n] for row in rows] for n in range(len(self.call.outputs))]

    def _loop(
        self,
        captures: Captures,
        trips: Array | None = None,
        condition: Array | None = None,
        *initial: Array,
    ) -> list[Array]:
        def arguments(turn: int, state: Sequence[Array]) -> list[Array]:
            number = np.full(body.scalar_shape(0), turn, np.int64)
            return [number, np.full(body.scalar_shape(1), True), *state]

        body, state = self.call.bodies["body"], list(initial)
        limit = math.inf if trips is None else self._number(trips)
        rows: list[Sequence[Array]] = []
        while len(rows) < limit and (condition is None or self._number(condition)):
            condition, *results = self._turn(captures, arguments(len(rows), state))
            state = results[: len(state)]
            rows.append(results[len(state) :])
        stacks = (
            self._stack(rows)
            if rows
            else self._empty_stacks(captures, arguments(0, state), 1 + len(state))
        )
        return [*state, *stacks]

    def _scan(self, captures: Captures, *operands: Array) -> list[Array]:
        count: Any = self.call.attributes["num_scan_inputs"]
        state = list(operands[:-count])
        sequences = [
            np.moveaxis(x, axis, 0)[::step]
            for x, axis, step in self._along("input", operands[-count:])
        ]
        if len(lengths := {len(x) for x in sequences}) > 1:
            raise misfit(self.call, f"it scans the lengths {sorted(lengths)} together")
        rows: list[Sequence[Array]] = []
        for turn in range(len(sequences[0])):
            results = self._turn(captures, [*state, *(x[turn, ...] for x in sequences)])
            state = results[: len(state)]
            rows.append(results[len(state) :])
        if rows:
            stacks = self._stack(rows)
        else:
            blanks = [np.zeros(x.shape[1:], x.dtype) for x in sequences]
            stacks = self._empty_stacks(captures, [*state, *blanks], len(state))
        return [
            *state,
            *(np.moveaxis(x[::step], 0, axis) for x, axis, step in self._along("output", stacks)),
        ]

    def _along(self, role: str, arrays: Sequence[Array]) -> list[tuple[Array, int, int]]:
        """Each array of a Scan, with its axis and its step along that."""
        attributes: Mapping[str, Any] = self.call.attributes
        axes, directions = (
            attributes.get(f"scan_{role}_{key}") or [0] * len(arrays)
            for key in ("axes", "directions")
        )
        found = [
            (x, axis, -1 if back else 1)
            for x, axis, back in zip(arrays, axes, directions, strict=False)
        ]
        if len(found) != len(arrays) or any(not -x.ndim <= axis < x.ndim for x, axis, _ in found):
            raise errors.InvalidGraph(f"Invalid {self.call}: its {role} axes do not fit.")
        return found

    def _turn(self, captures: Captures, arguments: Sequence[Any]) -> list[Any]:
        return self.bodies["body"].run(*arguments, *captures["body"])

    def _number(self, array: Array) -> int:
        if array.size != 1:
            reason = f"a condition or trip count has {array.size} elements, but must have 1"
            raise misfit(self.call, reason)
        return int(array.item())

    def _stack(self, rows: Sequence[Sequence[Array]]) -> list[Array]:
        columns = list(zip(*rows, strict=True))
        for first, second in itertools.chain(*map(itertools.pairwise, columns)):
            if first.shape != second.shape:
                shapes = f"{first.shape} and {second.shape}"
                raise misfit(self.call, f"it cannot stack results of shapes {shapes}")
        return [np.stack(column) for column in columns]

    def _empty_stacks(
        self, captures: Captures, arguments: Sequence[Any], first: int
    ) -> list[Array]:
        """What the body's outputs from `first` onwards amount to after no turns."""
        body = self.call.bodies["body"]
        if not (names := body.outputs[first:]):
            return []
        given = (*arguments, *captures["body"])
        feeds = dict(zip((*body.inputs, *body.captures), given, strict=True))
        if (stacks := self._forecast(feeds, names)) is not None:
            return stacks
        # A turn that never runs need not suit the inputs, so go by what the body declares.
        if not body.declared.keys() >= set(names):
            raise errors.NotImplemented(
                f"Not supported: no turns, with outputs of no declared type, in {self.call}."
            )
        return [
            np.empty([0, *(n if isinstance(n, int) else 0 for n in x.shape or ())], x.dtype.numpy)
            for x in map(body.declared.__getitem__, names)
        ]

    def _forecast(self, feeds: dict[str, Any], names: tuple[str, ...]) -> list[Array] | None:
        """Empty stacks of these values, whose shapes lowering can tell without running anything."""
        from preheat.compiler.frontend import onnx

        if not all(isinstance(x, np.ndarray) for x in feeds.values()):
            return None
        try:
            lowered = onnx.lower(
                self._model.part(Segment(tuple(feeds), names), feeds).parsed(), feeds
            )
        except (onnx.NeedsHost, errors.InvalidArgument):
            return None
        sizes = lowered.assumptions.hints
        return [
            np.empty([0, *(dims.evaluate(n, sizes) for n in x.shape)], x.dtype.numpy)
            for x in lowered.graph.outputs
        ]
