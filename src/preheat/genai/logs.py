"""onnxruntime-genai's log, which is the process's and is off until it is enabled."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from preheat.errors import Misuse, printable_lines

_STYLES = ("ansi_tags", "value_stats", "warning")
_TRACES = (
    "append_next_tokens",
    "generate_next_token",
    "graph_capture",
    "hit_eos",
    "hit_max_length",
    "model_input_values",
    "model_logits",
    "model_output_shapes",
    "model_output_values",
    "ort_lib",
)
"""They dump onnxruntime-genai's own steps, and change no result."""


@dataclass
class _LogSettings:
    is_enabled: bool = False
    sink: Path | Callable[[str], object] | None = None
    """A file or a callback, whichever was set last. Without one, the log is standard error."""


_settings = _LogSettings()


def set_log_options(**options: object) -> None:
    """With `enabled=True`, models report their device and what they compile."""
    known = ("enabled", "filename", *_STYLES, *_TRACES)
    for name, value in options.items():
        if name not in known:
            raise Misuse(f"There is no log option {name!r}. There are: {', '.join(known)}.")
        if not isinstance(value, kind := str if name == "filename" else bool):
            raise Misuse(f"The log option {name} must be a {kind.__name__}, not {value!r}.")
    if "filename" in options:
        _settings.sink = _new_file(str(options["filename"])) if options["filename"] else None
    _settings.is_enabled = bool(options.get("enabled", _settings.is_enabled))
    if traces := [name for name in _TRACES if options.get(name)]:
        write(f"preheat.genai has no trace of {', '.join(traces)}.")


def set_log_callback(callback: Callable[[str], object] | None) -> None:
    """Send each line of the log to `callback`. `None` goes back to standard error."""
    if not (callback is None or callable(callback)):
        raise Misuse(f"The log's callback must be a function or None, not {callback!r}.")
    _settings.sink = callback


def write(message: str) -> None:
    if not _settings.is_enabled:
        return
    line, sink = f"{printable_lines(message)}\n", _settings.sink
    if isinstance(sink, Path):
        with sink.open("a", encoding="utf-8") as file:
            file.write(line)
    else:
        (sink or sys.stderr.write)(line)


def _new_file(name: str) -> Path:
    path = Path(name).absolute()
    try:
        path.write_bytes(b"")
    except OSError as error:
        raise Misuse(f"Cannot write the log to {path}: {error.strerror}.") from None
    return path
