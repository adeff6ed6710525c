"""Writes a kernel for each group of a schedule, and puts them together as a plan."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from preheat.compiler import ir
from preheat.compiler.codegen.template import Device, Fault, Packed, Template
from preheat.compiler.ir import Value
from preheat.compiler.schedule.group import Group
from preheat.compiler.schedule.schedule import Schedule
from preheat.dtypes import Array
from preheat.plan import Buffer, Launch, Plan, Signature, Space, Step, Tensor


def assemble(
    template_for: Callable[[Schedule, Group, Device], Template[Device, Any]],
    schedule: Schedule,
    target: Device,
    signature: Signature,
    output_names: Sequence[str],
) -> Plan:
    buffers = _Buffers(schedule)
    steps = tuple(_step(template_for(schedule, g, target), buffers) for g in schedule.groups)
    outputs = zip(output_names, schedule.graph.outputs, strict=True)
    return Plan(
        target,
        signature,
        inputs=tuple(buffers.inputs),
        outputs=tuple(Tensor(name, value.dtype, value.shape) for name, value in outputs),
        weights=tuple(buffers.weights),
        slots=schedule.scratch.slots,
        faults=tuple(buffers.faults),
        steps=steps,
        repeats=schedule.repeats,
    )


def _step(template: Template[Any, Any], buffers: _Buffers) -> Step:
    classes = template.size_classes()
    launches = []
    origins: set[ir.Origin] = set()
    for choice in classes.choices:
        emitted = template.emit(choice)
        pointers = tuple(map(buffers.locate, emitted.pointers))
        summary = f"{template.problem}; {choice}"
        sizes = tuple(emitted.sizes)
        launches.append(
            Launch(emitted.kernel, emitted.blocks, pointers, sizes, summary, emitted.cycles)
        )
        # Equal constants are merged, so theirs would name a node from some other layer.
        origins.update(*(x.origins for x in emitted.computed if _is_own_work(x)))
    refusal = template.group.refusal
    return Step(
        template.kind,
        tuple(launches),
        classes.work,
        classes.limits,
        nodes=tuple((origin.op_type, origin.name) for origin in sorted(origins)),
        refusals=(refusal,) if refusal else (),
    )


def _is_own_work(value: Value) -> bool:
    return bool(value.inputs) and ir.uniform(value) is None


class _Buffers:
    """Numbers the inputs, weights and fault words as kernels come to need them."""

    def __init__(self, schedule: Schedule) -> None:
        self.inputs: list[Tensor] = []
        self.weights: list[Array] = []
        self.faults: list[str] = []
        self._schedule = schedule
        self._located: dict[Hashable, Buffer] = {
            **{x: Buffer(Space.SCRATCH, slot) for x, slot in schedule.scratch.slot_of.items()},
            **{x: Buffer(Space.OUTPUT, n) for n, x in enumerate(schedule.graph.outputs)},
        }

    def locate(self, key: Hashable) -> Buffer:
        if key not in self._located:
            self._located[key] = self._add(key)
        return self._located[key]

    def _add(self, key: Hashable) -> Buffer:
        match key:
            case Fault(site):
                self.faults.append(site)
                return Buffer(Space.FAULT, len(self.faults) - 1)
            case Packed():
                self.weights.append(key.pack())
                return Buffer(Space.WEIGHT, len(self.weights) - 1)
            case Value(ir.Input(name), _, dtype, shape):
                self.inputs.append(Tensor(name, dtype, shape))
                return Buffer(Space.INPUT, len(self.inputs) - 1)
            case Value(ir.Constant(data)):
                packed = np.ascontiguousarray(data.transpose(self._schedule.layout.order(key)))
                rounded = key in self._schedule.rounded_to_tf32
                self.weights.append(_round_to_tf32(packed) if rounded else packed)
                return Buffer(Space.WEIGHT, len(self.weights) - 1)
        raise AssertionError(f"{key} has no buffer")


def _round_to_tf32(weights: Array) -> Array:
    rounded = ((weights.view(np.int32) + 0x1000) & -0x2000).view(np.float32)
    return np.where(np.isfinite(weights) & np.isfinite(rounded), rounded, weights)
