"""The hidden input that makes random operators differ from call to call."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from preheat.plan import DRAW

Run: TypeAlias = Callable[..., list[Any]]

_entropy: Callable[[int], bytes] = os.urandom


def set_seed(seed: int) -> None:
    """Make the random operators of the sessions that are created from now on repeatable."""
    global _entropy  # noqa: PLW0603 - ONNX Runtime's seed is the process's too
    _entropy = np.random.default_rng(seed % 2**64).bytes


def with_draws(run: Run) -> Run:
    entropy, calls = int.from_bytes(_entropy(8)) >> 1, itertools.count()

    def drawing(feeds: Mapping[str, Any], *rest: Any) -> list[Any]:
        return run({**feeds, DRAW: np.array([entropy, next(calls)], np.int64)}, *rest)

    return drawing
