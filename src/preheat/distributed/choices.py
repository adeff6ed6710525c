"""The tuned algorithm for each collective, type and size, stored in the tuning cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from preheat.cache import Store, digest
from preheat.cache.tuning import TuningTable
from preheat.cache.tuning_file import TuningResult
from preheat.distributed.algorithms import NCCL, Choice
from preheat.dtypes import DType
from preheat.plan import CollectiveKind

_VERSION = 1
"""To be raised when old results would mislead."""


class Hardware(NamedTuple):
    """All that a result depends on. It is the same on every rank."""

    target: str
    device: str
    ranks: int
    topology: str

    def __str__(self) -> str:
        return f"{self.ranks} x {self.device} ({self.target}; {self.topology})"


class TunedChoice(NamedTuple):
    """The fastest algorithm at one message size, and its time beside NCCL's."""

    size: int
    """The bytes in a rank's source."""
    choice: Choice
    microseconds: float = 0.0
    nccl_microseconds: float = 0.0


def choice_at(entries: Sequence[TunedChoice], size: int) -> Choice:
    """The choice of the largest entry not above `size`, as in MSCCL++, or else the first's.

    But what was fastest at one size says nothing of twice that, so NCCL takes over there.
    """
    if not entries or size >= 2 * entries[-1].size:
        return NCCL
    return next((x for x in reversed(entries) if x.size <= size), entries[0]).choice


class StoredChoices:
    def __init__(self, store: Store, hardware: Hardware) -> None:
        self._table = TuningTable(store, hardware.target, hardware.device)
        self._hardware = hardware

    def entries(self, kind: CollectiveKind, dtype: DType) -> list[TunedChoice]:
        """The stored choices, smallest message first."""
        return [_entry(kind, result) for result in self._table.results(self._key(kind, dtype))]

    def add(self, kind: CollectiveKind, dtype: DType, entry: TunedChoice) -> bool:
        """Stores a choice, and returns whether it reached the disk."""
        table, choice, hardware = self._table, entry.choice, self._hardware
        result = TuningResult(
            table.target,
            table.device,
            self._key(kind, dtype),
            entry.size,
            choice.algorithm.value,
            {"blocks": choice.blocks, "threads": choice.threads},
            f"{kind} of {dtype} among {hardware.ranks} ranks; {hardware.topology}",
            rule_microseconds=entry.nccl_microseconds,
            microseconds=entry.microseconds,
        )
        return table.add(result)

    def _key(self, kind: CollectiveKind, dtype: DType) -> str:
        return digest(_VERSION, kind, str(dtype), self._hardware.ranks, self._hardware.topology)


def _entry(kind: CollectiveKind, result: TuningResult) -> TunedChoice:
    """A stored result as a choice. One from a release with other algorithms becomes NCCL."""
    shape = result.choice.get("blocks"), result.choice.get("threads")
    choice = Choice.nearest(kind, result.algorithm, *shape) or NCCL
    return TunedChoice(result.work, choice, result.microseconds, result.rule_microseconds)
