"""The control plane: MPI among the ranks, with a timeout on every wait.

Before each step a rank sends all the others a note of what it is about to do. Leaving is such a
step, so a rank that has gone, or that calls something else, is named at once and nothing is left
half sent.
"""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import xxhash

from preheat.distributed.mpi import start_mpi
from preheat.distributed.timeouts import poll
from preheat.errors import InvalidArgument, RuntimeException

_T = TypeVar("_T")

_NOTE_BYTES = 512
_LEAVING, _FAILING = "\x01", "\x02"


class World:
    def __init__(self, comm: Any, timeout: float) -> None:
        """`comm` is one of mpi4py's, or `None` for all the ranks that were started."""
        self._mpi, self.timeout = start_mpi(timeout), timeout
        self.ended: str | None = None
        """Why nothing more can be sent."""
        self.has_given_up = False
        parent = self._mpi.COMM_WORLD if comm is None else comm
        if not isinstance(parent, self._mpi.Intracomm) or not parent:
            raise TypeError(f"Expected an intracommunicator of mpi4py's, not {comm!r}.")
        self.rank: int = parent.Get_rank()
        self.size: int = parent.Get_size()
        self.comm, request = parent.Idup()  # The caller's own messages cannot meet ours.
        if not self._completes([request]):
            raise self.give_up(f"Not every rank made its Communicator within {timeout:g} s.")
        self.hosts = self.share(str(self._mpi.Get_processor_name()))

    @property
    def local_rank(self) -> int:
        return self.hosts[: self.rank].count(self.hosts[self.rank])

    def agree(self, call: str) -> None:
        """A barrier that raises on every rank unless all describe `call` in the same words."""
        notes = self._exchange(call)
        if len(set(notes)) > 1:
            raise _disagreement(notes)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the body raises on this rank, the others raise at their next step, which must come."""
        try:
            yield
        except Exception as error:
            with contextlib.suppress(RuntimeException):
                self._exchange(f"{_FAILING}{described(error)}")
            raise

    @contextlib.contextmanager
    def patiently(self, seconds: float = math.inf) -> Iterator[None]:
        """Raises the timeout to at least `seconds`, where a rank is known to be slow."""
        usual, self.timeout = self.timeout, max(self.timeout, seconds)
        try:
            yield
        finally:
            self.timeout = usual

    def share(self, value: _T) -> list[_T]:
        """All-gathers a value through JSON."""
        text = np.frombuffer(json.dumps(value).encode(), np.uint8)
        notes = self._exchange(f"sharing bytes: {text.size}")
        if not all(note.startswith("sharing bytes: ") for note in notes):
            raise _disagreement(notes)
        sizes = [int(note.rpartition(" ")[2]) for note in notes]
        texts = np.empty(sum(sizes), np.uint8)
        self.finish(self.comm.Iallgatherv(text, (texts, sizes)))
        return [json.loads(x.tobytes()) for x in np.split(texts, np.cumsum(sizes)[:-1])]

    def first(self, problem: str | None) -> str | None:
        """The problem of the lowest rank that has one, on every rank."""
        problems = (f"On rank {rank}, {x}" for rank, x in enumerate(self.share(problem)) if x)
        return next(problems, None)

    def finish(self, request: Any) -> None:
        # MPI makes progress only while it is polled.
        if not self._completes([request], naps=False):
            raise self.give_up(f"A rank stopped in mid-collective for {self.timeout:g} s.")

    def leave(self, how: str) -> bool:
        """Tells the others, at their next step, that this rank leaves. Returns whether all do."""
        with contextlib.suppress(RuntimeException):
            notes = self._swap(_LEAVING + how)
            self._end(_marked(notes, _LEAVING))
            return all(note.startswith(_LEAVING) for note in notes)
        return False

    def give_up(self, cause: str) -> RuntimeException:
        """The error for a rank that does not answer. The job will abort at exit, not hang."""
        from mpi4py.run import set_abort_status

        set_abort_status(1)
        self.ended, self.has_given_up = cause, True
        return RuntimeException(cause)

    def last_words(self) -> str:
        """After a timeout, the message of any rank that is known to have left or failed."""
        slots = [bytearray(_NOTE_BYTES) for _ in range(self.size)]
        for peer, slot in enumerate(slots):
            # A probe may miss what has arrived, until an earlier one has made MPI look.
            if any(self.comm.Iprobe(peer) for _ in range(self.size + 1)):
                self.comm.Recv(slot, peer)
        return _marked(_read(slots), _LEAVING) or _marked(_read(slots), _FAILING)

    def check_open(self) -> None:
        if self._mpi.Is_finalized():
            self.ended = "MPI has been finalised."
        if self.ended is not None:
            raise RuntimeException(f"The Communicator can no longer be used. {self.ended}")

    def _exchange(self, note: str) -> list[str]:
        notes = self._swap(note)
        if gone := _marked(notes, _LEAVING):
            self._end(gone)
        if cause := gone or _marked(notes, _FAILING):
            raise RuntimeException(cause)
        return notes

    def _end(self, cause: str) -> None:
        self.ended = cause
        self.comm.Free()

    def _swap(self, note: str) -> list[str]:
        self.check_open()
        slots = [bytearray(_NOTE_BYTES) for _ in range(self.size)]
        slots[self.rank][:] = _fitted(note).ljust(_NOTE_BYTES, b"\0")
        peers = [peer for peer in range(self.size) if peer != self.rank]
        receives = [self.comm.Irecv(slots[peer], peer) for peer in peers]
        requests = [*receives, *(self.comm.Isend(slots[self.rank], peer) for peer in peers)]
        if not self._completes(requests):
            late = [peer for peer, x in zip(peers, receives, strict=True) if not x.Test()]
            raise self.give_up(
                f"Rank {self.rank} waited {self.timeout:g} s for {named(late or peers)} to join it "
                f"in this call: {note.lstrip(_LEAVING + _FAILING)}. If that is only slow, give a "
                "longer timeout."
            )
        return _read(slots)

    def _completes(self, requests: list[Any], naps: bool = True) -> bool:
        in_time = False
        try:
            in_time = poll(lambda: self._mpi.Request.Testall(requests), self.timeout, naps=naps)
        except BaseException as error:  # Such as Ctrl-C.
            self.give_up(f"A call {described(error)}.")
            raise
        finally:
            if not in_time:
                _UNFINISHED.append((self.comm, requests))
        return in_time


_UNFINISHED: list[object] = []
"""Requests that timed out. They keep alive the buffers that MPI may yet write to."""


def described(error: BaseException) -> str:
    return f"failed with {type(error).__name__}: {str(error).rstrip('.')}"


def named(ranks: Iterable[int]) -> str:
    *most, last = map(str, ranks)
    return f"ranks {', '.join(most)} and {last}" if most else f"rank {last}"


def _disagreement(notes: Sequence[str]) -> InvalidArgument:
    calls = (f"  {named(ranks)}: {note}" for note, ranks in _by_note(notes).items())
    return InvalidArgument(
        "\n".join(["Every rank must make the same call, but they made:", *calls])
    )


def _marked(notes: Sequence[str], mark: str) -> str:
    found = {note[1:]: ranks for note, ranks in _by_note(notes).items() if note.startswith(mark)}
    return " ".join(f"{named(ranks).capitalize()} {what}." for what, ranks in found.items())


def _by_note(notes: Sequence[str]) -> dict[str, list[int]]:
    return {note: [n for n, x in enumerate(notes) if x == note] for note in notes}


def _read(slots: Sequence[bytearray]) -> list[str]:
    return [slot.rstrip(b"\0").decode(errors="ignore") for slot in slots]


def _fitted(note: str) -> bytes:
    """Truncates a note to its slot, with a hash so that different notes still differ."""
    if len(text := note.encode(errors="replace")) <= _NOTE_BYTES:
        return text
    ending = f"... ({xxhash.xxh3_64_hexdigest(text)})".encode()
    return text[: _NOTE_BYTES - len(ending)] + ending
