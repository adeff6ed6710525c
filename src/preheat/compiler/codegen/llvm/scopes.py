"""The function that the vector language writes: its scopes, loops and variables.

Equal expressions are written once, in the outermost loop where they do not change. So the IR is
already as good as it will get, and LLVM has only to promote variables and select instructions.
"""

from __future__ import annotations

import struct
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from preheat.compiler.codegen.llvm.dsl import Type, Val
from preheat.dtypes import DType, Scalar


@dataclass
class _Scope:
    lines: list[str] = field(default_factory=list)
    known: dict[Hashable, Val] = field(default_factory=dict)


class Function:
    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self._scopes = [_Scope()]
        self._names = 0

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    @property
    def length(self) -> int:
        """How many instructions the current scope holds."""
        return len(self._scopes[-1].lines)

    def constant(self, number: Scalar, dtype: DType = DType.INT64) -> Val:
        if dtype.is_float:
            with np.errstate(over="ignore"):
                text = "0x" + struct.pack(">d", dtype.numpy.type(number)).hex()
        else:
            text = str(int(bool(number)) if dtype is DType.BOOL else int(number))
        return Val(self, Type(dtype), text)

    def integer(self, number: Val | int) -> Val:
        return number if isinstance(number, Val) else self.constant(number)

    def ramp(self, kind: Type) -> Val:
        """0, 1, 2 and so on."""
        entries = ", ".join(str(self.constant(lane, kind.dtype)) for lane in range(kind.lanes))
        return Val(self, kind, f"<{entries}>")

    def pure(self, kind: Type, text: str, *operands: Val) -> Val:
        """An instruction that has no effect, and whose result depends on `operands` alone."""
        depth = max((operand.depth for operand in operands), default=0)
        depth = depth if kind.can_be_hoisted else self.depth
        scope = self._scopes[depth]
        if (kind, text) not in scope.known:
            result = scope.known[kind, text] = Val(self, kind, self._fresh("%v"), depth)
            scope.lines.append(f"{result.name} = {text}")
        return scope.known[kind, text]

    def here(self, kind: Type, text: str) -> Val:
        """An instruction that must stay where it is."""
        result = Val(self, kind, self._fresh("%v"), self.depth)
        self.do(f"{result.name} = {text}")
        return result

    def do(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    def variable(self, initial: Val) -> Variable:
        name = self._fresh("%variable")
        self._scopes[0].lines.insert(0, f"{name} = alloca {initial.type}")
        variable = Variable(self, initial.type, name)
        variable.set(initial)
        return variable

    def remember(self, key: Hashable, value: Val) -> None:
        self._scopes[-1].known[key] = value

    def recall(self, key: Hashable) -> Val | None:
        return next((scope.known[key] for scope in self._scopes if key in scope.known), None)

    @contextmanager
    def when(self, condition: Val) -> Iterator[None]:
        then, end = self._fresh("then"), self._fresh("end")
        with self._nested([f"br {condition}, label %{then}, label %{end}", f"{then}:"]):
            yield
        self.do(f"br label %{end}\n{end}:")

    @contextmanager
    def loop(self, start: Val | int, stop: Val | int, step: int = 1) -> Iterator[Val]:
        counter, body, end = (
            self.variable(self.integer(start)),
            self._fresh("loop"),
            self._fresh("end"),
        )
        entered = self.integer(start) < stop
        with self._nested([f"br {entered}, label %{body}, label %{end}", f"{body}:"]):
            position = counter.get()
            yield position
            counter.set(position + step)
            self.do(f"br {position + step < stop}, label %{body}, label %{end}")
        self.do(f"{end}:")

    @contextmanager
    def until(self, finished: Variable) -> Iterator[None]:
        """Run at least once."""
        body, end = self._fresh("loop"), self._fresh("end")
        with self._nested([f"br label %{body}", f"{body}:"]):
            yield
            self.do(f"br {finished.get()}, label %{end}, label %{body}")
        self.do(f"{end}:")

    def text(self, header: str) -> str:
        body = "\n".join(self._scopes[0].lines)
        return "\n".join(
            [*self.declarations, f"define void {header} {{", body, "ret void", "}", ""]
        )

    @contextmanager
    def _nested(self, opening: list[str]) -> Iterator[None]:
        """The scope is added when it is complete, so whatever was hoisted comes before it."""
        self._scopes.append(_Scope())
        yield
        inner = self._scopes.pop()
        self._scopes[-1].lines += opening + inner.lines

    def _fresh(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"


@dataclass(frozen=True)
class Variable:
    fn: Function
    type: Type
    name: str

    def get(self) -> Val:
        return self.fn.here(self.type, f"load {self.type}, ptr {self.name}")

    def set(self, value: Val) -> None:
        self.fn.do(f"store {value.spread(self.type.lanes)}, ptr {self.name}")
