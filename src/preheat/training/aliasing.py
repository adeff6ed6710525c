"""Copies that keep a compiled graph from sharing memory where eager PyTorch would not.

A version counter is no protection: NumPy and `Tensor.data` write to memory without raising it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import fx
from torch._functorch.partitioners import must_recompute
from torch.multiprocessing.reductions import StorageWeakRef

from preheat.training.operators import ours


def saved_by_eager(forward: Sequence[fx.Node]) -> set[StorageWeakRef]:
    """The memory that eager's backward pass reads, given the forward nodes of a joint graph.

    Nothing but the user's own checkpoints may have been marked for recomputation yet.
    """
    inside = set(forward)
    inputs = _storages(node for node in forward if node.op == "placeholder")

    def reads_later(user: fx.Node, node: fx.Node) -> bool:
        if user in inside:
            return bool(must_recompute(user))
        if user.target is ours.attend_backward.default:
            # PyTorch's attention often saves a copy of an input, such as a mask. Keys and values
            # that are returned as a cache are saved as they are by its fused kernels.
            return _storage(node) not in inputs
        return user.op != "output" and not isinstance(user.meta.get("val"), torch.SymInt)

    return _storages(node for node in forward if any(reads_later(x, node) for x in node.users))


def protect_saved(forward: fx.GraphModule, results: int, exempt: set[StorageWeakRef]) -> None:
    """Save a copy of each input or result, which the caller may change before the backward pass.

    The graph's first `results` outputs go to the caller, and the others are saved.
    """
    outputs = [*forward.graph.output_node().args[0]]
    exposed = _storages([*forward.graph.find_nodes(op="placeholder"), *outputs[:results]]) - exempt
    outputs[results:] = [_copy(x) if _storage(x) in exposed else x for x in outputs[results:]]
    _set_outputs(forward, outputs)


def separate_gradients(backward: fx.GraphModule) -> None:
    """Give each gradient memory of its own, since autograd adopts it as `.grad` and adds to it."""
    taken = _storages(backward.graph.find_nodes(op="placeholder"))
    outputs = []
    for gradient in backward.graph.output_node().args[0]:
        outputs.append(_copy(gradient) if _storage(gradient) in taken else gradient)
        taken |= _storages([gradient])
    _set_outputs(backward, outputs)


def _storage(node: object) -> StorageWeakRef | None:
    example = node.meta.get("val") if isinstance(node, fx.Node) else None
    if not isinstance(example, torch.Tensor) or example.layout is not torch.strided:
        return None
    return StorageWeakRef(example.untyped_storage())


def _storages(nodes: Iterable[object]) -> set[StorageWeakRef]:
    return {storage for storage in map(_storage, nodes) if storage is not None}


def _copy(node: fx.Node) -> fx.Node:
    # Next to its source, the copy can be written by a kernel that reads the source anyway.
    place = node
    while place.next.op == "placeholder":
        place = place.next
    with node.graph.inserting_after(place):
        copy = node.graph.call_function(torch.ops.aten.clone.default, (node,))
    copy.meta["val"] = node.meta["val"].clone()
    return copy


def _set_outputs(module: fx.GraphModule, outputs: Sequence[object]) -> None:
    module.graph.output_node().args = (tuple(outputs),)
    module.recompile()
