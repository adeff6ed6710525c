"""Saving tuning results, over nothing but an earlier file of their kind."""

from __future__ import annotations

from pathlib import Path

from preheat.cache.replacing import replacing
from preheat.errors import InvalidArgument


def check_destination(path: Path, mark: str) -> None:
    """`mark` is some text near the start of every file of the kind."""
    if not path.parent.is_dir():
        raise InvalidArgument(f"Cannot export to {path}: there is no folder {path.parent}.")
    if path.exists() and not (path.is_file() and _may_replace(path, mark)):
        raise InvalidArgument(f"Cannot export to {path}: it exists, and is not a tuning file.")


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def _may_replace(path: Path, mark: str) -> bool:
    with path.open("rb") as file:
        start = file.read(4096).replace(b"\0", b"")  # UTF-16 has a zero beside each letter.
    return not start or mark.encode() in start
