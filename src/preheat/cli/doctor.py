"""`preheat doctor`."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from preheat.cli.arguments import DeviceChoice
from preheat.cli.display import format_bytes, say

if TYPE_CHECKING:
    from preheat.cli.diagnostics import Diagnosis


def doctor(
    device: Annotated[
        DeviceChoice, typer.Option(help="cuda makes it an error to have no working GPU.")
    ] = DeviceChoice.AUTO,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check this machine, run a small model on each device, and say how to mend what is wrong."""
    from preheat.cli.diagnostics import examine

    report = examine(
        cpu=device is not DeviceChoice.CUDA,
        gpu=device is not DeviceChoice.CPU,
        needs_gpu=device is DeviceChoice.CUDA,
    )
    if as_json:
        print(json.dumps({"version": 1, "ok": report.is_healthy} | asdict(report), indent=2))
    else:
        _show(report)
    raise typer.Exit(0 if report.is_healthy else 1)


def _show(report: Diagnosis) -> None:
    say(f"preheat {report.preheat}, {report.system}")
    say(f"Packages: {', '.join(map(' '.join, report.packages.items()))}")
    say(f"Driver: {report.driver or 'none in use'}")
    say(f"Memory: {format_bytes(report.memory_bytes)} free")
    say(f"Cache: {_listed(report.cache) or 'unknown'}")
    for device in report.devices:
        say()
        verdict = "works" if device.works else "does not work"
        say(
            f"{device.provider} {device.device_id}: {device.name} ({device.target}) {verdict}",
            "bold",
        )
        say(f"  {_listed(device.supports)}")
    for problem in report.problems:
        say()
        label, style = ("Error", "red") if problem.is_fatal else ("Warning", "yellow")
        say(f"{label}: {' '.join(problem.what.split())}", style)
        say(f"  Try: {problem.remedy}")


def _listed(facts: dict[str, object]) -> str:
    return "; ".join(_fact(name, value) for name, value in facts.items())


def _fact(name: str, value: object) -> str:
    match value:
        case bool() | None | []:
            value = "yes" if value else "no"
        case int() if name.endswith("_bytes"):
            name, value = name.removesuffix("_bytes"), format_bytes(value)
        case list():
            value = ", ".join(value)
    return f"{name.replace('_', ' ')} {value}"
