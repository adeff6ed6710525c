"""Tensor-parallel generation: each rank holds a shard of the decoder and of its KV cache."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from preheat import machine
from preheat.cache import digest
from preheat.distributed import Communicator
from preheat.distributed.process_group import ProcessGroup
from preheat.dtypes import Array
from preheat.engine import Backend
from preheat.errors import Misuse
from preheat.genai.config import ModelConfig
from preheat.genai.options import SearchOptions


class TensorParallel:
    """Every rank runs the same program on the same tokens, and gets the same logits."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group, self._world = group, group.world
        self.threads = self._share_of_cores()

    @classmethod
    def of(cls, communicator: Communicator | None) -> TensorParallel | None:
        if not isinstance(communicator, Communicator | None):
            raise TypeError(f"Expected a preheat.distributed.Communicator, not {communicator!r}.")
        return cls(communicator._group) if communicator and communicator.size > 1 else None

    def own_shard(self, model_config: ModelConfig, backend: Backend) -> ModelConfig:
        """The model's configuration, with only this rank's KV heads."""
        io, ranks = model_config.io, self.group.size
        if io.kv_heads % ranks:
            counts = [n for n in range(1, io.kv_heads + 1) if io.kv_heads % n == 0]
            raise Misuse(
                f"The model's key and value heads, of which it has {io.kv_heads}, cannot be "
                f"shared equally among {ranks} ranks. The counts of ranks that work are: "
                f"{', '.join(map(str, counts))}."
            )
        if backend.tuning.effort.searches:
            raise Misuse("A sharded model cannot search for kernels. Turn tuning off for it.")
        return replace(model_config, io=replace(io, kv_heads=io.kv_heads // ranks))

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Makes all ranks fail if one does. It has no timeout, as some may have to compile."""
        with self._world.patiently():
            with self._world.together():
                yield
            self.group.agree("the end of loading")

    def start(self, model_digest: str, ordinal: int | None) -> None:
        """Checks that all ranks have the same model and kind of device, and opens the transport."""
        device = "the CPU" if ordinal is None else "a GPU"
        self.group.agree(f"the model {model_digest} on {device}")
        # A broken transport should fail now, and not at the first token.
        self.group.transport(ordinal)

    def with_one_seed(self, options: SearchOptions) -> SearchOptions:
        """Gives every rank rank 0's random seed, so that all sample the same tokens."""
        if options.random_seed != -1 or not options.samples:
            return options
        seeds = self._world.share(int(np.random.default_rng().integers(2**31)))
        return options.changed({"random_seed": seeds[0]})

    def check_same_run(self, tokens: Array, start: int, chunk: int) -> None:
        """Raises unless all ranks are about to run the same tokens, which all-reduce assumes."""
        rows, count = tokens.shape
        self.group.agree(
            f"the model's run over {rows} x {count} tokens with the digest "
            f"{digest(tokens.tobytes())[:8]}, from position {start}, in chunks of {chunk}"
        )

    def _share_of_cores(self) -> int:
        """This rank's thread count: the cores, divided among the ranks whose affinity overlaps."""
        own = machine.affinity()
        hosts, everyones = self._world.hosts, self._world.share(sorted(own))
        rivals = sum(
            host == hosts[self.group.rank] and not own.isdisjoint(cores)
            for host, cores in zip(hosts, everyones, strict=True)
        )
        return max(machine.physical_cores() // rivals, 1)
