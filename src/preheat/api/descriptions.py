"""`NodeArg` and `ModelMetadata`: what a session reports about its model."""

from __future__ import annotations

from dataclasses import dataclass

from preheat.plan import Declaration, Metadata


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as the model declares it."""

    name: str
    type: str
    """For example `tensor(float)`."""
    shape: list[int | str | None]
    """For each axis its length, its name or `None`. Empty unless it is a tensor of known rank."""


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def describe_tensor(declared: Declaration) -> NodeArg:
    shape = declared.shape if declared.containers in ((), ("optional",)) else None
    return NodeArg(declared.name, declared.onnx_name, list(shape or ()))


def describe_model(metadata: Metadata) -> ModelMetadata:
    return ModelMetadata(
        producer_name=metadata.producer_name,
        graph_name=metadata.graph_name,
        domain=metadata.domain,
        description=metadata.description,
        graph_description=metadata.graph_description,
        version=metadata.version,
        custom_metadata_map=dict(metadata.custom_metadata_map),
    )
