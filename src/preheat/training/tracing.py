"""From a graph of Dynamo's to forward and backward traces, by way of AOTAutograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import TangentAOTInput

from preheat.plan import AtenGraph
from preheat.training import importing, operators
from preheat.training.names import Names
from preheat.training.results import Dependencies, Levels

_DECOMPOSED = """
    _log_softmax _fused_rms_norm _fused_rms_norm_backward _safe_softmax addcdiv addcmul
    binary_cross_entropy_with_logits elu elu_backward hardsigmoid hardsigmoid_backward hardswish
    hardswish_backward hardtanh hardtanh_backward leaky_relu leaky_relu_backward lerp mish
    mish_backward mse_loss mse_loss_backward softplus softplus_backward
"""
"""PyTorch's own decompositions of these fuse well. A log-softmax's shows what need not be saved."""
_OWN_MEMORY = ("non_alias", "unsafe_view_alias")


class Traces(NamedTuple):
    """The forward trace gives the results, then what is saved: tensors first, and then numbers.

    The backward one takes those numbers, those tensors, and the results' gradients.
    """

    forward: AtenGraph
    backward: AtenGraph | None
    differentiable: tuple[bool, ...]
    """For each result."""
    levels: Levels


class Wrapped(NamedTuple):
    """Traces that only AOTAutograd's own wrapper can run."""

    run: Callable[..., Any]
    backward: AtenGraph | None
    tangents: dict[int, int]
    """For each tangent of the backward graph, the output of the autograd node that it is for."""
    levels: Levels


def trace(
    captured: fx.GraphModule,
    examples: Sequence[Any],
    names: Names,
    runner_for: Callable[[AtenGraph], Callable[[list[Any]], list[Any]]],
) -> Traces | Wrapped:
    """Where inputs change or results share memory, AOTAutograd's own wrapper has to run them."""
    from torch._functorch import config
    from torch._functorch.aot_autograd import aot_module_simplified

    from preheat.training.rematerialization import partition

    context = torch._guards.TracingContext.get()
    traces: list[AtenGraph] = []
    graphs: list[fx.Graph] = []
    facts: list[Any] = []

    def compiler(module: fx.GraphModule, _: object) -> Callable[[list[Any]], list[Any]]:
        if not traces:
            facts.append(context.fw_metadata)
            operators.draw_seeds_at_once(module.graph)
        graphs.append(module.graph)
        traces.append(importing.read(module, names))
        run = functools.partial(runner_for(traces[-1]))
        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    # Under DistributedDataParallel, Dynamo would otherwise expect a first call on fake tensors.
    context.fakify_first_call = False
    # As in eager PyTorch, the backward pass is outside autocast.
    settings = config.patch(
        backward_pass_autocast="off", force_non_lazy_backward_lowering=True, donated_buffer=False
    )
    dependencies = Dependencies(captured, examples)
    with settings, operators.own_attention(captured), dependencies.recording():
        wrapper: Callable[..., Any] = aot_module_simplified(
            captured,
            examples,
            fw_compiler=compiler,
            bw_compiler=compiler,
            partition_fn=partition,
            decompositions=_decompositions(),
        )
    forward, backward = traces[0], traces[1] if len(traces) > 1 else None
    inputs = (
        x.meta.get("desc") for graph in graphs[1:] for x in graph.find_nodes(op="placeholder")
    )
    tangents = {n: x.output for n, x in enumerate(inputs) if isinstance(x, TangentAOTInput)}
    levels = dependencies.levels(tangents)
    differentiable = tuple(bool(backward and x.requires_grad) for x in facts[0].output_info)
    if _is_plain(traced := Traces(forward, backward, differentiable, levels), facts[0], examples):
        return traced
    has_subclasses = _has_subclass_outputs(facts[0])
    if len(levels) > 1 and (has_subclasses or facts[0].num_graphsafe_rng_states):
        raise NotImplementedError(
            "A result is computed from another, in a graph with tensor subclasses or RNG states."
        )
    # Whatever `donated_buffer` was while tracing, the wrapper would refuse `retain_graph=True`.
    facts[0].bw_donated_idxs = []
    if has_subclasses:
        return Wrapped(wrapper, backward, {}, levels)
    outputs = graphs[0].output_node().meta["desc"][len(facts[0].tokens) :]
    return Wrapped(wrapper, backward, {n: outputs.index(x) for n, x in tangents.items()}, levels)


def _has_subclass_outputs(facts: Any) -> bool:
    subclass = torch._functorch._aot_autograd.schemas.SubclassCreationMeta
    return any(isinstance(x, subclass) for x in facts.subclass_fw_graph_out_meta)


def _is_plain(traces: Traces, facts: Any, examples: Sequence[Any]) -> bool:
    forward, backward, differentiable, _ = traces
    saved = len(forward.outputs) - len(differentiable)
    return (
        forward.inputs == len(examples)
        and all(map(is_plain_value, examples))
        and not any(x.mutates_data or x.mutates_metadata for x in facts.input_info)
        and all(x.output_type.name in _OWN_MEMORY for x in facts.output_info)
        and not _has_subclass_outputs(facts)
        and not (facts.tokens or facts.num_graphsafe_rng_states)
        and facts.grad_enabled_mutation is None
        and (backward.inputs == saved + sum(differentiable) if backward else saved == 0)
    )


def is_plain_value(example: object) -> bool:
    fake = torch._subclasses.FakeTensor
    return type(example) in (torch.Tensor, torch.nn.Parameter, fake, torch.SymInt, int)


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import get_decompositions

    aten = torch.ops.aten
    theirs = get_decompositions([getattr(aten, name) for name in _DECOMPOSED.split()])
    return {**theirs, aten.native_dropout.default: operators.dropout}
