"""Shows how far a search has got: as a bar on a terminal, and in the log."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator

_LOG = logging.getLogger("preheat.tuning")


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[str], None]]:
    """Yields a function to call as each kernel's search begins."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    console, finished = Console(stderr=True), itertools.count()
    columns = "Tuning", BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(
        *columns,
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        # A thread that redraws would disturb the timing, and the program's output is its own.
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    with contextlib.nullcontext() if bar.disable else bar:
        task = bar.add_task("", total=total)

        def begin(name: str) -> None:
            done = next(finished)
            _LOG.info("Tuning kernel %d of %d: %s", done + 1, total, name)
            bar.update(task, completed=done, description=name, refresh=True)

        yield begin
