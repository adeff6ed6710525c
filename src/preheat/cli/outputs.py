"""Checks on the file that a command is told to write, so that nothing of the user's is lost."""

from __future__ import annotations

import contextlib
from pathlib import Path

from preheat.errors import InvalidArgument
from preheat.sources import external_files


def check_output(output: Path, model: Path | None, *inputs: Path | None) -> None:
    """Refuses a path that cannot be written, or that leads to a file which the command reads."""
    if output.is_dir() or not output.parent.is_dir():
        raise InvalidArgument(f"Cannot write {output}: name a file in a folder that exists.")
    if not output.exists():
        return
    roles = {path: "an input of this command" for path in inputs if path}
    if model:
        roles[model] = "the model itself"
        roles |= {model.parent / x: "the model's external data" for x in external_files(model)}
    for path, role in roles.items():
        if _is_same_file(output, path):
            raise InvalidArgument(f"Cannot write {output}: it is {role}. Choose another name.")


def _is_same_file(output: Path, path: Path) -> bool:
    """Links of either kind are followed. An input that is missing is reported when it is read."""
    with contextlib.suppress(OSError, ValueError):
        return output.samefile(path)
    return False
