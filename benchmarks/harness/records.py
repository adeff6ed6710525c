"""What `--json` keeps of a run. Those in docs/measured/ are the published figures."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness.floors import Ceilings, Demand, Floor

DOCS = Path(__file__).parents[2] / "docs"
FORMAT = 1
OURS, DEFAULT, BEST = "preheat", "ort-default", "ort-best"

_TITLES = {"resnet50": "ResNet-50", "bert": "BERT-base"}


@dataclass(frozen=True)
class Case:
    name: str
    sides: Mapping[str, Mapping[str, float]]
    """Each side's measurements, which include `median_ms`."""
    floor: Floor

    @property
    def title(self) -> str:
        model, _, shape = self.name.partition(" ")
        network, _, dtype = model.partition("-")
        if network not in _TITLES:
            return self.name
        return f"{_TITLES[network]} {dtype}, {shape if 'x' in shape else f'batch {shape}'}"

    @property
    def share(self) -> float:
        return self.floor.ms / self.ms(OURS)

    def ms(self, side: str) -> float:
        return self.sides[side]["median_ms"]

    def ratio(self, peer: str) -> float:
        return self.ms(peer) / self.ms(OURS)


@dataclass(frozen=True)
class Record:
    """A run in which nothing failed."""

    device: str
    ceilings: Ceilings
    cases: list[Case]

    @property
    def card(self) -> str:
        """The card's short name, such as H100."""
        return self.device.removeprefix("NVIDIA ").split()[0].rstrip(",")

    @classmethod
    def read(cls, path: Path, peers: Collection[str]) -> Record:
        kept = json.loads(path.read_text())
        if kept.get("format") != FORMAT:
            raise ValueError(f"{path} is not in format {FORMAT}. Run its benchmark again.")
        cases = []
        for name, sides in kept["cases"].items():
            for side in (OURS, *peers):
                if reason := sides.get(side, {"reason": "it was not run"}).get("reason"):
                    raise ValueError(f"In {path}, {name} has no time for {side}: {reason}")
            if (floor := kept["floors"].get(name)) is None:
                raise ValueError(f"In {path}, {name} has no floor.")
            demand = Demand(**floor["demand"])
            cases.append(Case(name, sides, Floor(demand, floor["ms"], floor["bound"])))
        return cls(kept["device"], Ceilings(**kept["ceilings"]), cases)


def write_record(
    path: Path,
    device: str,
    results: Mapping[str, Mapping[str, Any]],
    ceilings: Ceilings | None,
    floors: Mapping[str, Floor],
) -> None:
    """`results` has each case's measurement or failure for each side."""

    def with_share(case: str) -> dict[str, Any]:
        taken = getattr(results[case].get(OURS), "median_ms", None)
        return asdict(floors[case]) | {"share": taken and floors[case].ms / taken}

    kept = {
        "format": FORMAT,
        "device": device,
        "ceilings": ceilings,
        "cases": results,
        "floors": {case: with_share(case) for case in results if case in floors},
    }
    path.write_text(json.dumps(kept, indent=2, default=asdict) + "\n")


def read_published(docs: Path) -> tuple[Record, Record]:
    """The published records of `benchmarks gpu` and `benchmarks language`."""
    gpu, language = (docs / "measured" / name for name in ("gpu.json", "language.json"))
    return Record.read(gpu, [DEFAULT, BEST]), Record.read(language, [BEST])
