"""`preheat cache`."""

from __future__ import annotations

from typing import Annotated

import typer

from preheat.cache import KINDS, Store
from preheat.cli.display import format_bytes, say, show_table
from preheat.errors import Fail

app = typer.Typer(help="Show or empty what is kept on disk.", no_args_is_help=True)


@app.command()
def info() -> None:
    """Show where the cache is, and what it holds."""
    store = Store.open()
    sizes = {kind: [entry.size for entry in store.entries(kind)] for kind in KINDS}
    used = sum(map(sum, sizes.values()))
    say(f"{store.folder}: {format_bytes(used)} of at most {format_bytes(store.capacity)}")
    rows = ([kind, str(len(found)), format_bytes(sum(found))] for kind, found in sizes.items())
    show_table(["Store", "Entries", "Size"], rows)


@app.command()
def clear(
    keep_tuning: Annotated[
        bool, typer.Option("--keep-tuning", help="Spare the results of searches.")
    ] = False,
) -> None:
    """Empty the cache. Sessions that are running are not harmed."""
    store = Store.open()
    kinds = [kind for kind in KINDS if not (keep_tuning and kind == "tuning")]
    before = {entry.path for entry in store.entries(*kinds)}
    say(f"Freed {format_bytes(store.clear(*kinds))} in {store.folder}.")
    if left := before & {entry.path for entry in store.entries(*kinds)}:
        raise Fail(f"{len(left)} entries could not be deleted, such as {min(left)}.")
