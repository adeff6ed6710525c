"""The CPU code generator. It writes LLVM IR with explicit vectors."""

from preheat.compiler.codegen.llvm.templates import template_for

__all__ = ["template_for"]
