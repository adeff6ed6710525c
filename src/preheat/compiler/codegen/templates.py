"""Chooses the templates that run each group, from those that are registered for its primitive."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

from preheat.compiler import ir
from preheat.compiler.codegen import collective  # noqa: F401 - registers its template
from preheat.compiler.codegen.template import Declined, Emitted, SizeClasses, Template, registered
from preheat.compiler.schedule.group import Group
from preheat.compiler.schedule.schedule import Schedule
from preheat.errors import Fail
from preheat.plan import GpuTarget, Target


def templates_for(schedule: Schedule, target: Target) -> list[Template[Any, Any]]:
    """One for each group. A compile imports only its own device's code generator."""
    if isinstance(target, GpuTarget):
        import preheat.compiler.codegen.triton.templates
    else:
        import preheat.compiler.codegen.llvm.templates  # noqa: F401
    each = (Alternatives(schedule, group, target) for group in schedule.groups)
    return [x if len(x.templates) > 1 else x.general for x in each]


class Alternatives(Template[Target, Hashable]):
    """All the templates that can run a group, as one template with all their configurations.

    So a step's size classes may use different templates, and the tuner compares them. The step
    keeps the general template's tuning key, whichever others there are.
    """

    def __init__(self, schedule: Schedule, group: Group, target: Target) -> None:
        super().__init__(schedule, group, target)
        self.templates: list[Template[Any, Any]] = []
        self.declined: list[str] = []
        """Why each of the other templates cannot run the group."""
        primitive = _leading_primitive(group)
        for kind in registered(primitive, target):
            template = kind(schedule, group, target)
            if isinstance(verdict := template.can_run(), Declined):
                self.declined.append(f"{kind.__name__} declines: {verdict.reason}.")
            else:
                self.templates.append(template)
        if not self.templates:
            problem = f"No template can run this {primitive.__name__} on {target}."
            raise Fail(" ".join([problem, *self.declined]))

    @property
    def general(self) -> Template[Any, Any]:
        return self.templates[0]

    @property
    def kind(self) -> str:
        return self.general.kind

    @property
    def problem(self) -> str:
        return self.general.problem

    def size_classes(self) -> SizeClasses[Hashable]:
        classes = self.general.size_classes()
        for template in self.templates[1:]:
            classes = template.size_classes_over(classes)
        return classes

    def safe_choice(self) -> Hashable:
        choice: Hashable = self.general.safe_choice()
        return choice

    def candidates(self) -> Sequence[Hashable]:
        return list(self._owners)

    def shortlist(self, sizes: Mapping[str, int]) -> Sequence[Hashable]:
        return [choice for x in reversed(self.templates) for choice in x.shortlist(sizes)]

    def specialization(self) -> Hashable:
        return tuple((type(x), x.specialization()) for x in self.templates)

    def emit(self, choice: Hashable) -> Emitted:
        return self._owners.get(choice, self.general).emit(choice)

    @cached_property
    def _owners(self) -> dict[Hashable, Template[Any, Any]]:
        """Stored results name only a choice, so templates need choices that tell them apart."""
        pairs = [(choice, x) for x in self.templates for choice in dict.fromkeys(x.candidates())]
        assert len(dict(pairs)) == len(pairs), "two templates offer the same choice"
        return dict(pairs)


def _leading_primitive(group: Group) -> type:
    if group.is_template:
        return type(group.anchor.op)
    if group.spanned:
        return ir.PartialReduce
    return ir.Reduce if group.reduced else ir.Elementwise
