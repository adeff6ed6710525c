"""Finds which results of a graph are computed from which, and sorts them into levels.

An input that the graph changes in place counts as a result, since the caller goes on to use it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, fx
from torch._functorch._aot_autograd import descriptors
from torch._functorch._aot_autograd.functional_utils import has_data_mutation
from torch._ops import HigherOrderOperator

from preheat.training.operators import ours


class GraphResult(NamedTuple):
    """A differentiable result."""

    position: int
    """Among the results, followed by the inputs."""
    tangent: int | None
    """The input of the backward graph that takes its gradient, or its base's."""
    is_view: bool
    """Whether AOTAutograd makes it as a view outside the graph, with no tangent of its own."""
    is_intermediate: bool
    """Whether another result is computed from it."""
    parent: int | None
    """The result that it repeats, or else the view among the results that it is a view of."""


Levels: TypeAlias = tuple[tuple[GraphResult, ...], ...]
"""A result is computed only from lower levels, or is a view of an earlier one in its own."""


def hoist_hooks(captured: fx.GraphModule) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Takes the model's hooks on results out of the graph, where they would run after the caller's.

    The function that it returns takes the graph's outputs, registers the hooks and gives results.
    """
    output, hooks = captured.graph.output_node(), []
    results = [id(getattr(x, "meta", {}).get("example_value")) for x in output.args[0]]
    for node in [*captured.graph.nodes]:
        if isinstance(node.target, HigherOrderOperator) and node.target.name() == "register_hook":
            (tensor, body, *closure), example = node.args, node.meta["example_value"]
            if id(example) in results and not example._version:
                # The tensors that the hook closes over become further outputs.
                first = len(output.args[0])
                output.args = ((*output.args[0], *closure),)
                hook = node.target, captured.get_submodule(body.target)
                hooks.append(
                    (results.index(id(example)), *hook, slice(first, first + len(closure)))
                )
                node.replace_all_uses_with(tensor)
                captured.graph.erase_node(node)
    captured.recompile()

    def register(given: Sequence[Any]) -> Sequence[Any]:
        for position, register_hook, body, where in hooks:
            register_hook(given[position], body, *given[where])
        return given[: len(results)]

    return register


class Dependencies:
    """Reads the autograd graph while AOTAutograd traces, and marks the intermediates' gradients."""

    def __init__(self, captured: fx.GraphModule, examples: Sequence[Any]) -> None:
        self._graph = captured.graph
        self._count = len(self._graph.output_node().args[0])
        self._is_leaf = [getattr(x, "is_leaf", True) for x in examples]
        self._sources: dict[int, set[int]] = {}
        """By position: the results that it is computed from, directly or not."""
        self._bases: dict[int, int] = {}
        self._parents: dict[int, int] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Restores the graph afterwards, since it also runs if compiling fails."""
        output = self._graph.output_node()
        original = output.args
        inputs = self._graph.find_nodes(op="placeholder")
        with self._graph.inserting_before(output):
            output.args = (self._graph.call_function(self._record, (original[0], inputs)),)
        try:
            yield
        finally:
            (added,), output.args = output.args, original
            self._graph.erase_node(added)

    def _record(self, results: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, ...]:
        pairs = zip(inputs, self._is_leaf, strict=True)
        changed = [x if not is_leaf and has_data_mutation(x) else None for x, is_leaf in pairs]
        tensors: list[Any] = [*results, *changed]
        made = {n: (x.grad_fn, x.output_nr) for n, x in enumerate(tensors) if _has_history(x)}
        if any(tensors[n]._backward_hooks for n in made):  # `hoist_hooks` has had to leave it.
            raise NotImplementedError(
                "`forward` hooks a result that it changes in place or makes in a checkpoint."
            )
        # One tensor may be given twice. Only its last position is traced.
        positions = {edge: n for n, edge in made.items()}
        repeats = {n: positions[edge] for n, edge in made.items() if positions[edge] != n}
        self._sources = {
            n: {positions[x] for x in _edges_behind(node) & positions.keys()}
            for (node, _), n in positions.items()
        }
        self._bases = {n: id(_base(tensors[n])) for n in made}
        self._parents = dict(self._views_of_views(tensors)) | repeats
        self._sources |= {n: {last, *self._sources[last]} for n, last in repeats.items()}
        for position in set().union(*self._sources.values()):
            _mark_gradient(tensors[position], position)
        return tuple(None if n in repeats else x for n, x in enumerate(results))

    def _views_of_views(self, tensors: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
        """AOTAutograd makes every view from its base, so the gradient would bypass the parent."""
        for position, sources in self._sources.items():
            views = [n for n in sources if self._bases[n] == self._bases[position]]
            parent = max(views, key=lambda n: len(self._sources[n]), default=None)
            if parent is not None and tensors[parent]._is_view():
                if len({(tensors[n].dtype, tensors[n].is_conj()) for n in (position, parent)}) > 1:
                    raise NotImplementedError("A result views another result as another type.")
                yield position, parent

    def levels(self, tangents: Mapping[int, Any]) -> Levels:
        """`tangents` has AOTAutograd's description of the output that each tangent belongs to."""
        own: dict[int | None, int] = {}
        of_base: dict[int | None, int] = {}
        for number, output in tangents.items():
            if isinstance(output, descriptors.IntermediateBaseAOTOutput):
                of_base[self._position(output.base_of)] = number
            else:
                own[self._position(output)] = number
        intermediates = set().union(*self._sources.values())
        if None in own or None in of_base:
            if intermediates:
                raise NotImplementedError(
                    "A result is computed from another, in a graph that returns a tensor subclass "
                    "or changes inputs that overlap."
                )
            return ()
        heights: dict[int, int] = {}
        levels: dict[int, list[GraphResult]] = {}
        for n in sorted(self._sources, key=lambda n: (len(self._sources[n]), n)):
            is_view = n not in own
            steps = (
                heights[x] + (not is_view or self._bases[x] != self._bases[n])
                for x in self._sources[n]
            )
            heights[n] = max(steps, default=0)
            tangent, parent = own.get(n, of_base.get(n)), self._parents.get(n) if is_view else None
            result = GraphResult(n, tangent, is_view, n in intermediates, parent)
            levels.setdefault(heights[n], []).append(result)
        return tuple(tuple(levels[height]) for height in range(len(levels)))

    def _position(self, output: object) -> int | None:
        match output:
            case descriptors.PlainAOTOutput(idx=index):
                return int(index)
            case descriptors.InputMutationAOTOutput(descriptors.PlainAOTInput(idx=index)):
                return self._count + int(index)
        return None


def _mark_gradient(result: Tensor, position: int) -> None:
    result.register_hook(lambda grad: None if grad is None else ours.gradient_of(grad, position))


def _has_history(result: object) -> bool:
    return getattr(result, "grad_fn", None) is not None


def _base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _edges_behind(node: Any) -> set[tuple[Any, int]]:
    found, pending = set(), [node]
    while pending:
        for edge in pending.pop().next_functions:
            if edge[0] is not None and edge not in found:
                found.add(edge)
                pending.append(edge[0])
    return found
