"""`SessionOptions.optimized_model_filepath`."""

from __future__ import annotations

import os
from pathlib import Path

from preheat.cache.replacing import replacing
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
    try:
        with replacing(Path(destination)) as file:  # It may be the model's own file.
            file.write(source.graph.view())
    except OSError as error:
        raise Fail(f"Cannot write the model {destination}: {error.strerror}.") from None
