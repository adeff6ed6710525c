"""The `preheat` command. Each subcommand has a file of its own."""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence

import typer

from preheat import errors
from preheat.cli import (
    bench,
    build,
    cache,
    chat,
    doctor,
    explain,
    run,
    tune,
    tune_collectives,
    verify,
)
from preheat.cli import exec as exec_

app = typer.Typer(
    help="Run ONNX models faster, by compiling them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(run.run)
app.command("exec", context_settings=exec_.SETTINGS)(exec_.exec_script)
app.command()(chat.chat)
app.command()(bench.bench)
app.command()(explain.explain)
app.command()(verify.verify)
app.command()(tune.tune)
app.command()(tune_collectives.tune_collectives)
app.command()(build.build)
app.command()(doctor.doctor)
app.add_typer(cache.app, name="cache")

_USER_ERRORS: tuple[type[Exception], ...] = (*errors.ALL, OSError, MemoryError)


def main(arguments: Sequence[str] | None = None) -> None:
    """Always exits. What the user can put right is one message, with no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every locale has µ, or a model's names.
    try:
        app(arguments, prog_name="preheat")
    except _USER_ERRORS as error:
        sys.exit(errors.printable_lines(f"Error: {error}"))
