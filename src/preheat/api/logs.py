"""Messages, filtered by ONNX Runtime's severities."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from preheat.errors import Misuse, printable_lines

VERBOSE, INFO, WARNING, _FATAL = 0, 1, 2, 4


@dataclass
class _Default:
    severity: int = WARNING
    callback: Callable[[int, str, str, str, str], object] | None = None


_default = _Default()


def set_default_logger_severity(severity: int) -> None:
    """The least that is reported: 0 verbose, 1 info, 2 warning, 3 error or 4 fatal."""
    _default.severity = _checked(severity)


def set_default_logger_verbosity(verbosity: int) -> None:
    """There is one level of verbose messages, so this has no effect."""


def set_default_logger_callback(
    callback: Callable[[int, str, str, str, str], object] | None, severity: int = WARNING
) -> None:
    """Send messages to `callback(severity, category, logid, code_location, message)`."""
    _checked(severity)
    _default.callback = callback
    if callback is not None:
        _default.severity = severity


class Log(NamedTuple):
    name: str
    severity: int

    @classmethod
    def default(cls) -> Log:
        return cls("", _default.severity)

    def with_settings(self, name: str, severity: int) -> Log:
        """A log with another name and severity. A severity of -1 keeps this one's."""
        return Log(name or self.name, self.severity if severity == -1 else _checked(severity))

    def info(self, message: str) -> None:
        self.write(INFO, message)

    def warn(self, message: str) -> None:
        self.write(WARNING, message)

    def write(self, severity: int, message: str) -> None:
        if severity < self.severity:
            return
        message = printable_lines(message)
        if _default.callback:
            _default.callback(severity, "preheat", self.name, "", message)
        elif severity >= WARNING:
            warnings.warn(message, stacklevel=_depth_of_caller())
        else:
            print(f"[{'VI'[severity]}:preheat:{self.name}] {message}", file=sys.stderr)


def _checked(severity: int) -> int:
    if severity not in range(_FATAL + 1):
        raise Misuse(f"A logging severity must be from 0 (verbose) to 4 (fatal), not {severity!r}.")
    return severity


def _depth_of_caller() -> int:
    """The `stacklevel` that makes a warning point at the user's line."""
    frame, depth = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("preheat."):
        frame, depth = frame.f_back, depth + 1
    return depth
