"""Rewrite the headline figures and the chart from the records in docs/measured/.

A page marks each place for a figure as `<!--NAME-->...<!--/-->`.
"""

from __future__ import annotations

import argparse
import re
import statistics
import sys
from collections.abc import Mapping
from pathlib import Path

from benchmarks.harness.records import BEST, DEFAULT, DOCS, OURS, Record, read_published
from benchmarks.harness.report import floor_table, table
from tools.chart import CHART, draw

_PLACE = re.compile(r"<!--([\w.]+)-->.*?<!--/-->", re.DOTALL)
_PEERS = (DEFAULT, BEST)


def rewritten_pages(docs: Path) -> dict[Path, str]:
    figures = _figures(*read_published(docs))
    pages = docs.parent / "README.md", docs / "performance.md"
    return {page: _filled(page, figures) for page in pages}


def _filled(page: Path, figures: Mapping[str, str]) -> str:
    def fill(place: re.Match[str]) -> str:
        if (name := place[1]) not in figures:
            raise ValueError(f"{page} asks for {name!r}, which is not one of {list(figures)}.")
        is_table = "\n" in figures[name]
        margin = "\n\n" * is_table
        return f"<!--{name}-->{margin}{figures[name]}{margin}<!--/-->"

    return _PLACE.sub(fill, page.read_text())


def _figures(gpu: Record, language: Record) -> dict[str, str]:
    token, prompt = language.cases
    rows = [(case.title, case.floor, case.ms(OURS)) for case in (*gpu.cases, *language.cases)]
    return {
        "gpu.card": gpu.card,
        "gpu.table": _latency_table(gpu),
        "gpu.default": f"{_mean_ratio(gpu, DEFAULT):.1f}",
        "gpu.best": f"{_mean_ratio(gpu, BEST):.1f}",
        "gpu.ceilings": str(gpu.ceilings),
        "language.card": language.card,
        "language.table": _language_table(language),
        "language.decoding": f"{token.ratio(BEST):.1f}",
        "language.prefill": f"{prompt.ratio(BEST):.1f}",
        "language.error": f"{token.sides[OURS]['error']:.1e}".replace("e-0", "e-"),
        "floors.table": floor_table(rows),
    }


def _latency_table(record: Record) -> str:
    sides = OURS, *_PEERS
    header = ["Case", OURS, "ORT default", "ORT best", "Ratio to default", "Ratio to best"]
    rows = [
        [
            case.title,
            *(f"{case.ms(side):.3f}" for side in sides),
            *(f"{case.ratio(peer):.2f}" for peer in _PEERS),
            " / ".join(f"{case.sides[side]['device_mib']:.0f}" for side in sides),
        ]
        for case in record.cases
    ]
    means = (f"**{_mean_ratio(record, peer):.2f}**" for peer in _PEERS)
    rows.append(["Geometric mean", "", "", "", *means, ""])
    return table([*header, "Device MiB: preheat / default / best"], rows)


def _language_table(record: Record) -> str:
    rows = [
        [x.title, *(f"{n:.2f}" for n in (x.ms(OURS), x.ms(BEST), x.ratio(BEST)))]
        for x in record.cases
    ]
    return table(["Case", "preheat, ms", "ORT, ms", "Ratio"], rows)


def _mean_ratio(record: Record, peer: str) -> float:
    return statistics.geometric_mean(case.ratio(peer) for case in record.cases)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.publish", description=__doc__)
    parser.add_argument("--docs", type=Path, default=DOCS, metavar="DIR")
    docs = parser.parse_args().docs
    try:
        files = rewritten_pages(docs) | {docs / CHART: draw(read_published(docs))}
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    for path, text in files.items():
        path.write_text(text)


if __name__ == "__main__":
    main()
