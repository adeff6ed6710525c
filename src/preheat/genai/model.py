"""A GenAI folder, compiled for one device."""

from __future__ import annotations

import contextlib
import os
import weakref

from preheat import errors
from preheat.api.profiling import Profile
from preheat.distributed import Communicator
from preheat.genai.config import Config, Description
from preheat.genai.generator import Generator
from preheat.genai.network import Network
from preheat.genai.params import GeneratorParams
from preheat.genai.providers import backend_for
from preheat.genai.tensor_parallel import TensorParallel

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
            team = TensorParallel.of(communicator)
            with team.loading() if team else contextlib.nullcontext():
                given = path_or_config
                config = given if isinstance(given, Config) else Config(given)
                self._description = Description.of(config)
                backend = backend_for(config, self._description, team)
                self._network = Network(self._description, backend, team)
            self._profile = _start_profile(self, team)
            if team:
                team.start(self._network.digest, self._network.ordinal)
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


def _start_profile(model: Model, team: TensorParallel | None) -> Profile | None:
    """As in onnxruntime-genai, the option is the file's prefix, and the model's end writes it."""
    if not (prefix := model._description.session.get("enable_profiling")):
        return None
    profile = Profile(f"{prefix}_rank{team.group.rank}" if team else str(prefix))
    weakref.finalize(model._network, profile.write)  # Its generators hold that too.
    return profile


def _with_mend(error: Exception) -> str:
    if isinstance(error, MemoryError) or "out of memory" in str(error):
        mend = "Free some memory, choose a smaller model, or run it on another device."
        return f"There is too little memory for the model's weights. {error} {mend}"
    if isinstance(error, errors.NoSuchFile):
        return f"{error} Download the whole folder again."
    return str(error)
