"""What a model declares about itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from preheat.dtypes import DType


@dataclass(frozen=True)
class Declaration:
    """An input or output. An axis is a length, a name or `None`; an unknown rank has no shape."""

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True)
class Metadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: Mapping[str, str]


@dataclass(frozen=True)
class Interface:
    inputs: tuple[Declaration, ...]
    optional_inputs: tuple[Declaration, ...]
    """Inputs with an initializer, which is their default."""
    outputs: tuple[Declaration, ...]
    metadata: Metadata
