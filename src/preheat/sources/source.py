"""One model's files."""

from __future__ import annotations

import os
import stat
from pathlib import Path
from typing import TYPE_CHECKING

from preheat.cache import OpenFile, Span, Store
from preheat.errors import InvalidProtobuf, NoSuchFile
from preheat.options import Overrides
from preheat.sources.contents import Contents, InMemory, OnDisk
from preheat.sources.locations import resolve
from preheat.sources.stamps import file_digest

if TYPE_CHECKING:
    from preheat.sources.bundle import Bundle

LARGE_BYTES = 4 << 20
"""Smaller files are simply held in memory."""
BUNDLE_SUFFIX = ".preheat"
_ZIP = b"PK\x03\x04"


def is_bundle_name(path: Path) -> bool:
    """A bundle holds machine code, so only a caller who asks for one by name may get one."""
    return path.suffix.lower() == BUNDLE_SUFFIX


class Source:
    """Each file is read as it was when first asked for. With no store, all are held in memory."""

    def __init__(
        self, origin: Path | bytes, store: Store | None = None, overrides: Overrides | None = None
    ) -> None:
        self.overrides = overrides or Overrides()
        given = origin if isinstance(origin, Path) else None
        self._path, self._store = given and given.absolute(), store
        self.subject = f"The file {given}" if given else "The data"
        self.bundle: Bundle | None = None
        self.externals: dict[str, Contents] = {}
        """Those that have been asked for, by location."""
        self._opened: dict[Path | str, Contents] = {}
        """By path or member, since any number of locations can spell the same one."""
        try:
            span = _open(origin) if isinstance(origin, Path) else Span(origin, 0, len(origin))
            if span.part(0, min(span.size, len(_ZIP))).read() == _ZIP:
                if not (given and is_bundle_name(given)):
                    raise InvalidProtobuf(
                        f"{self.subject} is not an ONNX model: it is a ZIP archive. If it is a "
                        "bundle, and you trust it as a program, open it from a file whose name "
                        f"ends in {BUNDLE_SUFFIX}."
                    )
                from preheat.sources.bundle import Bundle

                self.bundle = Bundle(span, self.subject)
                self.graph = self._member(self.bundle.graph)
            else:
                self.graph = self._file(span, self._path)
        except OSError as error:
            reason = "it is a directory" if isinstance(error, IsADirectoryError) else error.strerror
            raise NoSuchFile(f"Cannot read the model {given}: {reason}.") from None

    def external(self, location: str) -> Contents:
        """The file that a tensor's data is in. Errors are clauses about that tensor."""
        if location not in self.externals:
            try:
                self.externals[location] = self._external(location)
            except OSError as error:
                path = self._path.parent / location if self._path else location
                raise NoSuchFile(f"cannot read {path}: {error.strerror}") from None
        return self.externals[location]

    @property
    def is_large(self) -> bool:
        return any(isinstance(x, OnDisk) for x in (self.graph, *self.externals.values()))

    def release(self) -> None:
        for contents in (self.graph, *self.externals.values()):
            contents.release()

    def forget(self) -> None:
        for contents in (self.graph, *self.externals.values()):
            contents.forget()

    def _external(self, location: str) -> Contents:
        if location in self.overrides.files:
            return InMemory(self.overrides.files[location])
        if self.bundle:
            if location not in self.bundle.externals:
                raise NoSuchFile(f"its data is in {location!r}, which the bundle does not hold")
            if (name := self.bundle.externals[location]) not in self._opened:
                self._opened[name] = self._member(name)
            return self._opened[name]
        if self._path is None:
            raise NoSuchFile(
                f"its data is in {location!r}, and a model given as bytes has no folder to look "
                "in. Pass the model's path instead"
            )
        if (path := resolve(self._path, location)) not in self._opened:
            self._opened[path] = self._file(_open(path), path)
        return self._opened[path]

    def _file(self, span: Span, path: Path | None) -> Contents:
        if not (store := self._store_for(span)):
            return InMemory(span.read())
        assert path is not None
        assert isinstance(span.source, OpenFile)
        digest = file_digest(span.source, str(path), store)
        return OnDisk(span, digest, lambda: _open(path), str(path), store)

    def _member(self, name: str) -> Contents:
        assert self.bundle is not None
        if found := self.bundle.in_place(name):
            span, digest = found
            if store := self._store_for(span):
                return OnDisk(span, digest, lambda: span, str(self._path), store)
            if (contents := InMemory(span.read())).digest == digest:
                return contents
        return InMemory(self.bundle.read(name))

    def _store_for(self, span: Span) -> Store | None:
        """The store, if this is better kept there than in memory."""
        if span.size < LARGE_BYTES or isinstance(span.source, bytes):
            return None
        # Some exporters write a file for each tensor, and each takes up to two descriptors here.
        held = sum(isinstance(contents, OnDisk) for contents in self._opened.values())
        descriptors = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 512
        return self._store if held < descriptors // 8 else None


def _open(path: Path) -> Span:
    file = OpenFile(path)
    if stat.S_ISREG(file.status().st_mode):
        return file.whole()
    data = file.drain()
    return Span(data, 0, len(data))
