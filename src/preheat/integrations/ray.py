"""Batch inference with Ray Data. Users import `Predictor` from `preheat.distributed`."""

from __future__ import annotations

import io
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from preheat.api.environment import get_version_string
from preheat.api.example_feeds import Shapes, example_feeds
from preheat.api.providers import CPU, Provider, local_gpu_providers
from preheat.api.session import InferenceSession
from preheat.api.session_options import SessionOptions
from preheat.cache import Store
from preheat.engine import OnnxFile
from preheat.engine.bundling import local_targets, target_named, write_bundle
from preheat.engine.feeds import check_names
from preheat.errors import EPFail, InvalidArgument
from preheat.options import CompileOptions
from preheat.sources import TrustedBundle

_FILE = "model.preheat"


@dataclass(frozen=True)
class SharedBundle:
    """A bundle in Ray's object store, which sends it to each machine once."""

    reference: Any
    is_private: bool = False
    """Whether the model was given as bytes, so that its weights must stay off the disk."""


class Predictor:
    """Runs a model on the batches of a Ray dataset. Give the class itself to `map_batches`.

    Args:
        bundle: What `Predictor.compile` returned.
        outputs: The outputs that become columns. By default, all.
        providers: As for a session. By default a GPU if Ray has given the worker one.
        sess_options: By default, a thread for each CPU that Ray has given the worker.
    """

    def __init__(
        self,
        bundle: SharedBundle,
        outputs: Sequence[str] | None = None,
        providers: Sequence[Provider] | None = None,
        sess_options: SessionOptions | None = None,
    ) -> None:
        if not isinstance(bundle, SharedBundle):
            raise TypeError(f"Give what Predictor.compile returns, not {type(bundle).__name__}.")
        if isinstance(outputs, str):
            raise TypeError(f"`outputs` must be a list, such as [{outputs!r}].")
        ray = _running_ray()
        context = ray.get_runtime_context()
        given = context.get_assigned_resources() if context.worker.mode == ray.WORKER_MODE else {}
        if sess_options is None:
            sess_options = SessionOptions()
            sess_options.intra_op_num_threads = max(int(given.get("CPU", 1)), 1)
        providers = providers or [local_gpu_providers()[0] if given.get("GPU") else CPU]
        if bundle.is_private:
            contents = TrustedBundle(ray.get(bundle.reference).data)
            self.session = InferenceSession(contents, sess_options, providers)
        else:
            # From a file a session reads only its own target's weights, and holds nothing else.
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                ray.get(bundle.reference).tofile(path := Path(folder, _FILE))
                self.session = InferenceSession(path, sess_options, providers)
        known = [x.name for x in self.session.get_outputs()]
        self._outputs = list(outputs or known)
        check_names("output", self._outputs, known)
        fed = (*self.session.get_inputs(), *self.session.get_overridable_initializers())
        self._inputs = {x.name for x in fed}

    @staticmethod
    def compile(
        model: str | os.PathLike[str] | bytes,
        *,
        targets: Sequence[str] | None = None,
        shapes: Shapes | Sequence[Shapes] = (),
    ) -> SharedBundle:
        """Compile here, once for all the workers. A bundle is sent as it is.

        Args:
            targets: The workers' devices, such as `["sm_90"]`. By default, this machine's.
            shapes: Calls that must need no compiling, as for `InferenceSession.warm_up`.
        """
        if isinstance(targets, str):
            raise TypeError(f"`targets` must be a list, such as [{targets!r}].")
        ray, origin = _running_ray(), model if isinstance(model, bytes) else Path(model)
        opened = OnnxFile(origin, Store.open())
        if isinstance(origin, Path) and opened.source.bundle and not (targets or shapes):
            return SharedBundle(ray.put(_contents(origin)))
        each = [shapes] if isinstance(shapes, Mapping) else shapes
        calls = [example_feeds(opened.interface, x) for x in each]
        devices = [*map(target_named, dict.fromkeys(targets or ()))] or local_targets()
        if opened.source.is_private:
            buffer = io.BytesIO()
            write_bundle(opened, devices, calls, CompileOptions(), buffer, get_version_string())
            return SharedBundle(ray.put(np.frombuffer(buffer.getvalue(), np.uint8)), True)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = Path(folder, _FILE)
            write_bundle(opened, devices, calls, CompileOptions(), path, get_version_string())
            return SharedBundle(ray.put(_contents(path)))

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The columns that are not inputs of the model, and then its outputs."""
        if not isinstance(batch, Mapping):
            raise TypeError(f"A batch must be a dict, not {type(batch).__name__}: ask for 'numpy'.")
        feeds = {name: column for name, column in batch.items() if name in self._inputs}
        results = dict(zip(self._outputs, self.session.run(self._outputs, feeds), strict=True))
        rows = len(next(iter(batch.values())))
        for name, result in results.items():
            shape = result.shape if isinstance(result, np.ndarray) else (len(result),)
            if shape[:1] != (rows,):
                raise InvalidArgument(
                    f"The output {name!r} has shape {shape}, so it is no column for a batch of "
                    f"{rows} rows. Name the others in `outputs`."
                )
        return {name: x for name, x in batch.items() if name not in feeds} | results


def _contents(bundle: Path) -> Any:
    """The bundle as an array, which Ray shares among a machine's workers. It would copy bytes."""
    return np.asarray(np.memmap(bundle, np.uint8, "r"))


def _running_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise EPFail(
            f"Ray cannot be imported ({error}). Install preheat with its [ray] extra."
        ) from None
    if not ray.is_initialized():
        raise InvalidArgument("Ray is not running. Call ray.init() first.")
    return ray
