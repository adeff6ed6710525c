"""Results as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

from benchmarks.harness.floors import Floor
from benchmarks.harness.measure import Measurement
from benchmarks.harness.processes import Failure
from benchmarks.harness.records import OURS

Row = Mapping[str, Measurement | Failure]
"""One case's result for each side."""

_DETAILS: dict[str, Callable[[Measurement], str]] = {
    "Device MiB": lambda m: f"{m.device_mib:.0f}",
    "Relative L2": lambda m: f"{m.error:.1e}",
    "Start, s": lambda m: f"{m.start_seconds:.1f}",
    "First call, ms": lambda m: f"{m.first_call_ms:.0f}",
}


def render(rows: Mapping[str, Row], sides: Sequence[str], floors: Mapping[str, Floor]) -> str:
    timed = [
        (case, floor, ours.median_ms)
        for case, floor in floors.items()
        if isinstance(ours := rows[case].get(OURS), Measurement)
    ]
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
        floor_table(timed) if timed else "",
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


def floor_table(cases: Iterable[tuple[str, Floor, float]]) -> str:
    """Each case comes with its floor and preheat's time in ms."""
    header = ["Case", "GFLOP", "Memory, MB", "Bus, MB", "Bound by", "Floor, ms", "preheat, ms"]
    rows = [
        [
            case,
            f"{sum(floor.demand.operations.values()) / 1e9:.1f}",
            f"{floor.demand.memory_bytes / 1e6:.0f}",
            f"{floor.demand.bus_bytes / 1e6:.1f}",
            floor.bound,
            f"{floor.ms:.3f}",
            f"{taken:.3f}",
            f"{floor.ms / taken:.0%}",
        ]
        for case, floor, taken in cases
    ]
    return table([*header, "Share"], rows)


def _latency_table(rows: Mapping[str, Row], sides: Sequence[str]) -> str:
    peers = [side for side in sides if side != OURS] if OURS in sides else []
    header = ["Case", *(f"{side}, ms" for side in sides), *(f"{p} / {OURS}" for p in peers)]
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
        ours, theirs = row[OURS], row[peer]
        if isinstance(ours, Failure) or isinstance(theirs, Failure):
            return ""
        ratios.append(theirs.median_ms / ours.median_ms)
    return f"{statistics.geometric_mean(ratios):.2f}"


def _cell(result: Measurement | Failure, show: Callable[[Measurement], str]) -> str:
    return "failed" if isinstance(result, Failure) else show(result)
