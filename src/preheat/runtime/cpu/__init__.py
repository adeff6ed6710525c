"""Runs plans on this machine's processor."""

from preheat.runtime.cpu.device import CpuDevice
from preheat.runtime.cpu.host import host_name, host_target

__all__ = ["CpuDevice", "host_name", "host_target"]
