"""Drives the control flow that no plan can hold, passing arrays between compiled segments."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from preheat import errors
from preheat.dtypes import Array, DType
from preheat.engine.segment import Segment, Start

if TYPE_CHECKING:
    from preheat.compiler.frontend.onnx import Cut


class Region:
    """A model as three stages: what an If, Loop or Scan depends on, that node, and the rest."""

    def __init__(self, cut: Cut, start: Start) -> None:
        self._cut, self._node = cut, cut.node
        self._before, self._after = Segment(cut.before, start), Segment(cut.after, start)
        self._blocks = {name: Segment(part, start) for name, part in cut.blocks.items()}
        # Unbound, as a cycle would keep the device's memory until the collector runs.
        drivers: dict[str, Callable[..., list[Array]]]
        drivers = {"If": Region._branch, "Loop": Region._loop, "Scan": Region._scan}
        self._drive = drivers[cut.node.op_type]

    def run(self, feeds: Mapping[str, Array], _sizes: Mapping[str, int]) -> list[Array]:
        values = dict(feeds)
        values.update(zip(self._cut.before.outputs, self._before.run(values), strict=True))
        operands = [values[name] if name else None for name in self._node.inputs]
        results = self._drive(self, values, *operands)
        values.update(zip(self._node.outputs, results, strict=True))
        outputs = self._after.run(values)
        for declared, output in zip(self._cut.after.whole.interface.outputs, outputs, strict=False):
            if (dtype := DType.of(output)) is not declared.dtype:
                raise errors.InvalidGraph(
                    f"The output {declared.name!r} is declared {declared.dtype}, but is {dtype}."
                )
        # Outputs belong to the caller, and these may be feeds or weights that were passed along.
        return [np.array(output, order="C") for output in outputs]

    def _branch(self, values: dict[str, Array], condition: Array) -> list[Array]:
        return self._blocks["then_branch" if self._number(condition) else "else_branch"].run(values)

    def _loop(
        self,
        values: dict[str, Array],
        trips: Array | None = None,
        condition: Array | None = None,
        *initial: Array,
    ) -> list[Array]:
        def arguments(turn: int, state: Sequence[Array]) -> list[Array]:
            number = np.full(body.scalar_shape(0), turn, np.int64)
            return [number, np.full(body.scalar_shape(1), True), *state]

        body, state = self._node.blocks["body"], list(initial)
        limit = math.inf if trips is None else self._number(trips)
        rows: list[Sequence[Array]] = []
        while len(rows) < limit and (condition is None or self._number(condition)):
            condition, *results = self._turn(values, arguments(len(rows), state))
            state = results[: len(state)]
            rows.append(results[len(state) :])
        stacks = (
            self._stack(rows)
            if rows
            else self._empty_stacks(values, arguments(0, state), 1 + len(state))
        )
        return [*state, *stacks]

    def _scan(self, values: dict[str, Array], *operands: Array) -> list[Array]:
        count: Any = self._node.attributes["num_scan_inputs"]
        state = list(operands[:-count])
        sequences = [
            np.moveaxis(x, axis, 0)[::step]
            for x, axis, step in self._along("input", operands[-count:])
        ]
        rows: list[Sequence[Array]] = []
        for turn in range(len(sequences[0])):
            results = self._turn(values, [*state, *(x[turn, ...] for x in sequences)])
            state = results[: len(state)]
            rows.append(results[len(state) :])
        if rows:
            stacks = self._stack(rows)
        else:
            blanks = [np.zeros(x.shape[1:], x.dtype) for x in sequences]
            stacks = self._empty_stacks(values, [*state, *blanks], len(state))
        return [
            *state,
            *(np.moveaxis(x[::step], 0, axis) for x, axis, step in self._along("output", stacks)),
        ]

    def _along(self, role: str, arrays: Sequence[Array]) -> list[tuple[Array, int, int]]:
        """Each array of a Scan, with its axis and its step along that."""
        attributes: Mapping[str, Any] = self._node.attributes
        axes, directions = (
            attributes.get(f"scan_{role}_{key}") or [0] * len(arrays)
            for key in ("axes", "directions")
        )
        found = [
            (x, axis, -1 if back else 1)
            for x, axis, back in zip(arrays, axes, directions, strict=False)
        ]
        if len(found) != len(arrays) or any(not -x.ndim <= axis < x.ndim for x, axis, _ in found):
            raise errors.InvalidGraph(f"Invalid {self._node}: its {role} axes do not fit.")
        return found

    def _turn(self, values: dict[str, Array], arguments: Sequence[Array]) -> list[Array]:
        values.update(zip(self._node.blocks["body"].inputs, arguments, strict=True))
        return self._blocks["body"].run(values)

    def _number(self, array: Array) -> int:
        if array.size != 1:
            raise errors.InvalidArgument(
                f"The inputs do not fit {self._node}: "
                f"a condition or trip count has {array.size} elements, but must have 1."
            )
        return int(array.item())

    def _stack(self, rows: Sequence[Sequence[Array]]) -> list[Array]:
        columns = list(zip(*rows, strict=True))
        for first, second in itertools.chain(*map(itertools.pairwise, columns)):
            if first.shape != second.shape:
                raise errors.InvalidArgument(
                    f"The inputs do not fit {self._node}: "
                    f"it cannot stack results of shapes {first.shape} and {second.shape}."
                )
        return [np.stack(column) for column in columns]

    def _empty_stacks(
        self, values: dict[str, Array], arguments: Sequence[Array], first: int
    ) -> list[Array]:
        """What the body's outputs from `first` onwards amount to after no turns."""
        from preheat.compiler.frontend import onnx

        body = self._node.blocks["body"]
        if not (names := body.outputs[first:]):
            return []
        values.update(zip(body.inputs, arguments, strict=True))
        try:
            forecast = self._blocks["body"].forecast(values)[first:]
        except (onnx.NeedsHost, errors.InvalidArgument):
            # A turn that never runs need not suit the inputs, so go by what the body declares.
            if not body.declared.keys() >= set(names):
                raise errors.NotImplemented(
                    f"Not supported: no turns, with outputs of no declared type, in {self._node}."
                ) from None
            forecast = [
                (x.dtype.numpy, [n if isinstance(n, int) else 0 for n in x.shape or ()])
                for x in map(body.declared.__getitem__, names)
            ]
        return [np.empty([0, *shape], dtype) for dtype, shape in forecast]
