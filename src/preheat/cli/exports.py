"""Writes tuning files, and overwrites nothing but an earlier tuning file."""

from __future__ import annotations

from pathlib import Path

from preheat.cache.atomic_write import replacing
from preheat.cli.outputs import check_output
from preheat.errors import InvalidArgument


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode("utf-8"))


def check_export(path: Path, mark: str, model: Path | None, *inputs: Path | None) -> None:
    """Refuses to overwrite a file unless `mark`, near its start, shows it to be an export."""
    check_output(path, model, *inputs)
    if path.exists() and not (path.is_file() and _may_replace(path, mark)):
        raise InvalidArgument(f"Cannot export to {path}: it exists, and is not a tuning file.")


def _may_replace(path: Path, mark: str) -> bool:
    with path.open("rb") as file:
        start = file.read(4096)
    return not start or mark.encode() in start
