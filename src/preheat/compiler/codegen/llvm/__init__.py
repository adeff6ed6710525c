"""The CPU code generator. It writes LLVM IR with explicit vectors."""

from preheat.compiler.codegen.llvm.int8_dot import activation_type

__all__ = ["activation_type"]
