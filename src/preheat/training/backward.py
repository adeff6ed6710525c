"""Runs a backward graph: whole, or in stages where autograd has to see a gradient on the way.

Autograd sees a compiled graph as one node, and its results as siblings. But a loss is computed from
logits, which may be returned too, and a hook on such an *intermediate* result expects the gradient
that flows through the loss. So results are sorted into levels (`results.py`), and each level but
the first passes through a `_Level` node, which has an edge to each result of the level below.

Usually that node only hands its tangents on, and the graph's own node runs one fused backward
graph. If someone may be watching an intermediate, the node runs the backward graph as far as that
intermediate, and gives autograd its gradient. The rest then continues from what autograd returns.
"""

from __future__ import annotations

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils.checkpoint import GraphExecGroup

from preheat.compiler.frontend import aten
from preheat.compiler.frontend.aten.graph import AtenGraph, TensorType
from preheat.training.results import GraphResult, Levels

Runner: TypeAlias = Callable[[list[Any]], list[Any]]


class BackwardGraph:
    """A backward graph, compiled once for each set of tangents that arrives."""

    def __init__(
        self, graph: AtenGraph, tangents: Collection[int], load: Callable[[AtenGraph], Runner]
    ) -> None:
        self.graph, self.tangents, self._load = graph, frozenset(tangents), load
        self.untyped = {number for number in tangents if not graph.types[number]}
        self.pruned = functools.cache(self._pruned)
        self.split = functools.cache(self._split)

    def _pruned(self, absent: frozenset[int]) -> Runner:
        return self._load(aten.prune(self.graph, absent, self.tangents - absent))

    def _split(self, absent: frozenset[int], lower: Levels) -> tuple[Runner, BackwardGraph]:
        """What runs before the last of the `lower` levels has its tangents, and the rest."""
        pending = {x.tangent for level in lower for x in level if x.tangent is not None}
        cuts = {
            x.position: None if x.is_view else x.tangent for x in lower[-1] if x.is_intermediate
        }
        arrived = self.tangents - absent - pending
        head, rest = aten.split(self.graph, cuts, arrived, absent - pending, pending)
        tangents = {*arrived, *pending, *range(self.graph.inputs, rest.inputs)}
        return self._load(head), BackwardGraph(rest, tangents, self._load)


@dataclass
class _Pass:
    """How far one backward pass has come through one call."""

    rest: BackwardGraph
    values: dict[int, Any] = field(default_factory=dict)
    """The tangents that have arrived, and what earlier stages computed, by input of `rest`."""
    saved: Sequence[Any] | None = None


class ForwardCall:
    """What the autograd nodes of one forward call share. The graph's own node has it as `call`."""

    def __init__(self, backward: BackwardGraph, levels: Levels) -> None:
        self.backward, self.levels = backward, levels
        self._blanks: dict[int, Tensor] = {}
        """Zeros for the tangents that `prune` cannot make up, such as complex ones."""
        self._passes: dict[int, _Pass] = {}

    def link(self, node: Any, results: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        """The results, joined by the edges that eager PyTorch's would have. `node` made them."""
        tensors = [*results, *inputs]
        replaced: dict[int, Tensor] = {}
        for height, level in enumerate(self.levels):
            owners = [x for x in level if x.tangent is not None]
            old = [tensors[x.position]._base if x.is_view else tensors[x.position] for x in owners]
            for owner, tensor in zip(owners, old, strict=True):
                if (number := owner.tangent) in self.backward.untyped:
                    self._blanks[number] = tensor.new_zeros(()).expand(tensor.shape)
            if height:
                below = (tensors[x.position] for x in self.levels[height - 1])
                new = _Level.apply(node, height, len(old), *old, *below)
                replaced = dict(zip(map(id, old), new, strict=True))
            for result in level:
                tensors[result.position] = _relinked(result, tensors, replaced, len(results))
        return tensors[: len(results)]

    def advance(self, node: Any, height: int, grads: Sequence[Any], split: bool) -> list[Any]:
        """Take a level's tangents, and give the gradients of the level below, if asked to."""
        if not split and all(x is None for x in grads):  # As for a KV cache that nobody uses.
            return [None] * len(self.levels[height - 1])
        if (task := torch._C._current_graph_task_id()) not in self._passes:
            self._passes[task] = _Pass(self.backward)
            # `torch.autograd.grad` may stop short of the graph's own node.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(functools.partial(self._passes.pop, task, None))
        state = self._passes[task]
        numbers = [x.tangent for x in self.levels[height] if x.tangent is not None]
        state.values |= self.as_traced(numbers, grads)
        if not split:
            return [None] * len(self.levels[height - 1])
        if state.saved is None:
            # Under `checkpoint`, a saved tensor can be unpacked only once in each group.
            with GraphExecGroup():
                state.saved = saved_values(node)
        first = state.rest.graph.inputs
        inputs = self._inputs([*state.saved], state)
        absent = state.rest.tangents - state.values.keys()
        head, state.rest = state.rest.split(frozenset(absent), self.levels[:height])
        outputs = iter(head(inputs))
        below = [next(outputs) if x.is_intermediate else None for x in self.levels[height - 1]]
        state.values |= enumerate(outputs, first)
        return below

    def finish(self, saved: list[Any], tangents: Mapping[int, Any]) -> list[Any]:
        """The gradients of the inputs. It empties `saved`, so each is freed after its last use."""
        state = self._passes.pop(torch._C._current_graph_task_id(), None) or _Pass(self.backward)
        state.values |= tangents
        run = state.rest.pruned(frozenset(state.rest.tangents - state.values.keys()))
        inputs = self._inputs(saved, state)
        del state
        return run(inputs)

    def as_traced(self, numbers: Sequence[int], grads: Sequence[Any]) -> dict[int, Tensor]:
        """The tangents that have arrived, with the strides that the graph's views rely on."""
        tangents = {}
        for number, grad in zip(numbers, grads, strict=True):
            if grad is not None:
                tangents[number] = _in_order(grad.to_dense(), self.backward.graph.types[number])
        return tangents

    def _inputs(self, saved: list[Any], state: _Pass) -> list[Any]:
        saved += [None] * (state.rest.graph.inputs - len(saved))
        for number in self._blanks.keys() - state.values.keys():
            saved[number] = self._blanks[number].contiguous()
        for number, value in state.values.items():
            saved[number] = value
        return saved


def saved_values(node: Any) -> list[Any]:
    """The backward graph's inputs before the tangents, under AOTAutograd's names for them."""
    others = (getattr(node, name, ()) for name in ("_tensors_no_vc_check", "opaque_objects"))
    return [*node.symints, *node.saved_tensors, *(x for group in others for x in group)]


def refuse_double_backward() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "preheat cannot differentiate a gradient (create_graph=True). Call the original "
            "model, `model.module`, for this loss."
        )


class _Level(torch.autograd.Function):  # type: ignore[misc]
    """The identity on its first `count` tensors. The others are the level below."""

    @staticmethod
    def forward(ctx: Any, node: Any, height: int, count: int, *tensors: Tensor) -> Any:
        ctx.node, ctx.height = node, height
        below = zip(node.call.levels[height - 1], tensors[count:], strict=True)
        # Hooks outlive their tensor, whose memory must not be held here.
        ctx.watched = [(weakref.ref(y), y._backward_hooks) for x, y in below if x.is_intermediate]
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        refuse_double_backward()
        # Autograd says whether it was given `inputs`, but not which.
        has_inputs = not torch.autograd._is_checkpoint_valid()
        split = any(
            has_inputs or hooks or getattr(tensor(), "retains_grad", False)
            for tensor, hooks in ctx.watched
        )
        below = ctx.node.call.advance(ctx.node, ctx.height, grads, split)
        return None, None, None, *grads, *below


class _Hooks(OrderedDict[int, Any]):
    """A result's hooks. Autograd would call them with `None` when only a sibling has a gradient."""

    def __setitem__(self, key: int, hook: Callable[[Tensor], Any]) -> None:
        super().__setitem__(key, lambda grad: None if grad is None else hook(grad))


def _in_order(grad: Tensor, kind: TensorType | None) -> Tensor:
    order = kind and kind.order
    if not order or order == tuple(range(len(order))):
        return grad.contiguous()
    return grad.permute(order).contiguous().permute([*map(order.index, range(len(order)))])


def _relinked(
    result: GraphResult, tensors: Sequence[Any], replaced: Mapping[int, Tensor], results: int
) -> Tensor:
    old = new = tensors[result.position]
    if old is None:
        assert result.parent is not None
        return tensors[result.parent]
    if result.parent is not None:
        new = tensors[result.parent].as_strided(old.shape, old.stride(), old.storage_offset())
    elif result.is_view and id(old._base) in replaced:
        new = old._view_func(replaced[id(old._base)])
    elif id(old) in replaced:
        new = replaced[id(old)] if result.position < results else old.copy_(replaced[id(old)])
    vars(new).update(vars(old))  # Dynamo's marks of dynamic axes.
    if new.grad_fn is not None and new._backward_hooks is None:
        new._backward_hooks = _Hooks()
        new.grad_fn._register_hook_dict(new)
    return new
