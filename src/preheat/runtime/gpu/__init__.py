"""Runs plans on an NVIDIA or AMD GPU, with nothing but the driver."""

from preheat.runtime.gpu.device import GpuDevice
from preheat.runtime.gpu.discovery import Gpu, has_usable_gpu, open_gpu, uses_amd

__all__ = ["Gpu", "GpuDevice", "has_usable_gpu", "open_gpu", "uses_amd"]
