"""The GPU code generator. It writes Triton source; only `worker` imports Triton."""

from preheat.compiler.codegen.triton.builder import build
from preheat.compiler.codegen.triton.templates import template_for

__all__ = ["build", "template_for"]
