"""Results as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

from benchmarks.measure import Measurement
from benchmarks.processes import Failure

Row = Mapping[str, Measurement | Failure]
"""One case's result for each side."""

_OURS = "preheat"
_DETAILS: dict[str, Callable[[Measurement], str]] = {
    "Device MiB": lambda m: f"{m.device_mib:.0f}",
    "Relative L2": lambda m: f"{m.error:.1e}",
    "Start, s": lambda m: f"{m.start_seconds:.1f}",
    "First call, ms": lambda m: f"{m.first_call_ms:.0f}",
}


def render(rows: Mapping[str, Row], sides: Sequence[str]) -> str:
    details = [
        [case, *(" / ".join(_cell(row[s], show) for s in sides) for show in _DETAILS.values())]
        for case, row in rows.items()
    ]
    failures = [
        f"- {case}, {side}: {result.reason}"
        for case, row in rows.items()
        for side, result in row.items()
        if isinstance(result, Failure)
    ]
    sections = [
        _latency_table(rows, sides),
        f"Each cell below is {' / '.join(sides)}.",
        table(["Case", *_DETAILS], details),
        "\n".join(failures),
    ]
    return "\n\n".join(filter(None, sections))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(map(table_row, (header, rule, *rows)))


def table_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _latency_table(rows: Mapping[str, Row], sides: Sequence[str]) -> str:
    peers = [side for side in sides if side != _OURS] if _OURS in sides else []
    header = ["Case", *(f"{side}, ms" for side in sides), *(f"{p} / {_OURS}" for p in peers)]
    lines = [
        [
            case,
            *(_cell(row[side], lambda m: f"{m.median_ms:.3f}") for side in sides),
            *(_mean_speedup([row], peer) for peer in peers),
        ]
        for case, row in rows.items()
    ]
    if peers:
        means = (_mean_speedup(rows.values(), peer) for peer in peers)
        lines.append(["Geometric mean", *[""] * len(sides), *means])
    return table(header, lines)


def _mean_speedup(rows: Iterable[Row], peer: str) -> str:
    """Blank if any case failed: a mean of the survivors would flatter."""
    ratios = []
    for row in rows:
        ours, theirs = row[_OURS], row[peer]
        if isinstance(ours, Failure) or isinstance(theirs, Failure):
            return ""
        ratios.append(theirs.median_ms / ours.median_ms)
    return f"{statistics.geometric_mean(ratios):.2f}"


def _cell(result: Measurement | Failure, show: Callable[[Measurement], str]) -> str:
    return "failed" if isinstance(result, Failure) else show(result)
