"""The settings that change what the compiler produces."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CompileOptions:
    use_tf32: bool = True
    """Whether float32 products may round their operands to 10 bits of mantissa."""
