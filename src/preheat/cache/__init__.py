"""What is kept on disk between processes. All of it can be rebuilt."""

from preheat.cache.digests import digest
from preheat.cache.kernels import each_stored_kernel, stored_kernels
from preheat.cache.store import KINDS, Kind, Store

__all__ = ["KINDS", "Kind", "Store", "digest", "each_stored_kernel", "stored_kernels"]
