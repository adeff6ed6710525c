"""Finding the file that a MODEL argument names, on disk or on the Hugging Face Hub."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from preheat.errors import InvalidArgument, InvalidProtobuf, NoSuchFile
from preheat.sources import Source

_ADDRESS = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<path>.+)")


def locate(model: str) -> Path:
    if not model.startswith("hf://"):
        return Path(model)
    address = _ADDRESS.fullmatch(model)
    if address is None:
        raise InvalidArgument(f"Cannot read {model!r}. Write it as hf://OWNER/REPO/PATH.onnx.")
    repo, revision, path = address.groups()
    file = _download(repo, revision, path)
    for location in _external_files(file):
        sibling = posixpath.normpath(posixpath.join(posixpath.dirname(path), location))
        # The reader refuses a location outside the model's folder, and says why.
        if not posixpath.normpath(location).startswith(("/", "../")):
            _download(repo, revision, sibling)
    return file


def _download(repo: str, revision: str | None, path: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(repo, path, revision=revision))
    except Exception as error:  # The client's HTTP, cache and name errors share no base class.
        raise NoSuchFile(f"Cannot download {path!r} from {repo!r}: {error}") from error


def _external_files(model: Path) -> list[str]:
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
