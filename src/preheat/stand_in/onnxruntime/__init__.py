"""preheat, under ONNX Runtime's name."""

import importlib.machinery as _machinery
import sys as _sys

from preheat import *  # noqa: F403
from preheat.stand_in import FOLDER as _FOLDER

from . import capi  # noqa: F401

__version__ = version = "1.32.0"
"""The release whose API this is. Libraries compare it with the least that they need."""
package_name = "onnxruntime"
cuda_version = ""


def get_version_string() -> str:  # type: ignore[no-redef]
    return __version__


def __getattr__(name: str) -> object:
    raise AttributeError(
        f"preheat is standing in for onnxruntime, and has no {name!r}. "
        "See its docs/compatibility.md."
    )


# Tools such as `onnxruntime.quantization` are plain Python, and come from the real package.
if _real := _machinery.PathFinder.find_spec("onnxruntime", [x for x in _sys.path if x != _FOLDER]):
    __path__.extend(_real.submodule_search_locations or ())  # noqa: F405
