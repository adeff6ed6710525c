"""The start of a kernel's source: its imports, and a copy of each device function that it calls.

So a kernel's text is all that building it needs, and is its key in the cache.
"""

from __future__ import annotations

import ast
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

IMPORTS = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice
"""
_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*")


class _DeviceFunction(NamedTuple):
    text: str
    uses: frozenset[str]
    """The names in it, its callees among them."""


def prelude_for(body: str, *, is_amd: bool) -> str:
    functions = _read("common") | (_read("amd") if is_amd else {})
    needed: set[str] = set()
    names = set(_NAME.findall(body))
    while new := (names & functions.keys()) - needed:
        needed |= new
        names = {name for caller in new for name in functions[caller].uses}
    return IMPORTS + "".join(f"\n\n{x.text}" for name, x in functions.items() if name in needed)


@cache
def _read(module: str) -> dict[str, _DeviceFunction]:
    """The functions of a file in `device/`, less their docstrings. Importing it needs Triton."""
    text = (Path(__file__).with_name("device") / f"{module}.py").read_text("utf-8")
    functions, lines = {}, text.splitlines(keepends=True)
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef):
            first = node.body[0]
            header = lines[node.decorator_list[0].lineno - 1 : first.lineno - 1]
            start = first.end_lineno if ast.get_docstring(node) else first.lineno - 1
            kept = header + lines[start : node.end_lineno]
            uses = frozenset(x.id for x in ast.walk(node) if isinstance(x, ast.Name))
            functions[node.name] = _DeviceFunction("".join(kept), uses)
    return functions
