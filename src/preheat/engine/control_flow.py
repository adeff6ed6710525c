"""If, Loop, Scan and SequenceMap, as host control flow. Their tensors may stay on the GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from preheat import errors
from preheat.engine.engine import MAX_INSPECTED_ELEMENTS
from preheat.engine.placement import MAX_HOST_BYTES
from preheat.plan import HostCall, Segment
from preheat.runtime.buffers import Buffer, DeviceArray, Layout, Request
from preheat.runtime.device import Device

Captures: TypeAlias = Mapping[str, Any]
RunBody: TypeAlias = Callable[[list[Any], Request | None], list[Any]]
InferLayouts: TypeAlias = Callable[[Segment, Mapping[str, Any]], list[Layout] | None]

_FIRST_ROWS = 8


def misfit(call: HostCall, reason: object) -> errors.InvalidArgument:
    return errors.InvalidArgument(f"The inputs do not fit {call}: {str(reason).rstrip('.')}.")


def copy_to(device: Device, tensor: Buffer) -> Buffer:
    device.write(copy := device.temporary((tensor.shape, tensor.dtype)), tensor)
    return copy


class HostControlFlow:
    """One node, whose bodies take their inputs and then their captures.

    Args:
        on_device: The values that a segment reads on the GPU.
    """

    def __init__(
        self,
        call: HostCall,
        bodies: Mapping[str, RunBody],
        on_device: Container[str],
        device: Device,
        infer_layouts: InferLayouts,
    ) -> None:
        self._call, self._bodies, self._on_device = call, bodies, on_device
        self._device, self._infer_layouts = device, infer_layouts

    @property
    def run(self) -> Callable[..., Sequence[Any]]:
        """Takes the bodies' captures by name, the request, and then the node's inputs."""
        drivers: dict[str, Callable[..., Sequence[Any]]] = {
            "If": self._branch,
            "Loop": self._loop,
            "Scan": self._scan,
            "SequenceMap": self._map,
        }
        return drivers[self._call.operator]

    def _branch(self, captures: Captures, request: Request | None, condition: Buffer) -> list[Any]:
        taken = "then_branch" if self._number(condition) else "else_branch"
        return self._bodies[taken](
            [captures[x] for x in self._call.bodies[taken].captures], request
        )

    def _map(self, captures: Captures, request: Request | None, *operands: Any) -> list[list[Any]]:
        """An operand that is no sequence goes to every iteration."""
        count, *others = (len(x) for x in operands if isinstance(x, list))
        if any(other != count for other in others):
            raise misfit(self._call, f"its sequences have the lengths {[count, *others]}")
        run, invariants = self._bodies["body"], self._invariants(captures)
        columns = (x if isinstance(x, list) else [x] * count for x in operands)
        results: list[list[Any]] = [[] for _ in self._call.outputs]
        for arguments in zip(*columns, strict=True):
            for items, x in zip(results, run([*arguments, *invariants], request), strict=False):
                items.append(self._device.read(x))
        return results

    def _loop(
        self,
        captures: Captures,
        request: Request | None,
        trips: Buffer | None = None,
        condition: Buffer | None = None,
        *initial: Any,
    ) -> list[Any]:
        def arguments() -> list[Any]:
            number = np.full(body.scalar_shape(0), count, np.int64)
            return [number, np.full(body.scalar_shape(1), True), *state, *invariants]

        body, run, state, count = self._call.bodies["body"], self._bodies["body"], [*initial], 0
        invariants = self._invariants(captures)
        limit = math.inf if trips is None else self._number(trips)
        stacks = self._stacks(1 + len(state), _FIRST_ROWS)
        while count < limit and (condition is None or self._number(condition)):
            condition, *state = run(arguments(), request)
            for stack in reversed(stacks):
                stack.append(state.pop())
            count += 1
        if count:
            return [*state, *(stack.result() for stack in stacks)]
        return [*state, *self._empty_stacks(arguments(), 1 + len(state))]

    def _scan(self, captures: Captures, request: Request | None, *operands: Any) -> list[Any]:
        scanned = self._call.attributes["num_scan_inputs"]
        state, download = list(operands[:-scanned]), self._device.read
        sequences = [
            (np.moveaxis(download(x), axis, 0) if axis else x, backwards)
            for x, axis, backwards in self._along("input", operands[-scanned:])
        ]
        count, *others = lengths = sorted({x.shape[0] for x, _ in sequences})
        if others:
            raise misfit(self._call, f"it scans the lengths {lengths} together")
        run, invariants = self._bodies["body"], self._invariants(captures)
        stacks = self._stacks(len(state), count)
        for n in range(count):
            rows = [_row(x, count - 1 - n if backwards else n) for x, backwards in sequences]
            state = run([*state, *rows, *invariants], request)
            for stack in reversed(stacks):
                stack.append(state.pop())
        if count:
            results = [stack.result() for stack in stacks]
        else:
            blanks = [np.zeros(x.shape[1:], x.dtype) for x, _ in sequences]
            results = self._empty_stacks([*state, *blanks, *invariants], len(state))
        return state + [
            np.moveaxis(download(x)[:: -1 if back else 1], 0, axis) if axis or back else x
            for x, axis, back in self._along("output", results)
        ]

    def _along(self, role: str, tensors: Sequence[Buffer]) -> list[tuple[Any, int, int]]:
        """Each tensor of a Scan, with its axis and whether it goes backwards along that."""
        axes, directions = (
            self._call.attributes.get(f"scan_{role}_{key}") or [0] * len(tensors)
            for key in ("axes", "directions")
        )
        found = list(zip(tensors, axes, directions, strict=False))
        if len(found) != len(tensors) or any(not -x.ndim <= axis < x.ndim for x, axis, _ in found):
            raise errors.InvalidGraph(f"Invalid {self._call}: its {role} axes do not fit.")
        return found

    def _invariants(self, captures: Captures) -> list[Any]:
        """The body's captures. Large ones that its segments read go to the GPU once for all."""
        values = {name: captures[name] for name in self._call.bodies["body"].captures}
        for name, x in values.items():
            is_numeric = isinstance(x, np.ndarray) and not x.dtype.hasobject
            if name in self._on_device and is_numeric and x.nbytes > MAX_HOST_BYTES:
                values[name] = copy_to(self._device, x)
        return list(values.values())

    def _number(self, tensor: Buffer) -> int:
        if tensor.size != 1:
            reason = f"a condition or trip count has {tensor.size} elements, but must have 1"
            raise misfit(self._call, reason)
        return int(self._device.read(tensor).item())

    def _stacks(self, first: int, rows: int) -> list[_Stack]:
        outputs = self._call.bodies["body"].outputs[first:]
        return [_Stack(self._call, rows, self._device) for _ in outputs]

    def _empty_stacks(self, given: Sequence[Any], first: int) -> list[Any]:
        """The body's outputs from `first` onwards, stacked over no iterations."""
        body = self._call.bodies["body"]
        if not (names := body.outputs[first:]):
            return []
        feeds = dict(zip((*body.inputs, *body.captures), given, strict=True))
        if all(isinstance(x, np.ndarray | DeviceArray) for x in feeds.values()):
            small = (name for name, x in feeds.items() if x.size <= MAX_INSPECTED_ELEMENTS)
            feeds |= {name: self._device.read(feeds[name]) for name in small}
            if layouts := self._infer_layouts(Segment(tuple(feeds), names), feeds):
                return [np.empty((0, *shape), dtype) for shape, dtype in layouts]
        # An iteration that never runs need not suit the inputs, so go by what the body declares.
        if not body.declared.keys() >= set(names):
            raise errors.NotImplemented(
                f"Not supported: no iterations, with outputs of no declared type, in {self._call}."
            )
        return [
            np.empty([0, *(n if isinstance(n, int) else 0 for n in x.shape or ())], x.dtype.numpy)
            for x in map(body.declared.__getitem__, names)
        ]


class _Stack:
    """A scan output: one row for each iteration, stacked on the side where the first one lies.

    On the GPU each row is copied at once, so that the next iteration can reuse its address.
    """

    def __init__(self, call: HostCall, capacity: int, device: Device) -> None:
        self._call, self._capacity = call, capacity
        self._device = device
        self._rows: list[Any] = []
        self._block: Any = None
        self._count, self._shape = 0, tuple[int, ...]()

    def append(self, row: Buffer) -> None:
        device = self._device
        if not self._count:
            self._shape = row.shape
            if isinstance(row, DeviceArray):
                self._block = device.temporary(((self._capacity, *row.shape), row.dtype))
        elif row.shape != self._shape:
            raise misfit(
                self._call, f"it cannot stack results of shapes {self._shape} and {row.shape}"
            )
        if (block := self._block) is None:
            self._rows.append(device.read(row))
        else:
            if self._count == block.shape[0]:
                self._block = device.temporary(((2 * self._count, *row.shape), row.dtype))
                device.write(self.result(), block)
            device.write(_row(self._block, self._count), row)
        self._count += 1

    def result(self) -> Buffer:
        if self._block is None:
            return np.stack(self._rows)
        block: DeviceArray = self._block
        return replace(block, shape=(self._count, *self._shape))


def _row(tensor: Any, n: int) -> Any:
    if isinstance(tensor, DeviceArray):
        address = tensor.address + n * (tensor.nbytes // tensor.shape[0])
        return replace(tensor, address=address, shape=tensor.shape[1:])
    return tensor[n, ...]
