"""The files that a model is made of."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from preheat.errors import InvalidProtobuf
from preheat.sources import Source


def external_locations(model: Path) -> list[str]:
    """Where the model says that its external data is, relative to its own folder."""
    from preheat.compiler.frontend.onnx.parsing import parse

    try:
        if (source := Source(model)).bundle:
            return []
        proto, _ = parse(source)
    except InvalidProtobuf:
        return []  # The reader reports it.
    entries = (entry for tensor in _tensors(proto) for entry in tensor.external_data)
    return sorted({entry.value for entry in entries if entry.key == "location"})


def _tensors(message: Any) -> Iterator[Any]:
    """Every tensor, including those in attributes, subgraphs and functions."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors(child)
