"""`RunOptions`."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from preheat.errors import Fail, InvalidArgument

_SHRINKAGE = "memory.enable_memory_arena_shrinkage"


@dataclass(slots=True, kw_only=True)
class RunOptions:
    """The settings of a call. Any number of calls may share them."""

    terminate: bool = False
    """Set it from another thread, and the calls that have these options raise `Fail`."""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"RunOptions has no configuration entry {key!r}.")
        return self._entries[key]


def check_not_terminated(options: RunOptions) -> None:
    if options.terminate:
        # Callers look for ONNX Runtime's words.
        raise Fail("Exiting due to terminate flag being set to true.")


def devices_to_shrink(options: RunOptions) -> list[str]:
    """The devices whose arenas are to be freed after the call, each written like `gpu:0`."""
    text, devices = str(options._entries.get(_SHRINKAGE, "")), []
    for part in filter(None, map(str.strip, text.split(";"))):
        if not (match := re.fullmatch(r"(cpu|gpu)(?::(\d+))?", part)):
            raise InvalidArgument(f"{_SHRINKAGE} is {text!r}. Write it like 'cpu:0;gpu:0'.")
        devices.append(f"{match[1]}:{int(match[2] or 0)}")
    return devices
