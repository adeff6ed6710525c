"""All that some kernels may depend on, as a key and as a copy that holds nothing else.

One walk makes both: whatever goes into the copy goes into the key. Weights, names and the rest of
the graph go into neither, and the copy has a `Withheld` in their place. So code that is written
from the copy suits every excerpt with that key, whatever the template chose to look at.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any, NoReturn, TypeVar

import numpy as np

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Value
from preheat.compiler.schedule.group import Group
from preheat.compiler.schedule.layout import Layout
from preheat.compiler.schedule.schedule import Schedule
from preheat.dtypes import DType

T = TypeVar("T")
_PLAIN = (int, float, str, Enum, dims.Atom, dims.Expr, np.generic, type(None))
_EXACT = frozenset([int, str, DType, ir.Op, dims.Expr, dims.Symbol, dims.Index, dims.Compound])
"""Two of these that compare equal are alike in every way."""
_NAMES = ("name", "site", "identity")
"""Fields that only tell one input, node or constant from another."""


class Unknowable(Exception):
    """Something was needed that an excerpt leaves out."""


class Withheld:
    """It can be passed on, but not looked into. Any attributes that it is given are known."""

    def __init__(self, **known: object) -> None:
        vars(self).update(known)

    def _refuse(self, *_: object) -> NoReturn:
        raise Unknowable

    __getattr__ = __iter__ = __eq__ = __bool__ = __repr__ = _refuse
    __hash__ = object.__hash__


class _Array(Withheld):
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]


class _Table(Withheld):
    """It answers for the excerpt's own values and groups, but cannot be listed."""

    entries: dict[object, object]

    def __contains__(self, key: object) -> bool:
        return key in self.entries

    def __getitem__(self, key: object) -> object:
        return self.entries[key]

    def get(self, key: object, default: object = None) -> object:
        return self.entries.get(key, default)


class Excerpt:
    def __init__(self, schedule: Schedule, groups: Sequence[Group]) -> None:
        self._tokens: list[object] = []
        self._numbers: dict[Hashable, int] = {}
        self._originals: list[object] = []
        self._copies: list[object] = []

        members = dict.fromkeys(x for group in groups for x in group.members)
        self._loaded = {read.value for group in groups for read in group.reads} - members.keys()
        values = list(ir.walk(members, lambda x: () if x in self._loaded else x.inputs))
        self._own = dict.fromkeys([*values, *groups])
        self._copy(values)  # In this order, so that the recursion is shallow.
        self.groups: list[Group] = self._copy(list(groups))
        self.schedule = self._copy_tables(schedule)
        self.key: Hashable = tuple(self._tokens)

    def translate(self, x: T, twin: Excerpt) -> T:
        """`x`, with the originals of an equal excerpt wherever it has this one's copies."""

        def translated(part: Any) -> Any:
            if (number := self._copy_numbers.get(id(part))) is not None:
                return twin._originals[number]
            if isinstance(part, _PLAIN):
                return part
            if isinstance(part, tuple | list | set | frozenset):
                return _like(part, [*map(translated, part)])
            if not is_dataclass(part) or isinstance(part, type):
                raise Unknowable
            return replace(
                part, **{f.name: translated(getattr(part, f.name)) for f in fields(part)}
            )

        result: T = translated(x)
        return result

    @cached_property
    def _copy_numbers(self) -> dict[int, int]:
        return {id(copy): number for number, copy in enumerate(self._copies)}

    def _copy(self, x: Any) -> Any:
        kind = type(x)
        if kind is Value:
            return self._copy_once(x, id(x))
        if kind in _EXACT or (kind is tuple and _EXACT.issuperset(map(type, x))):
            self._tokens.append(x)
            return x
        if isinstance(x, _PLAIN):
            self._tokens.append((kind, repr(x)))  # 0.0 is neither -0.0 nor False.
            return x
        if isinstance(x, tuple | list):
            self._tokens.append((kind, len(x)))
            return _like(x, [*map(self._copy, x)])
        if isinstance(x, dict):
            self._tokens.append(kind)
            return dict(self._copy(list(x.items())))
        if isinstance(x, np.ndarray) and x.size == 1:
            self._tokens.append((x.dtype, x.shape, x.tobytes()))
            return x
        if is_dataclass(x) and "__eq__" in vars(kind):
            return self._copy_fields(x)
        return self._copy_once(x, id(x))

    def _copy_once(self, x: object, identity: Hashable) -> Any:
        """What is one thing in the original is one thing in the copy."""
        if identity not in self._numbers:
            if isinstance(x, Value):
                copy = self._copy_value(x)
            elif isinstance(x, np.ndarray):
                self._tokens.append((x.dtype, x.shape))
                copy = _Array(dtype=x.dtype, shape=x.shape, ndim=x.ndim, size=x.size)
            else:
                copy = self._copy_fields(x) if is_dataclass(x) else Withheld()
            self._numbers[identity] = len(self._copies)
            self._originals.append(x)
            self._copies.append(copy)
        self._tokens.append((Withheld, self._numbers[identity]))
        return self._copies[self._numbers[identity]]

    def _copy_fields(self, x: Any) -> Any:
        self._tokens.append(type(x))
        parts = ((field.name, getattr(x, field.name)) for field in fields(x))
        return _made(
            type(x),
            {n: self._copy_once(p, (p,)) if n in _NAMES else self._copy(p) for n, p in parts},
        )

    def _copy_value(self, x: Value) -> Any:
        """Of a value in memory, nothing is known about where it came from."""
        history = ("inputs", "origins")
        parts = {name: self._copy(part) for name, part in vars(x).items() if name not in history}
        if x in self._loaded or x not in self._own:
            self._tokens.append(Withheld)
            return _made(Value, parts | dict.fromkeys(history, Withheld()))
        op_types = self._copy(sorted({origin.op_type for origin in x.origins}))
        origins = [Withheld(op_type=op_type) for op_type in op_types]
        return _made(Value, parts | {"inputs": self._copy(x.inputs), "origins": origins})

    def _copy_tables(self, whole: T) -> T:
        """Of what describes the whole graph: its flags, and its entries for this excerpt."""
        lazy = (n for n, x in vars(type(whole)).items() if isinstance(x, cached_property))
        parts: dict[str, object] = {}
        for name in sorted({*vars(whole), *lazy}):
            match part := getattr(whole, name):
                case Layout():
                    parts[name] = self._copy_tables(part)
                case Mapping() | Set() if _is_by_value_or_group(part):
                    entry = part.get if isinstance(part, Mapping) else lambda _: None
                    own = {x: entry(x) for x in self._own if x in part}
                    parts[name] = _Table(entries=self._copy(own))
                case _:
                    parts[name] = self._copy(part) if isinstance(part, _PLAIN) else Withheld()
        return _made(type(whole), parts)


def _is_by_value_or_group(table: Mapping[Any, Any] | Set[Any]) -> bool:
    return not table or isinstance(next(iter(table)), Value | Group)


def _like(collection: Any, items: list[Any]) -> Any:
    return getattr(collection, "_make", type(collection))(items)


def _made(kind: type[T], attributes: Mapping[str, object]) -> T:
    made = object.__new__(kind)
    vars(made).update(attributes)
    return made
