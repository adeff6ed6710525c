"""Going past one device. See docs/distributed.md."""

from preheat.distributed.communicator import Communicator
from preheat.integrations.ray import Predictor

__all__ = ["Communicator", "Predictor"]
