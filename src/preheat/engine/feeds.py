"""Checking a call's inputs against what the model declares."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from preheat.dtypes import Array
from preheat.errors import InvalidArgument
from preheat.plan import Declaration, Interface


class MissingInput(InvalidArgument, ValueError):
    """Also a `ValueError`, because that is what ONNX Runtime raises for this one fault."""


def conform(interface: Interface, feeds: Mapping[str, object]) -> dict[str, Array]:
    """The feeds as plain arrays in native byte order, or an error that names the faulty input."""
    declared = {entry.name: entry for entry in (*interface.inputs, *interface.optional_inputs)}
    check_names("input", feeds, declared)
    given = {name: value for name, value in feeds.items() if value is not None}
    if missing := [entry.name for entry in interface.inputs if entry.name not in given]:
        raise MissingInput(f"Required inputs are missing from the feed: {_quoted(missing)}.")
    arrays = {name: _as_array(declared[name], value) for name, value in given.items()}
    for name, array in arrays.items():
        check_shape(declared[name], array.shape)
    return arrays


def check_names(role: str, names: Iterable[str], known: Collection[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise InvalidArgument(
            f"The model has no {role} named {_quoted(unknown)}. "
            f"Its {role}s are: {_quoted(known) or 'none'}."
        )


def check_shape(declared: Declaration, shape: tuple[int, ...]) -> None:
    if declared.shape is None:
        return
    found = f"Input {declared.name!r} has shape {shape}"
    expected = f"the model declares {list(declared.shape)}"
    if len(shape) != len(declared.shape):
        raise InvalidArgument(f"{found}, but its rank must be {len(declared.shape)}: {expected}.")
    for axis, (length, fixed) in enumerate(zip(shape, declared.shape, strict=True)):
        if isinstance(fixed, int) and length != fixed:
            raise InvalidArgument(f"{found}, but axis {axis} must be {fixed}: {expected}.")


def _as_array(declared: Declaration, value: object) -> Array:
    name, dtype = declared.name, declared.dtype
    if isinstance(value, list):
        try:
            return np.array(value, dtype.numpy)
        except (TypeError, ValueError, OverflowError) as error:
            message = f"Input {name!r} is a list that does not make a {dtype} tensor: {error}"
            raise InvalidArgument(message) from None
    if not isinstance(value, np.ndarray | np.generic):
        raise InvalidArgument(
            f"Input {name!r} must be a NumPy array or a list, not {type(value).__name__}."
        )
    if value.dtype.name != dtype.numpy.name:
        raise InvalidArgument(
            f"Input {name!r} has type {value.dtype.name}, but the model declares {dtype}. "
            f"Convert it with .astype({str(dtype)!r})."
        )
    return np.asarray(value, dtype.numpy)


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
