"""What the compiler knows about the device that it compiles for."""

from __future__ import annotations

from dataclasses import dataclass

from preheat.errors import InvalidArgument

# Architecture: KiB of shared memory for one block, and multiprocessors on a typical card.
_TYPICAL = {
    80: (163, 108),
    86: (99, 72),
    89: (99, 58),
    90: (227, 132),
    100: (227, 148),
    120: (99, 84),
}
OLDEST_ARCH = min(_TYPICAL)


@dataclass(frozen=True)
class Target:
    arch: int
    """The compute capability: 90 for sm_90."""
    shared_bytes: int
    processors: int

    @classmethod
    def named(cls, name: str) -> Target:
        """A typical card of the architecture, for compiling where there is none."""
        for arch, (shared_kib, processors) in _TYPICAL.items():
            if name == f"sm_{arch}":
                return cls(arch, shared_kib * 1024, processors)
        known = ", ".join(f"sm_{arch}" for arch in _TYPICAL)
        raise InvalidArgument(f"Unknown target {name!r}. Choose one of {known}.")

    def __str__(self) -> str:
        return f"sm_{self.arch}"

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel may start before the one ahead of it has finished."""
        return self.arch >= 90
