"""Turns a model's file into protobuf, and says what the file is when it is not a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from google.protobuf.message import DecodeError
from onnx import ModelProto

from preheat.compiler.frontend.onnx.lifting import lift_tensors
from preheat.errors import InvalidProtobuf
from preheat.sources import Source


class TensorData(NamedTuple):
    """Where to find the data that the parsed model does not hold."""

    source: Source
    lifted: Mapping[bytes, memoryview]


def parse(source: Source) -> tuple[ModelProto, TensorData]:
    whole = source.graph.view()
    try:
        slim, lifted = lift_tensors(whole)
    except ValueError:  # Protobuf is the judge of that.
        slim, lifted = bytes(whole), {}
    try:
        proto = ModelProto.FromString(slim)
    except DecodeError:
        proto = ModelProto()
    # The opsets follow the graph, so a file cut between two fields lacks them.
    if not proto.HasField("graph") or not proto.opset_import:
        fault = _diagnose(bytes(whole[:256]))
        raise InvalidProtobuf(f"{source.subject} is not an ONNX model: {fault}.")
    return proto, TensorData(source, lifted)


def _diagnose(data: bytes) -> str:
    start = data.lstrip().lower()
    if not data:
        return "it is empty"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Run `git lfs pull` to fetch the model itself"
    if start.startswith((b"<!doctype html", b"<html")):
        return "it is an HTML page. Download the raw file, not the page that shows it"
    if data.startswith(b"\x08"):  # The tag of `ir_version`, which models begin with.
        return "it begins like one, but is truncated or damaged"
    return "it is in some other format"
