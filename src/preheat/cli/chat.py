"""`preheat chat`."""

from __future__ import annotations

import contextlib
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from preheat.api.providers import CPU
from preheat.cli.arguments import Device, DeviceOption
from preheat.cli.display import printable
from preheat.cli.hub import locate_folder
from preheat.errors import Misuse

if TYPE_CHECKING:
    from preheat.genai.conversation import Conversation

_INTERRUPTED = 130


def chat(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A GenAI folder, or hf://OWNER/REPO[/FOLDER].")
    ],
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Answer this, and exit.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest answer.")] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="Sample at this temperature. 0 is greedy.")
    ] = None,
    device: DeviceOption = Device.AUTO,
) -> None:
    """Talk to a language model. Ctrl-C stops an answer, and Ctrl-D ends the chat."""
    from preheat import genai
    from preheat.genai.conversation import Conversation

    on_gpu = device.provider() != CPU
    config = genai.Config(locate_folder(model, on_gpu=on_gpu))
    config.append_provider("cuda" if on_gpu else "cpu")
    tokenizer = genai.Tokenizer(config)
    _note(f"Loading the model on the {'GPU' if on_gpu else 'CPU'}. The first time, it is compiled.")
    conversation = Conversation(genai.Model(config), tokenizer, system, temperature)
    if prompt is not None:
        raise typer.Exit(0 if _answer(conversation, prompt, max_tokens) else _INTERRUPTED)
    while (question := _next_question()) is not None:
        try:
            if question.strip():
                _answer(conversation, question, max_tokens)
        except Misuse as error:  # The conversation is as it was, so a shorter question may do.
            _note(f"Error: {error}")


def _next_question() -> str | None:
    if is_typed := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - it gives `input` editing and history
    try:
        return input("> " if is_typed else "")
    except (EOFError, KeyboardInterrupt):
        return None


def _answer(conversation: Conversation, question: str, max_tokens: int | None) -> bool:
    """False if Ctrl-C stopped it."""
    is_whole = True
    try:
        with contextlib.closing(conversation.reply(question, max_tokens)) as pieces:
            for piece in pieces:
                # The model's text must not steer the terminal.
                print(
                    "".join(x if x in "\n\t" else printable(x) for x in piece), end="", flush=True
                )
    except KeyboardInterrupt:
        is_whole = False
    print(flush=True)
    _note(f"[{conversation.pace}{'' if is_whole else '; stopped'}]")
    if conversation.is_full:
        _note("The model's context is full. Start a new chat.")
    return is_whole


def _note(text: str) -> None:
    typer.secho(printable(text), dim=True, err=True)
