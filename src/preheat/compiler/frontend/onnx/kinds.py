"""What a value is, as far as that can be told without lowering."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence

import numpy as np

from preheat.dtypes import Array, DType
from preheat.plan import Declaration


class Kind(enum.Flag):
    """Kernels can hold only `NUMBERS`, the plain tensor, which has no flag."""

    NUMBERS = 0
    STRING = enum.auto()
    SEQUENCE = enum.auto()
    OPTIONAL = enum.auto()
    MAP = enum.auto()

    @classmethod
    def declared(cls, declared: Declaration) -> Kind:
        kind = cls.holding(declared.dtype)
        for container in declared.containers:
            kind |= {"seq": cls.SEQUENCE, "optional": cls.OPTIONAL, "map": cls.MAP}[container]
        return kind

    @classmethod
    def holding(cls, dtype: object) -> Kind:
        return cls.STRING if dtype is DType.STRING else cls.NUMBERS

    @classmethod
    def of(cls, array: Array) -> Kind:
        return cls.STRING if array.dtype.hasobject else cls.NUMBERS

    def __str__(self) -> str:
        containers = [flag.name.lower() for flag in self & ~Kind.STRING if flag.name]
        contents = "strings" if self & Kind.STRING else "numbers"
        return f"{' '.join(containers[::-1]) or 'tensor'} of {contents}"


def kind_given(operator: str, takes: Sequence[Kind], attributes: Mapping[str, object]) -> Kind:
    """The kind of a host operator's first output. Any others are numbers."""
    first = takes[0] if takes else Kind.NUMBERS
    match operator.rpartition(".")[2]:
        case "SequenceEmpty":
            return Kind.SEQUENCE | Kind.holding(attributes.get("dtype"))
        case "SequenceConstruct" | "SplitToSequence":
            return Kind.SEQUENCE | first
        case "SequenceAt" | "ConcatFromSequence":
            return first & ~Kind.SEQUENCE
        case "Optional":
            declared = attributes.get("type")
            return Kind.OPTIONAL | (
                Kind.declared(declared) if isinstance(declared, Declaration) else first
            )
        case "OptionalGetElement":
            return first & ~Kind.OPTIONAL
        case "ZipMap":
            return Kind.SEQUENCE | Kind.MAP
        case "DictVectorizer":
            return first & Kind.STRING
        case "CastMap":
            return Kind.STRING if attributes.get("cast_to") == "TO_STRING" else Kind.NUMBERS
        case "Cast":
            return Kind.holding(attributes["to"])
        case "CastLike" | "Where":
            return takes[1]
        case "LabelEncoder" if "classes_strings" not in attributes:
            values = attributes.get("values_tensor")
            spells = "values_strings" in attributes or getattr(values, "dtype", None) == np.dtype(
                "O"
            )
            return Kind.STRING if spells else Kind.NUMBERS
        case "LabelEncoder" | "CategoryMapper":
            return first ^ Kind.STRING
        case name if name in _MEASURES:
            return Kind.NUMBERS
    return first


_MEASURES = {
    "Equal",
    "MurmurHash3",
    "NonZero",
    "OptionalHasElement",
    "RegexFullMatch",
    "SequenceLength",
    "Shape",
    "Size",
    "TfIdfVectorizer",
}
"""Those that give numbers, whatever they take."""
