"""What a terminal shows while a model compiles."""

import io
import threading

import pytest

from preheat import InferenceSession
from preheat.compiler import pipeline
from preheat.engine import progress
from tests.support.models import parse_model

NEGATE = parse_model("f (float[n] x) => (float[n] y) { y = Neg(x) }")


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.written = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        self.written.set()
        return super().write(text)

    def screen(self):
        cells, column = {}, 0
        for character in self.getvalue():
            if character == "\b":
                column -= 1
            else:
                cells[column] = character
                column += 1
        return "".join(cells.values()).rstrip(), column


def test_a_slow_compilation_shows_and_leaves_the_line_as_it_was(monkeypatch):
    terminal, finish = Terminal(), pipeline.finish
    terminal.write("Answer:")
    terminal.written.clear()

    def slow_finish(*arguments, **options):
        assert terminal.written.wait(60)
        return finish(*arguments, **options)

    monkeypatch.setattr(progress, "_TICK_SECONDS", 0.01)
    monkeypatch.setattr(pipeline, "finish", slow_finish)
    monkeypatch.setattr("sys.stderr", terminal)
    InferenceSession(NEGATE)
    assert "preheat is compiling" in terminal.getvalue()
    assert terminal.screen() == ("Answer:", 7)


def test_a_quick_compilation_shows_nothing(monkeypatch):
    monkeypatch.setattr(progress, "_TICK_SECONDS", 600)
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    with progress.compile_progress():
        pass
    assert terminal.getvalue() == ""


@pytest.mark.parametrize("stream", [io.StringIO(), None])
def test_no_thread_starts_without_a_terminal(monkeypatch, stream):
    monkeypatch.setattr("sys.stderr", stream)
    before = set(threading.enumerate())
    with progress.compile_progress():
        assert set(threading.enumerate()) <= before
