"""`SessionOptions.optimized_model_filepath`."""

from __future__ import annotations

import os
from pathlib import Path

from preheat.errors import Fail, InvalidArgument
from preheat.options import Overrides
from preheat.sources import Source


def save_graph(source: Source, destination: str | os.PathLike[str]) -> None:
    """What preheat optimises is no longer ONNX, so callers get back the graph that they gave."""
    if source.externals or source.overrides.identity != Overrides().identity:
        raise InvalidArgument(
            "`optimized_model_filepath` is not supported for a model with external data or "
            "overrides. Leave it out: compiled models are cached, and `preheat build` saves one."
        )
    path = Path(destination)
    partial = path.with_name(f".{path.name}.{os.getpid()}")  # It may be the model's own file.
    try:
        partial.write_bytes(source.graph.view())
        partial.replace(path)
    except OSError as error:
        raise Fail(f"Cannot write the model {path}: {error.strerror}.") from None
    finally:
        partial.unlink(missing_ok=True)
