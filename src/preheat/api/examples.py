"""Feeds that stand for calls to come, of which only the shapes are known."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from preheat.dtypes import Array
from preheat.engine.feeds import check_names
from preheat.errors import InvalidArgument
from preheat.plan import Declaration, Interface

Shapes: TypeAlias = Mapping[str, Sequence[int] | Array]
"""For each input a shape, or an array where the values matter."""


def example_feeds(interface: Interface, shapes: Shapes) -> dict[str, Array]:
    """An input whose shape the model fixes may be left out."""
    if not isinstance(shapes, Mapping):
        raise InvalidArgument(
            f"Give shapes by input name, such as {{'x': (1, 128)}}, not as {shapes!r}."
        )
    declared = {entry.name: entry for entry in (*interface.inputs, *interface.optional_inputs)}
    check_names("input", shapes, declared)
    fixed = {x.name: _fixed_shape(x) for x in interface.inputs if x.name not in shapes}
    return {name: _example(declared[name], shape) for name, shape in {**fixed, **shapes}.items()}


def _fixed_shape(declared: Declaration) -> Any:
    if declared.shape is None or not all(isinstance(length, int) for length in declared.shape):
        raise InvalidArgument(f"Give a shape for the input {declared.name!r}: it has free axes.")
    return declared.shape


def _example(declared: Declaration, shape: Sequence[int] | Array) -> Array:
    if isinstance(shape, np.ndarray):
        return shape
    # Ones make a full mask and, nearly always, valid indices.
    value = np.array(0 if declared.dtype.is_float else 1, declared.dtype.numpy)
    try:
        return np.broadcast_to(value, tuple(map(operator.index, shape)))
    except (TypeError, ValueError):
        raise InvalidArgument(
            f"The shape for the input {declared.name!r} must be whole numbers that are 0 or more, "
            f"not {shape!r}."
        ) from None
