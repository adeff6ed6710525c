"""Conditions on symbolic sizes. Those that a plan checks before it runs are its guards."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from preheat.dims.bounds import is_nonnegative
from preheat.dims.expr import Dim, Symbol, evaluate, variables

_COMPARE = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}


@dataclass(frozen=True)
class Condition:
    left: Dim
    relation: Literal["==", "!=", ">="]
    right: Dim

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"

    def __invert__(self) -> Condition:
        if self.relation == ">=":
            return Condition(self.right - 1, ">=", self.left)
        return Condition(self.left, "!=" if self.relation == "==" else "==", self.right)

    @property
    def symbols(self) -> list[Symbol]:
        found = variables(self.left) | variables(self.right)
        return sorted((v for v in found if isinstance(v, Symbol)), key=lambda s: s.key)

    def holds(self, sizes: Mapping[str, int]) -> bool:
        left, right = evaluate(self.left, sizes), evaluate(self.right, sizes)
        return bool(_COMPARE[self.relation](left, right))

    def is_proven(self) -> bool:
        gap = self.left - self.right
        match self.relation:
            case ">=":
                return is_nonnegative(gap)
            case "==":
                return is_nonnegative(gap) and is_nonnegative(-gap)
            case "!=":
                return is_nonnegative(gap - 1) or is_nonnegative(-gap - 1)

    def decide(self) -> bool | None:
        """The answer for all sizes, if the bounds give one."""
        if self.is_proven():
            return True
        return False if (~self).is_proven() else None


def equal(left: Dim, right: Dim) -> Condition:
    return Condition(left, "==", right)


def at_least(left: Dim, right: Dim) -> Condition:
    return Condition(left, ">=", right)
