"""Decides which of a partitioned model's values live on the GPU, and where they are copied back.

A value is written to the GPU if a later segment reads it, directly or through control flow. A
host operator reads its own copy, which an explicit stage makes once, outside any loop.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from preheat.plan import Body, HostCall, PartitionedModel, Segment, Stage

DOWNLOAD = "preheat.Download"
"""The host call that copies a value to the host, unless it is there already."""
MAX_HOST_BYTES = 64 << 10
"""In a call on host arrays, a round trip of this much costs less than managing device memory."""


class Placement(NamedTuple):
    stages: tuple[Stage, ...]
    """The model's stages, with the downloads."""
    on_device: frozenset[str] = frozenset()
    """The values that a segment reads."""
    returned: frozenset[str] = frozenset()
    """The values that become outputs. They stay on the GPU if the caller brings its own buffers."""


def place(model: PartitionedModel) -> Placement:
    sources = defaultdict(list)
    for call in model.host_calls():
        for source, result in _passed_on(call):
            sources[result].append(source)

    def with_sources(names: Iterable[str]) -> frozenset[str]:
        found, pending = set(), list(names)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += sources[name]
        return frozenset(found)

    segments = [x for x in model.all_stages() if isinstance(x, Segment)]
    on_device = with_sources(name for segment in segments for name in segment.inputs)
    returned = with_sources(model.outputs)
    on_host = {"", *model.constants}
    on_host.update(x for call in model.host_calls() if _reads_data(call) for x in call.outputs)
    on_host |= {name for segment in segments for name in segment.outputs} - on_device - returned
    stages = _with_downloads(model.stages, {name: name for name in on_host})
    return Placement(stages, on_device, returned)


def _reads_data(call: HostCall) -> bool:
    return not call.bodies and call.operator != "Identity"


def _passed_on(call: HostCall) -> Iterator[tuple[str, str]]:
    """Each value that becomes another unread, with that other."""
    if call.operator == "Identity":
        yield call.inputs[0], call.outputs[0]
    elif call.operator == "If":
        for branch in call.bodies.values():
            yield from zip(branch.outputs, call.outputs, strict=False)
    elif call.operator in ("Loop", "Scan"):
        body, is_loop = call.bodies["body"], call.operator == "Loop"
        results = body.outputs[is_loop:]  # A Loop's first is its condition.
        first, scanned = 2 * is_loop, call.attributes.get("num_scan_inputs", 0)
        yield from zip(call.inputs[first:], body.inputs[first:], strict=False)
        yield from zip(results, body.inputs[first : len(body.inputs) - scanned], strict=False)
        yield from zip(results, call.outputs, strict=False)


def _with_downloads(stages: Sequence[Stage], known: Mapping[str, str]) -> tuple[Stage, ...]:
    """`known` has the name of each value's copy on the host, if there is one so far."""
    copies, placed = dict(known), list[Stage]()

    def copy_of(name: str) -> str:
        if name not in copies:
            copies[name] = f"{name}\0on the host"
            placed.append(HostCall(DOWNLOAD, "Download", "", (name,), (copies[name],), {}, {}, ""))
        return copies[name]

    def inside(body: Body) -> Body:
        captured = {copies[x]: None for x in _read_on_host(body) if copies.get(x, x) != x}
        visible = {name: x for name, x in copies.items() if x == name or x in captured}
        stages = _with_downloads(body.stages, visible)
        return replace(body, captures=(*body.captures, *captured), stages=stages)

    for stage in stages:
        if isinstance(stage, Segment):
            placed.append(stage)
        elif _reads_data(stage):
            placed.append(replace(stage, inputs=tuple(map(copy_of, stage.inputs))))
        else:
            if "body" in stage.bodies:
                for name in _read_on_host(stage.bodies["body"]):
                    # The loop may upload its captures, so even a host value needs a second name.
                    if copies.get(name) == name:
                        del copies[name]
                    copy_of(name)
            placed.append(replace(stage, bodies={k: inside(x) for k, x in stage.bodies.items()}))
    return tuple(placed)


def _read_on_host(body: Body) -> list[str]:
    """The body's captures that a host operator reads."""
    read = {name for call in body.host_calls() if _reads_data(call) for name in call.inputs}
    return [name for name in body.captures if name in read]
