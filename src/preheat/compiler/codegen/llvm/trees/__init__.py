"""Tree ensembles on the CPU."""

from preheat.compiler.codegen.llvm.trees.template import Trees

__all__ = ["Trees"]
