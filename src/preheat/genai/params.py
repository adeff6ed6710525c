"""The settings that a generator is made with."""

from __future__ import annotations

from typing import Any

from preheat.errors import Misuse
from preheat.genai.loading import LoadedModel
from preheat.genai.options import TYPES, SearchOptions


class GeneratorParams:
    def __init__(self, model: LoadedModel) -> None:
        model_config = model._model_config
        # A newer folder may name unknown features, which is harmless while they are off.
        stated = {
            k: x for k, x in model_config.search.items() if x or (k in TYPES and x is not None)
        }
        self._options = SearchOptions().changed(stated)
        self._context_length = model_config.context_length
        self.set_search_options()
        self.input_ids: Any = None
        """The older way to give the prompt. It is read when a generator is made."""

    def set_search_options(self, **options: Any) -> None:
        changed = self._options.changed(options)
        self._options = changed.changed({"max_length": changed.max_length or self._context_length})

    def get_search_options(self) -> dict[str, bool | float]:
        return self._options.reported()

    def set_guidance(self, type: str, data: str, enable_ff_tokens: bool = False) -> None:  # noqa: A002
        if type or data:
            raise Misuse("preheat.genai has no guidance. Constrain the output with set_logits.")

    def set_speculative_options(self, **options: Any) -> None:
        """No effect: speculation changes only how fast the same tokens come."""

    def try_graph_capture_with_max_batch_size(self, max_batch_size: int) -> None:
        """No effect: on a GPU, every step is one CUDA graph."""

    try_use_cuda_graph_with_max_batch_size = try_graph_capture_with_max_batch_size
