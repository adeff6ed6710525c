"""Equal layers have equal kernels, so each is written once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

from preheat.compiler.codegen.excerpt import Excerpt
from preheat.compiler.codegen.template import Emitted, Template
from preheat.compiler.schedule.group import Group


class Writer:
    """Gives what `Template.emit` would, for the templates of one schedule."""

    def __init__(self, templates: Sequence[Template[Any, Any]]) -> None:
        self._places: dict[Group, tuple[Excerpt, Excerpt, int]] = {}
        """A group's own excerpt, the first with that key, and the group's place in both."""
        firsts: dict[Hashable, Excerpt] = {}
        for template in templates:
            if template.group not in self._places:
                # A kernel depends on those that share the device with it.
                run = template.schedule.beside.get(template.group, [template.group])
                own = Excerpt(template.schedule, run)
                first = firsts.setdefault(own.key, own)
                self._places |= {group: (own, first, place) for place, group in enumerate(run)}
        self._repeated = {first for own, first, _ in self._places.values() if own is not first}
        self._written: dict[Hashable, Emitted | None] = {}

    def emit(self, template: Template[Any, Any], choice: Hashable) -> Emitted:
        own, first, place = self._places[template.group]
        key = first, place, type(template), choice
        if first in self._repeated and key not in self._written:
            self._written[key] = _from_excerpt(first, place, template, choice)
        emitted = self._written.get(key)
        return first.translate(emitted, own) if emitted else template.emit(choice)


def _from_excerpt(
    excerpt: Excerpt, place: int, template: Template[Any, Any], choice: Hashable
) -> Emitted | None:
    """`None` if the template needs what is withheld, as one that looks at its weights does."""
    # NumPy has its own ways to fail on that. A real fault will happen again with the original.
    with suppress(Exception):
        stand_in = type(template)(excerpt.schedule, excerpt.groups[place], template.target)
        emitted = stand_in.emit(choice)
        excerpt.translate(emitted, excerpt)
        return emitted
    return None
