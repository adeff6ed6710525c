"""Going past one device. See docs/distributed.md."""

from preheat.distributed.communicator import Communicator

__all__ = ["Communicator"]
