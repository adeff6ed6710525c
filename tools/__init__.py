"""Scripts for working on preheat. None is a benchmark, and none is installed."""
