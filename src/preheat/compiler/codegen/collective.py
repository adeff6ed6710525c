"""A collective, on any device. It has no code: the runtime hands its buffers to the ranks."""

from __future__ import annotations

from dataclasses import dataclass

from preheat.compiler import ir
from preheat.compiler.codegen.template import Emitted, SizeClasses, Template, implements
from preheat.plan import CollectiveKernel, Target


@dataclass(frozen=True)
class Delegated:
    def __str__(self) -> str:
        return "the transport chooses how"


@implements(ir.Collective, on=Target)
class CollectiveTemplate(Template[Target, Delegated]):
    @property
    def kind(self) -> str:
        return "collective"

    @property
    def problem(self) -> str:
        sent = self.group.anchor.inputs[0]
        return f"{self._exchange.name} of {sent.size} {sent.dtype}"

    def size_classes(self) -> SizeClasses[Delegated]:
        return SizeClasses((Delegated(),))

    def emit(self, choice: Delegated) -> Emitted:
        result = self.group.anchor
        sent = result.inputs[0]
        return Emitted(self._exchange, sent.size, [sent, result], [], {result})

    @property
    def _exchange(self) -> CollectiveKernel:
        result = self.group.anchor
        assert isinstance(result.op, ir.Collective)
        return CollectiveKernel(result.op.kind.value, "", (), dtype=result.dtype)
