"""Named arrays in .npz files."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from preheat.cache.atomic_write import replacing
from preheat.dtypes import Array
from preheat.errors import InvalidArgument


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                for name in archive.namelist()
            }
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidArgument(f"{str(path)!r} is not an .npz file of arrays: {error}") from None


def write_arrays(path: Path, values: Mapping[str, object]) -> None:
    """Like `np.savez`, which cannot store an array named `file`."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in (x for item in values.items() for x in _flattened(*item)):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    """A sequence's items are `name/0` and so on. Maps give `name/key`, with a row for each map."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = {key: [entries[key] for entries in value] for key in value[0]}
    if isinstance(value, dict):
        yield from ((f"{name}/{key}", np.array(column)) for key, column in value.items())
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from _flattened(f"{name}/{position}", item)
    elif value is not None:
        # The format has neither objects nor bfloat16, which float32 holds exactly.
        stored = {"object": str, "bfloat16": np.float32}.get(value.dtype.name, value.dtype)
        yield name, value.astype(stored, copy=False)
