"""Printing. Names come from the model's file, so they are never read as markup or as escapes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from preheat.dtypes import DType
from preheat.errors import printable


def say(line: str = "", style: str = "") -> None:
    Console().print(Text(printable(line), style), soft_wrap=True)


def say_lines(lines: Iterable[str]) -> None:
    """Many lines in no style. Rich would take about a millisecond over each."""
    Console().out("\n".join(map(printable, lines)), highlight=False)


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    columns = (Column(title, overflow="fold") for title in header)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    say()
    Console().print(table)


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def format_value(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"{DType.of(value)} {format_shape(value.shape)}"
    if isinstance(value, list | dict):
        return f"{'sequence' if isinstance(value, list) else 'map'} of {len(value)}"
    return "none"


def format_bytes(count: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"
