"""How a loaded plan serves many threads, on any device."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, Protocol, TypeVar

from preheat.runtime.buffers import Request


class Lane(Protocol):
    """All the memory that one call at a time needs."""

    def run(
        self, feeds: Mapping[str, Any], sizes: Mapping[str, int], request: Request | None
    ) -> list[Any]: ...

    def warm_up(self, sizes: Mapping[str, int]) -> None: ...


OwnLane = TypeVar("OwnLane", bound=Lane)


class LanePool(ABC, Generic[OwnLane]):
    """Calls from several threads run at once, each in a lane of its own. No call takes a lock."""

    def __init__(self) -> None:
        self._idle: list[OwnLane] = []

    def run(
        self, feeds: Mapping[str, Any], sizes: Mapping[str, int], request: Request | None = None
    ) -> list[Any]:
        """All outputs, as fresh arrays or in what the request allocated.

        Only with a request may a feed be a `DeviceArray`.
        """
        lane = self._take_lane()
        try:
            return lane.run(feeds, sizes, request)
        finally:
            self._idle.append(lane)

    def warm_up(self, sizes: Mapping[str, int]) -> None:
        lane = self._take_lane()
        try:
            lane.warm_up(sizes)
        finally:
            self._idle.append(lane)

    def shrink(self) -> None:
        """Give up the lanes that no call is using."""
        for _ in range(len(self._idle)):
            with contextlib.suppress(IndexError):  # A call may have taken it since.
                self._close_lane(self._idle.pop())

    def _take_lane(self) -> OwnLane:
        try:
            return self._idle.pop()
        except IndexError:
            return self._open_lane()

    @abstractmethod
    def _open_lane(self) -> OwnLane: ...

    def _close_lane(self, lane: OwnLane) -> None:
        """Free what would not go with the object."""
