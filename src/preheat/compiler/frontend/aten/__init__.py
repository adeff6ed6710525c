"""The front end for ATen graphs, made of PyTorch's operators. It never imports PyTorch."""

from preheat.compiler.frontend.aten import operators as _operators  # noqa: F401 - registers them
from preheat.compiler.frontend.aten.backward import prune, split
from preheat.compiler.frontend.aten.lowering import SIZES, evaluate, lower
from preheat.compiler.frontend.aten.partition import AtenSegment, cut
from preheat.compiler.frontend.aten.registry import is_view

__all__ = ["SIZES", "AtenSegment", "cut", "evaluate", "is_view", "lower", "prune", "split"]
