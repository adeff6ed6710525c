"""Collectives over MPI and NCCL, and Ray's `Predictor`. See docs/distributed.md."""

from preheat.distributed.communicator import Communicator
from preheat.integrations.ray import Predictor

__all__ = ["Communicator", "Predictor"]
