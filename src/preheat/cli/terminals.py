"""The user's side of a chat: one process's terminal, or one that several ranks share."""

from __future__ import annotations

import contextlib
import io
import signal
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import typer

from preheat.errors import InvalidArgument, printable

if TYPE_CHECKING:
    from preheat.distributed.world import World


class Terminal:
    is_seen = True

    def __init__(self) -> None:
        if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict")

    def ask(self) -> str | None:
        """Reads the next question. `None` ends the chat."""
        if is_typed := sys.stdin.isatty():
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401 - it gives `input` editing and history
        try:
            return input("> " if is_typed else "")
        except (EOFError, KeyboardInterrupt):
            return None
        except UnicodeDecodeError as error:
            raise InvalidArgument(f"Standard input is not {error.encoding.upper()} text.") from None

    def show(self, pieces: Iterable[str]) -> bool:
        """Prints an answer as it comes. Returns false if Ctrl-C stopped it."""
        is_whole = True
        try:
            for piece in pieces:
                # The model's text must not steer the terminal.
                self._write("".join(x if x in "\n\t" else printable(x) for x in piece))
        except KeyboardInterrupt:
            is_whole = False
        self._write("\n")
        return is_whole

    def note(self, text: str) -> None:
        if self.is_seen:
            typer.secho(printable(text), dim=True, err=True)

    def _write(self, text: str) -> None:
        if self.is_seen:
            print(text, end="", flush=True)


class SharedTerminal(Terminal):
    """Rank 0 talks to the user. The other ranks receive each question, and print nothing."""

    def __init__(self, world: World) -> None:
        super().__init__()
        self._world, self.is_seen = world, world.rank == 0

    def ask(self) -> str | None:
        question = None
        if self.is_seen:
            if not sys.stdin.isatty():  # mpiexec hides whether someone is typing.
                typer.echo("> ", nl=False, err=True)
            question = super().ask()
        with _held_interrupts(), self._world.patiently():
            return self._world.share(question)[0]

    def show(self, pieces: Iterable[str]) -> bool:
        return super().show(self._until_interrupted(pieces))

    def _until_interrupted(self, pieces: Iterable[str]) -> Iterator[str]:
        """All ranks must stop after the same token, and none in the middle of a collective."""
        with _held_interrupts() as interrupts:
            for piece in pieces:
                yield piece
                if any(self._world.share(bool(interrupts))):
                    raise KeyboardInterrupt


@contextlib.contextmanager
def _held_interrupts() -> Iterator[list[int]]:
    heard: list[int] = []
    usual = signal.signal(signal.SIGINT, lambda number, _: heard.append(number))
    try:
        yield heard
    finally:
        signal.signal(signal.SIGINT, usual)
