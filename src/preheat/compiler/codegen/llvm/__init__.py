"""The CPU code generator. It writes LLVM IR with explicit vectors."""

from preheat.compiler.codegen.llvm.byte_dots import activation_type
from preheat.compiler.codegen.llvm.templates import template_for

__all__ = ["activation_type", "template_for"]
