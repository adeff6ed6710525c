"""Dummy feeds for warming up or compiling, made from shapes alone."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from preheat.engine.feeds import check_names
from preheat.errors import InvalidArgument
from preheat.plan import Declaration, Interface

Shapes: TypeAlias = Mapping[str, Any]
"""For each input a shape, or an array where the values matter, or a real sequence or map."""


def example_feeds(interface: Interface, shapes: Shapes) -> dict[str, Any]:
    """An input whose shape the model fixes may be left out."""
    if not isinstance(shapes, Mapping):
        raise InvalidArgument(
            f"Give shapes by input name, such as {{'x': (1, 128)}}, not as {shapes!r}."
        )
    declared = {entry.name: entry for entry in interface.all_inputs}
    check_names("input", shapes, declared)
    needed = (x for x in interface.inputs if "optional" not in x.containers)
    fixed = {x.name: _fixed_shape(x) for x in needed if x.name not in shapes}
    return {name: _example(declared[name], shape) for name, shape in {**fixed, **shapes}.items()}


def _fixed_shape(declared: Declaration) -> Any:
    if declared.containers:
        raise InvalidArgument(f"Give a value for the input {declared.name!r}: it is no tensor.")
    if declared.shape is None or not all(isinstance(length, int) for length in declared.shape):
        raise InvalidArgument(f"Give a shape for the input {declared.name!r}: it has free axes.")
    return declared.shape


def _example(declared: Declaration, shape: Any) -> Any:
    if isinstance(shape, np.ndarray) or {"seq", "map"} & set(declared.containers):
        return shape
    # Ones make a full mask and, nearly always, valid indices. A string input reads them as "1".
    value = np.array(0 if declared.dtype.is_float else 1, declared.dtype.numpy)
    try:
        return np.broadcast_to(value, tuple(map(operator.index, shape)))
    except (TypeError, ValueError):
        raise InvalidArgument(
            f"The shape for the input {declared.name!r} must be whole numbers that are 0 or more, "
            f"not {shape!r}."
        ) from None
