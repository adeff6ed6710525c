"""A part of a model that has been cut, with variants and guards of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from preheat import dims
from preheat.dtypes import Array

if TYPE_CHECKING:
    from preheat.compiler.frontend.onnx import Model, Part
    from preheat.engine.engine import Engine

Start: TypeAlias = "Callable[[Model], Engine]"

_LONGEST_STAND_IN = 2**31 - 1


class Segment:
    """Compiles when it first runs.

    An integer that it needs as a size, such as the bound of a slice, would cost a variant for
    every value. Once that shows, the integer is passed as the length of a vector with no data.
    """

    def __init__(self, part: Part, start: Start) -> None:
        self._part, self._start = part, start
        produced = {name for node in part.nodes for name in node.outputs}
        self._computed = [name for name in dict.fromkeys(part.outputs) if name in produced]
        self._engines: dict[frozenset[tuple[str, int]], Engine] = {}
        self._pinned: frozenset[str] = frozenset()

    def run(self, values: Mapping[str, Array]) -> list[Array]:
        """The part's outputs. One that it only passes through is not copied."""
        found = {name: values[name] for name in self._part.inputs}
        if self._computed:
            found.update(zip(self._computed, self._compute(dict(found)), strict=True))
        constants = self._part.initializers
        return [found[name] if name in found else constants[name] for name in self._part.outputs]

    def forecast(self, values: Mapping[str, Array]) -> list[tuple[np.dtype[np.generic], list[int]]]:
        """The type and shape of each output, without running anything."""
        from preheat.compiler.frontend import onnx

        feeds = {name: values[name] for name in self._part.inputs}
        lowered = onnx.lower(self._part.model(feeds, self._part.outputs), feeds)
        sizes = lowered.assumptions.witness
        return [
            (x.dtype.numpy, [dims.evaluate(n, sizes) for n in x.shape])
            for x in lowered.graph.outputs
        ]

    def _compute(self, feeds: dict[str, Array]) -> list[Array]:
        ranks = {name: feeds[name].ndim for name in self._pinned if _is_a_length(feeds[name])}
        for name in ranks:
            feeds[self._part.length_of(name)] = np.broadcast_to(False, feeds.pop(name).item())
        key = frozenset(ranks.items())
        if (engine := self._engines.get(key)) is None:
            model = self._part.taking_lengths(ranks).model(feeds, self._computed)
            engine = self._engines.setdefault(key, self._start(model))
        outputs = engine.run(feeds)
        self._pinned |= engine.pinned
        return outputs


def _is_a_length(x: Array) -> bool:
    return x.dtype == np.int64 and x.shape in ((), (1,)) and 0 <= x.item() <= _LONGEST_STAND_IN
