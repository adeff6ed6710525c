"""Turns a path or bytes into protobuf, and says what the file is when it is not a model."""

from __future__ import annotations

from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto

from preheat.errors import InvalidProtobuf, NoSuchFile


def parse(source: Path | bytes) -> ModelProto:
    data = _read_file(source) if isinstance(source, Path) else source
    try:
        proto = ModelProto.FromString(data)
    except DecodeError:
        proto = ModelProto()
    # The opsets follow the graph, so a file cut between two fields lacks them.
    if not proto.HasField("graph") or not proto.opset_import:
        subject = f"The file {source}" if isinstance(source, Path) else "The data"
        raise InvalidProtobuf(f"{subject} is not an ONNX model: {_diagnose(data)}.")
    return proto


def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        reason = "it is a directory" if isinstance(error, IsADirectoryError) else error.strerror
        raise NoSuchFile(f"Cannot read the model {path}: {reason}.") from None


def _diagnose(data: bytes) -> str:
    start = data[:256].lstrip().lower()
    if not data:
        return "it is empty"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Run `git lfs pull` to fetch the model itself"
    if start.startswith((b"<!doctype html", b"<html")):
        return "it is an HTML page. Download the raw file, not the page that shows it"
    if data.startswith(b"\x08"):  # The tag of `ir_version`, which models begin with.
        return "it begins like one, but is truncated or damaged"
    return "it is in some other format"
