"""A GenAI folder, compiled for one device."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping

from preheat import errors
from preheat.api.logs import Log
from preheat.api.provider_options import read_cuda_options
from preheat.cache import Store
from preheat.distributed import Communicator
from preheat.engine import Backend, CpuBackend, CudaBackend
from preheat.genai.config import Config, Description
from preheat.genai.environment import get_current_gpu_device_id
from preheat.genai.generator import Generator
from preheat.genai.network import Network
from preheat.genai.parallel import Team
from preheat.genai.params import GeneratorParams

_GPU_PROVIDERS = {"cuda", "nvtensorrtrtx", "rocm"}
_FAULTS: tuple[type[Exception], ...] = (*errors.ALL, MemoryError)


class Model:
    def __init__(
        self,
        path_or_config: str | os.PathLike[str] | Config,
        *,
        communicator: Communicator | None = None,
    ) -> None:
        """With a communicator, the model is sharded among its ranks, which all make every call."""
        try:
            team = Team.of(communicator)
            with team.loading() if team else contextlib.nullcontext():
                given = path_or_config
                config = given if isinstance(given, Config) else Config(given)
                self._description = Description.of(config)
                backend = _backend_for(config, self._description.threads, team)
                self._network = Network(self._description, backend, team)
            if team:
                team.start(self._network.source, self._network.ordinal)
        except _FAULTS as error:
            # Programs that were written for onnxruntime-genai catch RuntimeError.
            raise errors.Misuse(_with_mend(error)) from None

    @property
    def type(self) -> str:
        return self._description.kind

    @property
    def device_type(self) -> str:
        return "CPU" if self._network.ordinal is None else "CUDA"

    def generate(self, params: GeneratorParams) -> list[list[int]]:
        """The older way to run the whole loop, from `params.input_ids`. Prompts are included."""
        generator = Generator(self, params)
        while not generator.is_done():
            generator.generate_next_token()
        count = generator._options.batch_size * generator._options.num_return_sequences
        return [generator.get_sequence(index).tolist() for index in range(count)]


def _backend_for(config: Config, threads: int, team: Team | None) -> Backend:
    """The provider that the user has named, or else a GPU if one works."""
    log, named = Log.default(), config._providers
    if foreign := [name for name in named if name not in {*_GPU_PROVIDERS, "cpu"}]:
        log.warn(f"Ignoring the provider {foreign[0]!r}: preheat has 'cuda' and 'cpu'.")
    backend: Backend | None = None
    if "cpu" not in named or _GPU_PROVIDERS.intersection(named):
        try:
            backend = _gpu_backend(config._provider_options.get("cuda", {}), team)
        except errors.EPFail as reason:
            if _GPU_PROVIDERS.intersection(named):
                raise errors.EPFail(f"The provider 'cuda' cannot start. {reason}") from None
            log.info(f"The model runs on the CPU. {reason}")
    backend = backend or CpuBackend(threads or (team.threads if team else 0))
    backend.report = log.info
    return backend


def _gpu_backend(options: Mapping[str, str], team: Team | None) -> Backend:
    ordinal = team.group.own_gpu() if team else get_current_gpu_device_id()
    gpu = read_cuda_options({"device_id": ordinal, **options})
    store = Store.open(gpu.cache_folder)
    backend = CudaBackend(gpu.device_id, gpu.compile, gpu.tuning, store, gpu.memory)
    backend.check_compiler()
    return backend


def _with_mend(error: Exception) -> str:
    if isinstance(error, MemoryError) or "out of memory" in str(error):
        mend = "Free some memory, choose a smaller model, or run it on another device."
        return f"There is too little memory for the model's weights. {error} {mend}"
    if isinstance(error, errors.NoSuchFile):
        return f"{error} Download the whole folder again."
    return str(error)
