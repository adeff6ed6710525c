"""How far one runtime's result is from another's."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from preheat.dtypes import Array


def distance(got: Any, want: Any) -> float:
    """Relative L2 error, or for strings the share that differ. A type mismatch is infinite."""
    if isinstance(got, np.ndarray) and isinstance(want, np.ndarray):
        return _between_arrays(got, want) if got.shape == want.shape else math.inf
    if isinstance(got, list) and isinstance(want, list) and len(got) == len(want):
        return max(map(distance, got, want), default=0.0)
    if isinstance(got, dict) and isinstance(want, dict) and got.keys() == want.keys():
        return distance(np.array([got[key] for key in want]), np.array(list(want.values())))
    return 0.0 if got is None and want is None else math.inf


def _between_arrays(got: Array, want: Array) -> float:
    """The error over finite elements. NaN and infinity must be in the same places."""
    if got.dtype.kind in "OU" or want.dtype.kind in "OU":
        return np.count_nonzero(got != want) / max(got.size, 1)
    got, want = got.astype(np.float64), want.astype(np.float64)
    finite = np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    error = np.linalg.norm(got[finite] - want[finite]) / (np.linalg.norm(want[finite]) or 1)
    return math.inf if np.isnan(error) else float(error)
