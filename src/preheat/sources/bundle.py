"""Bundles: a model and its plans, in one ZIP archive. docs/bundles.md has the format.

Every release must open the manifest and the model of every earlier one. So every key under
`compiled/` includes `own_digest`, and no release reads what another has put there.
"""

from __future__ import annotations

import contextlib
import errno
import io
import json
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from preheat.cache import BlobStore, Bytes, EntryKind, Span, digest, own_digest, sealed
from preheat.errors import InvalidProtobuf
from preheat.sources.contents import Contents

FORMAT, VERSION = "preheat-bundle", 1
_MANIFEST = "manifest.json"
_LOCAL_HEADER = struct.Struct("<26xHH")
"""A ZIP local file header, of which only the lengths of the name and extra field are read."""
_PIECE_BYTES = 1 << 22
_FREE_BYTES, _MOST_EXPANSION = 64 << 20, 20
"""The limit on ZIP bombs. Weights hardly compress, so a real bundle is far below it."""
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


class Bundle(BlobStore):
    """Reads a bundle: its model's files, and as a `BlobStore` its plans and packed weights."""

    def __init__(self, span: Span, subject: str) -> None:
        self._span, self._subject = span, subject
        with self._reading():
            self._archive = zipfile.ZipFile(_Stream(span))
        self._members = {member.filename: member for member in self._archive.infolist()}
        self._check_limits()
        manifest = self._manifest()
        # This is part of every warm start, which should not pay for importing msgspec.
        match {"external": {}, "release": "unknown", "targets": []} | manifest:
            case {"model": str(graph), "external": dict(files), "targets": list(targets)} as found:
                self.graph = graph
                self.externals = {location: str(name) for location, name in files.items()}
                self.release, self.targets = str(found["release"]), list(map(str, targets))
            case _:
                raise self._damaged(
                    f'its manifest is malformed. In {_MANIFEST}, "model" must be a name, '
                    '"external" an object and "targets" a list'
                )

    def read(self, name: str) -> bytes:
        if name not in self._members:
            raise self._damaged(f"it lacks {name!r}")
        with self._reading():
            return self._unpack(self._members[name])

    def in_place(self, name: str) -> Span | None:
        """A member's byte range in the archive, or `None` if it is compressed."""
        member = self._members.get(name)
        if member is None or member.compress_type != zipfile.ZIP_STORED:
            return None
        with self._reading():
            return self._locate(member)

    def recorded_digest(self, name: str) -> str | None:
        """A member's digest, if it is still as this release's `BundleWriter` left it."""
        known = self.get("plans", _digest_key(self._members[name]))
        return None if known is None else known.decode()

    def check(self, name: str) -> None:
        """Raises `InvalidProtobuf` if a member does not match its CRC."""
        with self._reading(), self._archive.open(self._members[name]) as file:
            while file.read(_PIECE_BYTES):
                pass

    def entry(self, kind: EntryKind, key: str) -> Span:
        if (member := self._members.get(_entry_name(kind, key))) is None:
            raise FileNotFoundError(errno.ENOENT, key)
        if member.compress_type == zipfile.ZIP_STORED:
            return self._locate(member)
        try:
            return Span(data := self._unpack(member), 0, len(data))
        except _DAMAGE as error:
            raise OSError(errno.EIO, str(error)) from None

    def _check_limits(self) -> None:
        members = self._members.values()
        if any(x.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for x in members):
            raise self._refused("it is compressed by a method other than deflate")
        unpacked = sum(x.file_size for x in members)
        if unpacked > _FREE_BYTES + _MOST_EXPANSION * self._span.size:
            raise self._refused(
                f"it would unpack to {unpacked:,} bytes, past the limit of {_MOST_EXPANSION} "
                "times its size. Store its members uncompressed"
            )

    def _refused(self, reason: str) -> InvalidProtobuf:
        return InvalidProtobuf(f"{self._subject} cannot be opened as a bundle: {reason}.")

    def _unpack(self, member: zipfile.ZipInfo) -> bytes:
        """Decompresses at most the declared size. An unbounded `read` would trust a ZIP bomb."""
        with self._archive.open(member) as file:
            return file.read(member.file_size)

    def _locate(self, member: zipfile.ZipInfo) -> Span:
        header = self._span.part(member.header_offset, _LOCAL_HEADER.size).read()
        start = member.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header))
        return self._span.part(start, member.file_size)

    def _manifest(self) -> dict[str, Any]:
        with self._reading():
            text = self.read(_MANIFEST) if _MANIFEST in self._members else b"null"
            manifest = json.loads(text.decode("utf-8-sig"))
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise InvalidProtobuf(
                f"{self._subject} is not an ONNX model: it is a ZIP archive, but not a bundle."
            )
        if manifest.get("version") != VERSION:
            raise InvalidProtobuf(
                f"{self._subject} is a bundle of version {manifest.get('version')!r}, and this "
                f"release reads version {VERSION}. Upgrade preheat."
            )
        return manifest

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise self._damaged(str(error)) from None

    def _damaged(self, detail: str) -> InvalidProtobuf:
        return InvalidProtobuf(
            f"{self._subject} begins like a bundle, but is truncated or damaged: {detail}."
        )


class BundleWriter(BlobStore):
    """Writes a bundle. Unlike a `Store`, it raises if the disk is full."""

    def __init__(self, file: IO[bytes]) -> None:
        self._archive = zipfile.ZipFile(file, "w")
        self._written: set[str] = set()
        self._plans: dict[str, bytes] = {}
        """These are written last, as a later variant changes the list of them."""
        self._lock = threading.Lock()

    def entry(self, kind: EntryKind, key: str) -> Span:
        if (data := self._plans.get(_entry_name(kind, key))) is None:
            raise FileNotFoundError(errno.ENOENT, key)
        return Span(data, 0, len(data))

    def put_pieces(self, kind: EntryKind, key: str, pieces: Iterable[Bytes]) -> bool:
        if kind == "plans":
            self._plans[_entry_name(kind, key)] = b"".join(sealed(key, pieces))
        else:
            self._write(_entry_name(kind, key), sealed(key, pieces))
        return True

    def finish(
        self,
        graph: Contents,
        externals: Mapping[str, Contents],
        release: str,
        targets: Sequence[str],
    ) -> None:
        names = {location: f"external/{number}" for number, location in enumerate(externals)}
        files = {"model.onnx": graph} | {names[x]: contents for x, contents in externals.items()}
        for name, contents in files.items():
            self._write(name, _pieces(contents))
            self.put("plans", _digest_key(self._archive.getinfo(name)), contents.digest.encode())
        for name, data in self._plans.items():
            self._write(name, [data])
        manifest = {"format": FORMAT, "version": VERSION, "model": "model.onnx", "external": names}
        text = json.dumps(manifest | {"release": release, "targets": targets}, indent=2)
        self._write(_MANIFEST, [text.encode()])
        self.close()

    def close(self) -> None:
        self._archive.close()

    def _write(self, name: str, pieces: Iterable[Bytes]) -> None:
        member = zipfile.ZipInfo(name)
        member.external_attr = 0o644 << 16
        with self._lock:
            if name not in self._written:
                self._written.add(name)
                with self._archive.open(member, "w", force_zip64=True) as file:
                    file.writelines(pieces)


class _Stream(io.RawIOBase):
    """A span as a seekable file, for `zipfile`."""

    def __init__(self, span: Span) -> None:
        self._span, self._position = span, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._span.size)[whence]
        self._position = self._span.part(position, 0).start - self._span.start
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._span.size - self._position)
        self._span.part(self._position, count).fill(memoryview(buffer)[:count])
        self._position += count
        return count


def _pieces(contents: Contents) -> Iterator[memoryview]:
    view = contents.view()
    for start in range(0, len(view), _PIECE_BYTES):
        yield view[start : start + _PIECE_BYTES]
        contents.release()


def _entry_name(kind: EntryKind, key: str) -> str:
    return f"compiled/{kind}/{key}"


def _digest_key(member: zipfile.ZipInfo) -> str:
    return digest(own_digest(), "digest", member.filename, member.file_size, member.CRC)
