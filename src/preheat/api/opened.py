"""The part of a session that opens a model and describes it."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from preheat.api.descriptions import ModelMetadata, NodeArg, describe_model, describe_tensor
from preheat.api.devices import OrtMemoryInfo, memory_of
from preheat.api.example_feeds import Shapes, example_feeds
from preheat.api.logs import VERBOSE, Log
from preheat.api.optimized_model import check_format, save_graph
from preheat.api.provider_options import Options
from preheat.api.providers import Provider, start_provider
from preheat.api.session_options import SessionOptions
from preheat.engine import Backend, Engine
from preheat.errors import InvalidArgument

if TYPE_CHECKING:
    from preheat.api.profiling import Profile

_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
_READ_CONFIG = "ORT_LOAD_CONFIG_FROM_MODEL"
_NOT_PICKLED = {"_backend", "_engine", "_profile", "_profile_writer"}


class Session:
    # Libraries read these, so they are as in ONNX Runtime.
    _model_path: str | None
    _model_bytes: bytes | None
    _sess_options: SessionOptions
    _providers: list[str]
    _provider_options: dict[str, dict[str, str]]

    _origin: Path | bytes
    _backend: Backend
    _engine: Engine
    _input_names: list[str]
    _output_positions: dict[str, int]
    _profile: Profile | None
    _profile_writer: weakref.finalize[[], Session]

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Options] | None = None,
        **kwargs: object,
    ) -> None:
        self._model_path = self._model_bytes = None
        if isinstance(path_or_bytes, bytes):
            self._model_bytes = self._origin = path_or_bytes
        elif isinstance(path_or_bytes, str | os.PathLike):
            self._model_path, self._origin = os.fspath(path_or_bytes), Path(path_or_bytes)
        else:
            kind = type(path_or_bytes).__name__
            raise TypeError(f"A model must be given as a path or as bytes, not {kind}.")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"`sess_options` must be preheat.SessionOptions, not {sess_options!r}.")
        self._sess_options = sess_options or SessionOptions()
        self._open(providers, provider_options)
        reads_config = kwargs.get("read_config_from_model", os.environ.get(_READ_CONFIG))
        metadata = self._engine.interface.metadata.custom_metadata_map
        if str(reads_config) in ("1", "True") and "ort_config" in metadata:
            raise InvalidArgument(
                "preheat does not read options from the model's `ort_config`. Set them on "
                f"SessionOptions, and leave out `read_config_from_model` and {_READ_CONFIG}."
            )
        if isinstance(self._origin, Path):
            self._origin = self._origin.absolute()  # It may be opened again from another folder.
        for keyword in sorted(kwargs.keys() - _KEYWORDS):
            self._log.warn(f"Ignoring the unknown argument {keyword!r}.")

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Options] | None = None,
    ) -> None:
        """Open the model again. If that fails, the session stays as it was."""
        self._open(providers, provider_options)

    def warm_up(self, shapes: Shapes | Sequence[Shapes]) -> None:
        """Do now whatever would slow the first calls at these shapes.

        Args:
            shapes: For each input its shape, or an array if its values steer the model.
                A list gives several calls. A search, if one is due, uses the first.
        """
        _warm_up(self._engine, shapes if isinstance(shapes, list | tuple) else [shapes])

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that every call must feed."""
        return list(map(describe_tensor, self._engine.interface.inputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default, which a call may replace."""
        return list(map(describe_tensor, self._engine.interface.optional_inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(describe_tensor, self._engine.interface.outputs))

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        """Where each input needs no copy."""
        return [memory_of(self._backend.ordinal)] * len(self._engine.interface.inputs)

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [memory_of(self._backend.ordinal)] * len(self._engine.interface.outputs)

    def get_modelmeta(self) -> ModelMetadata:
        return describe_model(self._engine.interface.metadata)

    def get_providers(self) -> list[str]:
        """The provider that runs the model, then the CPU, which ONNX Runtime always lists."""
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: dict(options) for name, options in self._provider_options.items()}

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def end_profiling(self) -> str:
        """Write the profile and give its file's name, or "" if none is being taken."""
        if (profile := self._profile) is None:
            return ""
        profile.write()
        self._profile_writer.detach()
        self._profile, self._is_watched = None, self._log.severity == VERBOSE
        return profile.name

    def get_profiling_start_time_ns(self) -> int:
        return self._profile_start_ns

    def disable_fallback(self) -> None:
        """No effect: a running session never changes its provider."""

    def enable_fallback(self) -> None:
        """No effect: a running session never changes its provider."""

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """No effect: graphs are built and dropped as shapes and addresses come and go."""

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """No effect: the CPU and CUDA providers have none."""

    def get_tuning_results(self) -> list[Any]:
        """Always empty. preheat keeps its own results, which `preheat tune` exports."""
        return []

    def set_tuning_results(self, results: Sequence[Any], *, error_on_invalid: bool = False) -> None:
        """No effect: they describe ONNX Runtime's kernels."""
        if results and error_on_invalid:
            raise InvalidArgument("preheat cannot use ONNX Runtime's tuning results.")

    def __getstate__(self) -> dict[str, Any]:
        """The model's path or bytes, the options, and whatever a subclass has added."""
        if self._backend.stream:
            raise TypeError("A session with a user_compute_stream cannot be pickled.")
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        self._open(list(self._provider_options.items()), None)

    def _open(
        self, providers: Sequence[Provider] | None, provider_options: Sequence[Options] | None
    ) -> None:
        options, start = self._sess_options, time.perf_counter()
        log = Log.default().with_settings(options.logid, options.log_severity_level)
        profile = None
        if options.enable_profiling:
            from preheat.api import profiling

            profile = profiling.Profile(options.profile_file_prefix)
        if options.optimized_model_filepath:
            check_format(options.optimized_model_filepath, options._entries)
        started = start_provider(
            self._origin, providers or options._providers, provider_options, options, log
        )
        try:
            _warm_up(started.engine, started.profile)
        except InvalidArgument as reason:
            # They only save time, and may name tensors inside the model, which TensorRT allows.
            log.warn(f"Ignoring the trt_profile shapes. {reason}")
        if options.optimized_model_filepath:
            save_graph(started.model.file.source, options.optimized_model_filepath)

        self._backend, self._engine, self._log = started.backend, started.engine, log
        self._providers, self._provider_options = list(started.providers), started.providers
        interface = started.engine.interface
        self._input_names = [x.name for x in interface.all_inputs]
        self._output_positions = {output.name: i for i, output in enumerate(interface.outputs)}
        self._profile = profile
        self._profile_start_ns = profile.start_ns if profile else 0
        self._is_watched = bool(profile) or log.severity == VERBOSE
        if profile:
            profile.add_span("session_initialization", start)
            self._profile_writer = weakref.finalize(self, profile.write)
        log.info(f"Ready on {self._providers[0]} after {time.perf_counter() - start:.3f} s.")


def _warm_up(engine: Engine, calls: Sequence[Any]) -> None:
    examples = [example_feeds(engine.interface, each) for each in calls]
    # When a later shape makes the arena grow, the earlier ones must be prepared again.
    for feeds in (*examples, *examples[:-1]):
        engine.warm_up(feeds)
