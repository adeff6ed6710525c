"""The settings that a session passes down."""

import enum
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class CompileOptions:
    use_tf32: bool = True
    """Whether float32 products may round their operands to 10 bits of mantissa."""


class Effort(enum.Enum):
    """How each kernel's configuration is chosen."""

    SAFE = enum.auto()
    """One configuration, whatever the sizes."""
    RULE = enum.auto()
    STORED = enum.auto()
    """What an earlier search found, and otherwise the rule."""
    SEARCH = enum.auto()
    """The same, after a search for the kernels that have no result near the sizes in hand."""
    SEARCH_HERE = enum.auto()
    """Only a result for exactly these sizes spares a kernel the search."""
    SEARCH_AGAIN = enum.auto()
    """No result does."""

    @property
    def searches(self) -> bool:
        return self.value >= Effort.SEARCH.value

    @property
    def uses_results(self) -> bool:
        return self.value >= Effort.STORED.value


@dataclass(frozen=True)
class TuningOptions:
    effort: Effort = Effort.STORED
    seconds: float | None = None
    """How long one search may go on."""
    folder: Path | None = None
    """Where results are kept, if not with the rest of the cache."""


@dataclass(frozen=True)
class MemoryOptions:
    limit: int | None = None
    """The most bytes of device memory for a session's weights and arenas."""
    exact_growth: bool = False
    """Whether an arena grows to just what is needed, and not to twice its size."""
