"""What a user chose for one model, and what happens when compiling it fails."""

from __future__ import annotations

import contextlib
import enum
import logging
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

from preheat.errors import Fail

_LOG = logging.getLogger("preheat.training")


class LogLevel(enum.IntEnum):
    VERBOSE = 0
    DEVINFO = 1
    INFO = 2
    WARNING = 3
    ERROR = 4
    FATAL = 5


@dataclass(frozen=True)
class DebugOptions:
    """ONNX Runtime's debug options. No ONNX graph is ever made, so there is none to save."""

    log_level: LogLevel = LogLevel.WARNING
    save_onnx: bool = False
    onnx_prefix: str = ""


class CompileFailure(Fail):
    """A graph could not be compiled. Nothing has run, so PyTorch can still do the work."""


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    try:
        yield
    except CompileFailure:
        raise
    except Exception as error:
        raise CompileFailure(f"{type(error).__name__}: {str(error).strip()}") from error


@dataclass
class Settings:
    strict: bool = False
    tune: bool = False
    log_level: LogLevel = LogLevel.WARNING
    failures: list[str] = field(default_factory=list)

    def inform(self, news: str) -> None:
        _LOG.log(logging.WARNING if self.log_level <= LogLevel.INFO else logging.INFO, news)

    def fall_back(self, failure: CompileFailure) -> None:
        """Raise the failure if strict, and otherwise record it. Only the first gives a warning."""
        if self.strict or "FALLBACK_DISABLE" in os.environ.get("ORTMODULE_FALLBACK_POLICY", ""):
            raise failure
        self.failures.append(cause := str(failure).partition("\n")[0])
        if len(self.failures) == 1 and self.log_level <= LogLevel.WARNING:
            warnings.warn(
                f"preheat could not compile this model, so PyTorch runs it. {cause} "
                "(With strict=True this is an error, with a traceback.)",
                stacklevel=2,
            )
