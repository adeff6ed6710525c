"""`InferenceSession`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from preheat.api.descriptions import ModelMetadata, NodeArg, describe_model, describe_tensor
from preheat.api.providers import CPU, Options, Provider, start_provider
from preheat.api.session_options import SessionOptions, thread_count
from preheat.dtypes import Array
from preheat.engine import Engine
from preheat.engine.feeds import check_names


class InferenceSession:
    """An ONNX model, compiled for one device. Any number of threads may call `run` at once.

    Args:
        path_or_bytes: The model's file, or its contents.
        sess_options: Its `intra_op_num_threads` limits the threads of a call on the CPU.
        providers: Names, or (name, options) pairs, in order of preference. The default is the CPU.
        provider_options: The options for each of `providers`, if those are only names.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Options] | None = None,
    ) -> None:
        source = _as_source(path_or_bytes)
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"`sess_options` must be preheat.SessionOptions, not {sess_options!r}.")
        self._sess_options = sess_options or SessionOptions()
        threads = thread_count(self._sess_options)
        self._provider, backend = start_provider(providers, provider_options, threads)
        self._engine = Engine(source, backend)
        outputs = self._engine.interface.outputs
        self._output_positions = {output.name: i for i, output in enumerate(outputs)}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: None = None,
    ) -> list[Array]:
        """Compute the named outputs, or all of them, from a NumPy array or list for each input."""
        if run_options is not None:
            raise TypeError("preheat has no run options: `run_options` must be None.")
        if not output_names:
            return self._engine.run(input_feed)
        if isinstance(output_names, str):
            raise TypeError(f"`output_names` must be a list, such as [{output_names!r}].")
        check_names("output", output_names, self._output_positions)
        outputs = self._engine.run(input_feed)
        return [outputs[self._output_positions[name]] for name in output_names]

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that every call must feed."""
        return list(map(describe_tensor, self._engine.interface.inputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default, which a call may replace."""
        return list(map(describe_tensor, self._engine.interface.optional_inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(describe_tensor, self._engine.interface.outputs))

    def get_modelmeta(self) -> ModelMetadata:
        return describe_model(self._engine.interface.metadata)

    def get_providers(self) -> list[str]:
        """The provider that runs the model, then the CPU, which ONNX Runtime always lists."""
        return list(dict.fromkeys((self._provider, CPU)))

    def get_session_options(self) -> SessionOptions:
        return self._sess_options


def _as_source(model: object) -> Path | bytes:
    if isinstance(model, bytes):
        return model
    if isinstance(model, str | os.PathLike):
        return Path(model)
    raise TypeError(f"A model must be given as a path or as bytes, not {type(model).__name__}.")
