"""Runs a plan on an NVIDIA or AMD GPU, with nothing but the driver."""

from preheat.runtime.gpu.allocator import Allocator
from preheat.runtime.gpu.device import Device, has_usable_gpu, open_device, uses_amd
from preheat.runtime.gpu.program import Program

__all__ = ["Allocator", "Device", "Program", "has_usable_gpu", "open_device", "uses_amd"]
