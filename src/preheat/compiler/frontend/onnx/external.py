"""Reads tensors that are stored beside the model, without trusting where the model points."""

from __future__ import annotations

import os
import stat
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

import numpy as np

from preheat.dtypes import Array
from preheat.errors import InvalidGraph, NoSuchFile

_KEYS = frozenset({"location", "offset", "length", "checksum"})


def read_external(model: Path | None, entries: Mapping[str, str], size: int) -> Array:
    """The `size` bytes that a tensor's `external_data` entries point to."""
    if unknown := entries.keys() - _KEYS:
        raise InvalidGraph(f"its external data has the unknown key {min(unknown)!r}")
    offset, length = _count(entries, "offset"), _count(entries, "length")
    if length not in (0, size):
        raise InvalidGraph(f"its external data has length {length}, but its shape needs {size}")
    location = entries.get("location", "")
    if model is None:
        raise NoSuchFile(
            f"its data is in {location!r}, and a model given as bytes has no folder to look in. "
            "Pass the model's path instead"
        )
    try:
        path = _resolve(model, location)
        if offset + size > (available := _checked_size(model, path)):
            raise InvalidGraph(f"it needs {offset + size} bytes of {path}, which has {available}")
        data = np.fromfile(path, np.uint8, count=size, offset=offset)
    except OSError as error:
        raise NoSuchFile(f"cannot read {model.parent / location}: {error.strerror}") from None
    if data.size != size:
        raise InvalidGraph(f"{path} shrank while it was being read")
    return data


def _count(entries: Mapping[str, str], key: str) -> int:
    text = entries.get(key, "0")
    if not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise InvalidGraph(f"the {key} of its external data is {text!r}, not a number of bytes")
    return int(text)


def _resolve(model: Path, location: str) -> Path:
    # A Windows path's anchor covers POSIX roots as well as drives and shares.
    if not location or "\0" in location or PureWindowsPath(location).anchor:
        raise InvalidGraph(f"its data is in {location!r}, which is not a relative path")
    path = _real(model.parent / location)
    # In a model hub's cache, the model and its data are both links into one other folder.
    if not any(map(path.is_relative_to, (_real(model.parent), _real(model).parent))):
        raise InvalidGraph(f"its data is in {location!r}, which is outside the model's folder")
    return path


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _checked_size(model: Path, path: Path) -> int:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InvalidGraph(f"its data is in {path}, which is not a regular file")
    # A hard link cannot be traced. Installers make them, but then of the model as well.
    if status.st_nlink > max(model.stat().st_nlink, 1):
        raise InvalidGraph(
            f"its data is in {path}, a hard link to a file that may be outside the model's "
            "folder. Replace the link with a copy"
        )
    return status.st_size
