"""The IR as text: a line for each value, in SSA form.

A primitive prints as its name and attributes, so a new one needs nothing here.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from preheat.compiler.ir.primitives import Constant, Elementwise
from preheat.compiler.ir.value import Value, uniform


def name_values(values: Iterable[Value]) -> dict[Value, str]:
    return {value: f"%{number}" for number, value in enumerate(values)}


def format_value(value: Value, names: Mapping[Value, str]) -> str:
    """Such as `%2: float32[s0] = reduce(%1, op=max, axes=[1])`."""
    op = value.op
    if isinstance(op, Elementwise):
        name, attributes = _text(op.op), []
    elif isinstance(op, Constant) and (number := uniform(value)) is not None:
        name, attributes = "constant", [f"{number:.9g}" if value.dtype.is_float else str(number)]
    else:
        name, attributes = _snake_case(type(op).__name__), _attributes(op)
    arguments = ", ".join([*(names[x] for x in value.inputs), *attributes])
    return f"{names[value]}: {value.dtype}{_text(value.shape)} = {name}({arguments})"


def _attributes(op: Any) -> list[str]:
    """The fields that its `repr` would show, unless they have their defaults."""
    pairs = ((field, getattr(op, field.name)) for field in fields(op) if field.repr)
    return [f"{field.name}={_text(x)}" for field, x in pairs if repr(x) != repr(field.default)]


def _text(attribute: object) -> str:
    match attribute:
        case enum.Enum():
            return attribute.name.lower()
        case tuple():
            return f"[{', '.join(map(_text, attribute))}]"
        case str():
            return repr(attribute)
    return str(attribute)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
