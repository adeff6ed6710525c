"""Sequences and optionals."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from preheat.dtypes import Array, DType
from preheat.host.registry import OperandError, defines, require, scalar


@defines("SequenceEmpty")
def empty(*, dtype: DType | None = None) -> list[Array]:
    return []


@defines("SequenceConstruct", shares=True)
def construct(*items: Array) -> list[Array]:
    require(len({x.dtype for x in items}) == 1, "its inputs must share a type")
    return list(items)


@defines("SequenceInsert", shares=True)
def insert(items: list[Array], item: Array, position: Array | None = None) -> list[Array]:
    if items and items[0].dtype != item.dtype:
        raise OperandError(f"it inserts {item.dtype} into a sequence of {items[0].dtype}")
    at = len(items) if position is None else place(_index(position), len(items), len(items))
    return [*items[:at], item, *items[at:]]


@defines("SequenceErase", shares=True)
def erase(items: list[Array], position: Array | None = None) -> list[Array]:
    at = place(-1 if position is None else _index(position), len(items), len(items) - 1)
    return items[:at] + items[at + 1 :]


@defines("SequenceAt", shares=True)
def element(items: list[Array], position: Array) -> Array:
    return items[place(_index(position), len(items), len(items) - 1)]


@defines("SequenceLength")
def length(items: list[Array]) -> Array:
    return np.array(len(items), np.int64)


def _index(position: Array) -> int:
    return int(scalar(position, "the position"))


def place(position: int, count: int, last: int) -> int:
    if not -count <= position <= last:
        raise OperandError(f"position {position} is out of range for a sequence of {count}")
    return position + count if position < 0 else position


@defines("SplitToSequence", shares=True, library_checks=True)
def split(x: Array, lengths: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> Any:
    extent = x.shape[axis := normalize_axis_index(axis, x.ndim)]
    if lengths is not None and lengths.ndim:
        fits = lengths.ndim == 1 and lengths.sum() == extent and (lengths >= 0).all()
        require(fits, f"it cannot split a length of {extent} into {lengths.tolist()}")
        return np.split(x, np.cumsum(lengths), axis)[:-1]
    step = 1 if lengths is None else lengths.item()
    require(step > 0, f"it cannot split into lengths of {step}")
    pieces = np.split(x, range(step, extent, step), axis) if extent else []
    # ONNX would ignore keepdims beside a length. PyTorch and ONNX Runtime do not.
    return pieces if keepdims or step > 1 else [piece.squeeze(axis) for piece in pieces]


@defines("ConcatFromSequence", library_checks=True)
def join(items: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    require(items, "its sequence is empty")
    return np.stack(items, axis) if new_axis else np.concatenate(items, axis)


@defines("Optional", shares=True)
def optional(contents: Any = None, *, type: object = None) -> Any:  # noqa: A002 - ONNX's name
    return contents


@defines("OptionalHasElement")
def has_element(contents: Any = None) -> Array:
    return np.array(contents is not None)


@defines("OptionalGetElement", shares=True, fixed_axes=None)
def get_element(contents: Any) -> Any:
    require(contents is not None, "its optional is empty")
    return contents
