"""Identities that hold on every device."""

from __future__ import annotations

from collections.abc import Mapping

from preheat.compiler.ir import Graph, Value
from preheat.compiler.passes.rewrite import Rewriter, RuleSet
from preheat.compiler.passes.simplify import arithmetic, folding, views

RULES = RuleSet(views.RULES, folding.RULES, arithmetic.RULES)


def simplifier() -> Rewriter:
    return Rewriter(RULES)


def replace(graph: Graph, replacements: Mapping[Value, Value]) -> Graph:
    """Put each replacement, which may be built on the graph's values, in place and simplify."""
    return Rewriter(RULES, replacements).graph(graph) if replacements else graph
