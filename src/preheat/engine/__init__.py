"""Joins the compiler to the runtime: a model's variants, and which of them serves a call.

The compiler is imported only inside the functions that compile, so `import preheat` stays quick.
"""

from preheat.engine.backends import Backend, CpuBackend, GpuBackend
from preheat.engine.engine import Engine
from preheat.engine.opening import OpenModel, Reading

__all__ = ["Backend", "CpuBackend", "Engine", "GpuBackend", "OpenModel", "Reading"]
