"""Compiling a model for other machines."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from preheat.cache import Shelf
from preheat.dtypes import Array
from preheat.engine.backends import build_for
from preheat.engine.engine import Engine
from preheat.engine.opening import OpenModel
from preheat.engine.rehearsal import Rehearsal
from preheat.options import CompileOptions
from preheat.plan import GpuTarget, Target
from preheat.sources.bundle import BundleWriter


def write_bundle(
    model: OpenModel,
    targets: Sequence[Target],
    calls: Sequence[Mapping[str, Array]],
    options: CompileOptions,
    path: Path,
    release: str,
) -> None:
    """For each target, the plans that the compiler's own guess and each of `calls` need."""
    with _replacing(path) as file, contextlib.closing(BundleWriter(file)) as writer:
        model.write_outline(writer)
        for target in targets:
            own = options if isinstance(target, GpuTarget) else CompileOptions()
            _add_plans(model, target, own, calls, writer)
        source = model.source
        writer.finish(source.graph, source.externals, release, [str(x) for x in targets])


def _add_plans(
    model: OpenModel,
    target: Target,
    options: CompileOptions,
    calls: Sequence[Mapping[str, Array]],
    destination: Shelf,
) -> None:
    build = functools.partial(build_for, target=target, options=options, store=model.store)
    engine = Engine(model, Rehearsal(target, options, model.store, build), destination)
    for feeds in calls:
        engine.warm_up(feeds)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """What was at `path` stays until the new file is complete."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
