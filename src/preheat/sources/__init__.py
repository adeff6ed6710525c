"""The bytes that a model comes as: a file and its external data, or a bundle."""

from preheat.sources.source import Source

__all__ = ["Source"]
