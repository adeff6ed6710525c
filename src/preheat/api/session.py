"""`InferenceSession`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from preheat.api.descriptions import ModelMetadata, NodeArg, describe_model, describe_tensor
from preheat.api.examples import Shapes, example_feeds
from preheat.api.provider_options import Options
from preheat.api.providers import Provider, start_provider
from preheat.api.run_options import RunOptions, devices_to_shrink
from preheat.api.session_options import SessionOptions, thread_count
from preheat.dtypes import Array
from preheat.engine.feeds import check_names
from preheat.errors import InvalidArgument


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
        started = start_provider(source, providers, provider_options, threads)
        self._providers, self._backend, self._engine, profile = started
        outputs = self._engine.interface.outputs
        self._output_positions = {output.name: i for i, output in enumerate(outputs)}
        try:
            self.warm_up(profile)
        except InvalidArgument as reason:
            # They only save time, and may name tensors inside the model, which TensorRT allows.
            warnings.warn(f"Ignoring the trt_profile shapes. {reason}", stacklevel=2)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Array]:
        """Compute the named outputs, or all of them, from a NumPy array or list for each input."""
        if run_options is not None:
            return self._run_with(run_options, output_names, input_feed)
        if not output_names:
            return self._engine.run(input_feed)
        if isinstance(output_names, str):
            raise TypeError(f"`output_names` must be a list, such as [{output_names!r}].")
        check_names("output", output_names, self._output_positions)
        outputs = self._engine.run(input_feed)
        return [outputs[self._output_positions[name]] for name in output_names]

    def warm_up(self, shapes: Shapes | Sequence[Shapes]) -> None:
        """Do now whatever would slow the first calls at these shapes.

        Args:
            shapes: For each input its shape, or an array if its values steer the model.
                A list gives several calls. A search, if one is due, uses the first.
        """
        calls: Sequence[Any] = shapes if isinstance(shapes, list | tuple) else [shapes]
        examples = [example_feeds(self._engine.interface, each) for each in calls]
        # When a later shape makes the arena grow, the earlier ones must be prepared again.
        for feeds in (*examples, *examples[:-1]):
            self._engine.warm_up(feeds)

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
        return list(self._providers)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def _run_with(
        self, options: object, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]
    ) -> list[Array]:
        if not isinstance(options, RunOptions):
            raise TypeError(f"`run_options` must be preheat.RunOptions, not {options!r}.")
        devices = devices_to_shrink(options)
        try:
            # Not `self.run`, which a subclass may have wrapped.
            return InferenceSession.run(self, output_names, input_feed)
        finally:
            self._backend.shrink(devices)


def _as_source(model: object) -> Path | bytes:
    if isinstance(model, bytes):
        return model
    if isinstance(model, str | os.PathLike):
        return Path(model)
    raise TypeError(f"A model must be given as a path or as bytes, not {type(model).__name__}.")
