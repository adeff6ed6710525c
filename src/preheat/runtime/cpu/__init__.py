"""Runs a plan on this machine's processor."""

from preheat.runtime.cpu.host import host_name, host_target
from preheat.runtime.cpu.jit import compile_object
from preheat.runtime.cpu.program import Program

__all__ = ["Program", "compile_object", "host_name", "host_target"]
