"""Tries the candidates for one step on its real operands, and leaves those as they were."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from preheat import dims, errors
from preheat.compiler.codegen.template import Emitted, Template
from preheat.compiler.ir import Value
from preheat.compiler.tuning.expected import POISON, Expected
from preheat.compiler.tuning.replay import Replay
from preheat.compiler.tuning.search import Rejected
from preheat.dtypes import Array, DType
from preheat.plan import Buffer, Space
from preheat.runtime.rig import Job

_SAMPLE_SECONDS = 500e-6
_FEWEST_LAUNCHES, _MOST_LAUNCHES = 2, 24


class _Output(NamedTuple):
    """A stand-in for a buffer that the step writes."""

    address: int
    size: int
    read: Callable[[], Array]
    before: Array | None
    """The buffer's contents, if the step also reads it."""


class StepTrials:
    """Create it in a scope of the rig, when the stage has run up to the step.

    Args:
        emitted: Each candidate's kernel, or why it has none.
    """

    def __init__(
        self, stage: Replay, template: Template[Any, Any], emitted: Mapping[Any, Emitted | str]
    ) -> None:
        self._stage, self._rig, self._template, self._emitted = stage, stage.rig, template, emitted
        self._timers: dict[Any, Callable[[], float]] = {}
        self._copies: dict[Buffer, list[int]] = {}
        self._launches = 0
        safe, group, locate = template.safe_choice(), template.group, stage.buffers.locate
        stores = {locate(value): value for value in group.stores}
        loaded = {read.value for read in group.reads}
        reread = {locate(x) for x in self._kernel_of(safe).pointers if x in loaded}
        self._outputs = {
            buffer: self._stand_in(buffer, buffer in reread)
            for buffer in stores
            if stage.size_of(buffer)
        }
        self._run(safe)
        self._expected = {
            buffer: Expected(out.read(), out.before, *self._types(stores[buffer]))
            for buffer, out in self._outputs.items()
        }

    @property
    def are_telling(self) -> bool:
        return any(expected.is_telling for expected in self._expected.values())

    def check(self, candidate: Any) -> None:
        self._run(candidate)
        for buffer, output in self._outputs.items():
            if fault := self._expected[buffer].fault_in(output.read()):
                raise Rejected(fault)

    def time(self, candidate: Any) -> float:
        if not self._launches:
            alone = self._timer(candidate, 1)()
            enough = math.ceil(_SAMPLE_SECONDS / max(alone, 1e-9))
            self._launches = min(max(enough, _FEWEST_LAUNCHES), _MOST_LAUNCHES)
        if candidate not in self._timers:
            self._timers[candidate] = self._timer(candidate, self._launches)
        return self._timers[candidate]() / self._launches

    def _timer(self, candidate: Any, launches: int) -> Callable[[], float]:
        """In a model, weights come from memory. So each launch gets a copy that is not cached."""
        buffers = set(map(self._stage.buffers.locate, self._kernel_of(candidate).pointers))
        weights = sum(self._stage.size_of(x) for x in buffers if x.space is Space.WEIGHT)
        copies = 1 + math.ceil(2 * self._rig.cache_bytes / max(weights, 1))
        lead_in, *jobs = (self._job(candidate, turn % copies) for turn in range(1 + launches))
        return self._rig.timer(lead_in, jobs)

    def _run(self, candidate: Any) -> None:
        job = self._job(candidate, 0)
        for output in self._outputs.values():
            if output.before is None:
                self._rig.fill(output.address, POISON, output.size)
            else:
                self._rig.write(output.address, output.before)
        try:
            self._rig.load(job.kernel, self._stage.code_of(job.kernel))
            self._rig.run([job])
        except errors.Fail as error:
            raise Rejected(str(error)) from None
        except errors.RuntimeException as error:
            try:
                self._rig.run([])
            except errors.RuntimeException:
                culprit = f"{self._template.kind} {self._template.problem}; {candidate}"
                raise errors.Fail(f"The device failed while trying {culprit}. {error}") from None
            raise Rejected(f"it cannot be launched. {error}") from None

    def _job(self, candidate: Any, copy: int) -> Job:
        emitted, sizes = self._kernel_of(candidate), self._stage.first_turn
        pointers = [self._address(self._stage.buffers.locate(x), copy) for x in emitted.pointers]
        blocks, cycles, *values = (
            dims.evaluate(x, sizes) for x in (emitted.blocks, emitted.cycles, *emitted.sizes)
        )
        return Job(emitted.kernel, blocks, pointers + values, cycles)

    def _address(self, buffer: Buffer, copy: int) -> int:
        if buffer in self._outputs:
            return self._outputs[buffer].address
        if buffer.space is not Space.WEIGHT:
            return self._stage.address_of(buffer)
        copies = self._copies.setdefault(buffer, [])
        while len(copies) <= copy:
            copies.append(self._rig.upload(self._stage.weight(buffer)))
        return copies[copy]

    def _kernel_of(self, candidate: Any) -> Emitted:
        if isinstance(emitted := self._emitted[candidate], str):
            raise Rejected(emitted)
        return emitted

    def _stand_in(self, buffer: Buffer, is_reread: bool) -> _Output:
        rig, size = self._rig, self._stage.size_of(buffer)
        before = np.array(rig.reader(self._stage.address_of(buffer), size)()) if is_reread else None
        address = rig.allocate(size)
        return _Output(address, size, rig.reader(address, size), before)

    def _types(self, stored: Value) -> tuple[DType, set[DType]]:
        group, schedule = self._template.group, self._template.schedule
        precisions = {value.dtype for value in (*group.members, *group.anchor.inputs[:1])}
        # TF32 has the mantissa of float16. Attention rounds its weights to it, tile by tile.
        if schedule.use_tf32 and (group.is_template or stored in schedule.rounded_to_tf32):
            precisions.add(DType.FLOAT16)
        return stored.dtype, precisions
