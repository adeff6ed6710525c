"""Runs plans on this machine's processor."""

from preheat.runtime.cpu.device import CpuDevice
from preheat.runtime.cpu.host import host_name, host_target
from preheat.runtime.cpu.jit import compile_object

__all__ = ["CpuDevice", "compile_object", "host_name", "host_target"]
