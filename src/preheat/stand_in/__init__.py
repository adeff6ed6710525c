"""Makes `import onnxruntime` give preheat.

This folder holds a package of that name, so whatever passes on the module search path, as
`multiprocessing` does, passes on the replacement too.
"""

import importlib
import os
import sys
import warnings

FOLDER = os.path.dirname(__file__)  # noqa: PTH120 - the search path holds text


def replace_onnxruntime() -> None:
    """Make every later `import onnxruntime` give preheat, whether or not it is installed.

    Likewise `import onnxruntime_genai` gives `preheat.genai`.
    """
    sys.path[:] = FOLDER, *(entry for entry in sys.path if entry != FOLDER)
    for package in ("onnxruntime", "onnxruntime_genai"):
        loaded = sys.modules.get(package)
        if str(getattr(loaded, "__file__", "")).startswith(FOLDER):
            continue
        if loaded is not None:
            warnings.warn(
                f"{package} has been imported already, and the modules that hold it will go on "
                "using it. Call replace_onnxruntime() before importing them.",
                stacklevel=2,
            )
        for name in [x for x in sys.modules if x.partition(".")[0] == package]:
            del sys.modules[name]
    importlib.import_module("onnxruntime")
