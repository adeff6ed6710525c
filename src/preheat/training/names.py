"""Names for PyTorch's operators and enumerations, so that an ATen graph can be plain data."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch

_MODULES = {"operator": operator, "math": math, "torch": torch}
_ENUMERATIONS = (torch.dtype, torch.layout, torch.memory_format)


class Names:
    """Maps objects to names and back. One with no name gets a number, for this process only."""

    def __init__(self) -> None:
        self.numbered: list[object] = []

    def of(self, thing: object) -> str:
        if isinstance(thing, torch.device):
            return f"device.{thing}"
        if isinstance(thing, (torch._ops.OpOverload, *_ENUMERATIONS)):
            return str(thing)
        own = getattr(thing, "__name__", type(thing).__name__)
        for home, module in _MODULES.items():
            if vars(module).get(own) is thing:
                return f"{home}.{own}"
        self.numbered.append(thing)
        return f"{own}#{len(self.numbered) - 1}"

    def find(self, name: str) -> Any:
        if "#" in name:
            return self.numbered[int(name.rpartition("#")[2])]
        home, *path = name.split(".")
        if home == "device":
            return torch.device(*path)
        return functools.reduce(getattr, path, _MODULES.get(home) or getattr(torch.ops, home))
