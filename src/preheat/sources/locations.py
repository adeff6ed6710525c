"""Finds the files that a model refers to, without trusting where it points."""

from __future__ import annotations

import os
import stat
from pathlib import Path, PureWindowsPath

from preheat.errors import InvalidGraph


def resolve(model: Path, location: str) -> Path:
    """Raises `InvalidGraph` for a place that is not allowed, and `OSError` if nothing is there."""
    # A Windows path's anchor covers POSIX roots as well as drives and shares.
    if not location or "\0" in location or PureWindowsPath(location).anchor:
        raise InvalidGraph(f"its data is in {location!r}, which is not a relative path")
    path = _real(model.parent / location)
    # In a model hub's cache, the model and its data are both links into one other folder.
    if not any(map(path.is_relative_to, (_real(model.parent), _real(model).parent))):
        raise InvalidGraph(f"its data is in {location!r}, which is outside the model's folder")
    _check_file(model, path)
    return path


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _check_file(model: Path, path: Path) -> None:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InvalidGraph(f"its data is in {path}, which is not a regular file")
    # A hard link cannot be traced. Installers make them, but then of the model as well.
    if status.st_nlink > max(model.stat().st_nlink, 1):
        raise InvalidGraph(
            f"its data is in {path}, a hard link to a file that may be outside the model's "
            "folder. Replace the link with a copy"
        )
