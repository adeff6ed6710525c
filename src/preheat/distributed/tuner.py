"""Autotunes the collectives, or imports a file's choices. Every rank runs it; rank 0 stores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from preheat.compiler.tuning.search import Rejected, search
from preheat.distributed import mscclpp
from preheat.distributed.algorithms import NCCL, Choice, candidates
from preheat.distributed.choices import StoredChoices, TunedChoice
from preheat.distributed.gpu import GpuTransport
from preheat.distributed.trials import open_trials
from preheat.dtypes import DType
from preheat.errors import InvalidArgument
from preheat.plan import CollectiveKind

_MOST_BYTES_CHECKED = 32 << 20
"""Every algorithm cuts a message of this size into pieces, so a larger one would show no more."""


class TuningReport(NamedTuple):
    kind: CollectiveKind
    dtype: DType
    entries: list[TunedChoice]
    notes: list[str]


class CollectiveTuner:
    def __init__(self, transport: GpuTransport) -> None:
        self._transport, self.hardware = transport, transport.hardware
        self._stored = StoredChoices(transport.store, self.hardware)

    def search(self, kind: CollectiveKind, dtype: DType, sizes: Sequence[int]) -> TuningReport:
        """Times the candidates at each size, and stores the winner. NCCL wins a near tie."""
        report = TuningReport(kind, dtype, [], [])
        ours = {size: candidates(kind, size, self.hardware.ranks) for size in sizes}
        # Kernels build much faster together.
        unusable = self._transport.node.prepare([(x, dtype) for y in ours.values() for x in y])
        for reason in dict.fromkeys(unusable.values()):
            report.notes.append(f"Left out some of preheat's kernels: {reason}")
        for size in sizes:
            usable = [x for x in ours[size] if x not in unusable]
            with open_trials(self._transport, kind, dtype, size) as trials:
                outcome = search(trials, usable, favourite=NCCL, safe=NCCL)
            times = (round(1e6 * outcome.seconds.get(x, 0), 3) for x in (outcome.winner, NCCL))
            self._keep(report, TunedChoice(size, outcome.winner, *times))
            for choice, reason in outcome.rejected.items():
                report.notes.append(f"Dropped {choice} at {size} bytes: {reason}")
        return report

    def adopt(
        self,
        profiles: Sequence[mscclpp.FileProfile],
        kinds: Sequence[CollectiveKind],
        dtypes: Sequence[DType],
        source: str,
    ) -> Iterator[TuningReport]:
        """Checks and stores a file's choices. NCCL replaces any that is unknown or wrong."""
        found = {
            (kind, dtype): configs
            for dtype in dtypes
            for kind in kinds
            if (configs := mscclpp.configs_for(profiles, self.hardware, kind, dtype))
        }
        if not found:
            raise InvalidArgument(
                f"{source} has nothing for {', '.join(kinds)} with sku "
                f"{mscclpp.sku_of(self.hardware.device)}, scale {self.hardware.ranks} and topology "
                f"{self.hardware.topology}. It has: {mscclpp.summary(profiles)}."
            )
        unknown = {name for x in profiles for name in x.collectives} - set(CollectiveKind)
        notes = [f"preheat has no collective named {name}." for name in sorted(unknown)]
        for (kind, dtype), configs in found.items():
            yield self._adopt(TuningReport(kind, dtype, [], notes), configs)
            notes = []

    def stored(
        self, kinds: Sequence[CollectiveKind], dtypes: Sequence[DType]
    ) -> dict[DType, dict[CollectiveKind, list[TunedChoice]]]:
        return {x: {kind: self._stored.entries(kind, x) for kind in kinds} for x in dtypes}

    def _adopt(self, report: TuningReport, configs: Sequence[mscclpp.FileEntry]) -> TuningReport:
        kind, dtype = report.kind, report.dtype
        choices = {x: Choice.nearest(kind, x.algorithm, x.blocks, x.threads) for x in configs}
        if missing := dict.fromkeys(x.algorithm for x in configs if choices[x] is None):
            report.notes.append(f"preheat has no {', '.join(missing)}. NCCL takes those sizes.")
        ours = [x for x in choices.values() if x is not None and x != NCCL]
        unusable = self._transport.node.prepare([(x, dtype) for x in ours])
        for config, choice in choices.items():
            kept = NCCL
            if choice is not None and choice != NCCL:
                if problem := unusable.get(choice) or self._rejection(report, choice, config.size):
                    report.notes.append(f"Dropped {choice} at {config.size} bytes: {problem}")
                else:
                    kept = choice
                    if (config.blocks or kept.blocks, config.threads or kept.threads) != kept[1:]:
                        report.notes.append(
                            f"At {config.size} bytes, {kept} is the nearest launch to the file's."
                        )
            self._keep(report, TunedChoice(config.size, kept))
        return report

    def _rejection(self, report: TuningReport, choice: Choice, size: int) -> str | None:
        size = min(size, _MOST_BYTES_CHECKED)
        with open_trials(self._transport, report.kind, report.dtype, size) as trials:
            try:
                trials.check(choice)
            except Rejected as reason:
                return str(reason)
        return None

    def _keep(self, report: TuningReport, entry: TunedChoice) -> None:
        report.entries.append(entry)
        is_keeper = self._transport.world.rank == 0
        if is_keeper and not self._stored.add(report.kind, report.dtype, entry):
            note = "The cache cannot be written, so later runs will not find these choices."
            report.notes.extend({note} - set(report.notes))
