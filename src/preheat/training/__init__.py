"""Speeds up PyTorch's training: `model = ORTModule(model)`.

The names below are public, and all else is internal. No other part of preheat imports PyTorch.
"""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        "preheat.training needs PyTorch 2.11 or later. Install preheat with its `train` extra."
    ) from _error

from preheat.training.adam import AdamWMode, FusedAdam
from preheat.training.module import ORTModule
from preheat.training.settings import DebugOptions, LogLevel

__all__ = ["AdamWMode", "DebugOptions", "FusedAdam", "LogLevel", "ORTModule"]
