"""Resolves the paths of external data, and refuses any that escape the model's folder."""

from __future__ import annotations

import os
import stat
from pathlib import Path, PureWindowsPath

from preheat.errors import InvalidGraph

_SHARED_BLOBS_MARKER = ".huggingface-shared-blobs"


def resolve(folder: Path, location: str, model: Path | None) -> Path:
    """The real path of external data. `model` is the model's file, if that lies in `folder`.

    Raises `InvalidGraph` for a place that is not allowed, and `OSError` if nothing is there.
    """
    # A Windows path's anchor covers POSIX roots as well as drives and shares.
    if not location or "\0" in location or PureWindowsPath(location).anchor:
        raise InvalidGraph(f"its data is in {location!r}, which is not a relative path")
    folder = _real(folder)
    path, allowed = _real(folder / location), [folder]
    # A model and its data may both be links into one other folder, unless all models share that.
    if model and not _is_shared_blob(_real(model)):
        allowed.append(_real(model).parent)
    if not (any(map(path.is_relative_to, allowed)) or _is_own_blob(folder, location, path)):
        raise InvalidGraph(f"its data is in {location!r}, which is outside the model's folder")
    _check_file(path, model.stat().st_nlink if model else 1)
    return path


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _is_own_blob(folder: Path, location: str, path: Path) -> bool:
    """Whether `location` is a file of the Hugging Face repository whose snapshot `folder` is in.

    Such a file is a link to `<repository>/blobs/<etag>`. That holds the data, or is in turn a link
    to `<cache>/blobs/<prefix>/<hash>`, where the files of all repositories lie together.
    """
    found = (x for x in folder.parents if x.name == "snapshots" and "--" in x.parent.name)
    if (snapshots := next(found, None)) is None:
        return False
    repository = snapshots.parent
    link = _real((folder / location).parent) / Path(location).name
    if not (link.is_relative_to(snapshots) and link.is_symlink()):
        return False
    blob = link.parent / link.readlink()
    if _real(blob.parent) != repository / "blobs":
        return False
    is_shared = path.parent.parent == repository.parent / "blobs" and _is_shared_blob(path)
    return is_shared or path.parent == repository / "blobs"


def _is_shared_blob(path: Path) -> bool:
    return os.path.lexists(path.parent.parent / _SHARED_BLOBS_MARKER)


def _check_file(path: Path, model_links: int) -> None:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InvalidGraph(f"its data is in {path}, which is not a regular file")
    # A hard link cannot be traced. Installers make them, but then of the model as well.
    if status.st_nlink > max(model_links, 1):
        raise InvalidGraph(
            f"its data is in {path}, a hard link to a file that may be outside the model's "
            "folder. Replace the link with a copy"
        )
