"""Finding the file or folder that a MODEL argument names, on disk or on the Hugging Face Hub."""

from __future__ import annotations

import contextlib
import glob
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from preheat.errors import InvalidArgument, InvalidProtobuf, NoSuchFile
from preheat.sources import Source

_ADDRESS = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<path>.+)")
_FOLDER_ADDRESS = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?(?P<path>/.*)?")
_FOREIGN = {"npu", "openvino", "qnn", "ryzenai", "vitisai"}
"""In the name of a variant whose graph only that hardware's own runtime can read."""
_NEVER_NEEDED = (".gguf", ".py", ".safetensors")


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


def locate_folder(model: str, *, on_gpu: bool) -> Path:
    """A GenAI folder. Of a repository's variants, only the one that suits is downloaded."""
    if not model.startswith("hf://"):
        return Path(model)
    import huggingface_hub

    from preheat.genai.folder import CONFIG

    if (address := _FOLDER_ADDRESS.fullmatch(model)) is None:
        raise InvalidArgument(f"Cannot read {model!r}. Write it as hf://OWNER/REPO[/FOLDER].")
    repo, revision, within = (
        address["repo"],
        address["revision"],
        (address["path"] or "").strip("/"),
    )
    files = _list_files(repo, revision)
    variants = [posixpath.dirname(x) for x in files if posixpath.basename(x) == CONFIG]
    if not (fitting := [x for x in variants if not within or f"{x}/".startswith(f"{within}/")]):
        others = f"These do: {', '.join(x or '/' for x in variants)}." if variants else ""
        raise NoSuchFile(f"No folder of {model} holds a {CONFIG}. {others}".strip())
    chosen = (
        within if within and within in fitting else max(fitting, key=lambda x: _merit(x, on_gpu))
    )
    own = [x for x in files if posixpath.dirname(x) == chosen and not x.endswith(_NEVER_NEEDED)]
    try:
        patterns = list(map(glob.escape, own))
        root = huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=patterns)
    except Exception as error:
        raise NoSuchFile(f"Cannot download {chosen or '/'!r} from {repo!r}: {error}") from error
    return Path(root, chosen)


def _list_files(repo: str, revision: str | None) -> list[str]:
    """Without a network, those that have been downloaded before."""
    import huggingface_hub

    try:
        return sorted(huggingface_hub.list_repo_files(repo, revision=revision))
    except Exception as error:
        with contextlib.suppress(OSError, ValueError):
            root = huggingface_hub.snapshot_download(repo, revision=revision, local_files_only=True)
            found = (path for path in Path(root).rglob("*") if path.is_file())
            return sorted(path.relative_to(root).as_posix() for path in found)
        raise NoSuchFile(f"Cannot list the files of {repo!r}: {error}") from error


def _merit(variant: str, on_gpu: bool) -> tuple[bool, ...]:
    """By its name: first one that can run, then one that was built for the device, then 4 bits."""
    words = set(re.split(r"[^a-z0-9]+", variant.lower()))
    suits = words & ({"cuda", "gpu"} if on_gpu else {"cpu"})
    return (
        not words & _FOREIGN,
        bool(suits),
        not words & {"directml", "dml", "webgpu"},
        "int4" in words,
    )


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
