"""Traces a graph of Dynamo's with AOTAutograd, into a forward and a backward ATen graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import TangentAOTInput

from preheat.compiler.frontend.aten.graph import AtenGraph
from preheat.training import fx_reader, operators
from preheat.training.names import Names
from preheat.training.results import Dependencies, Levels

_DECOMPOSED = """
    _log_softmax _fused_rms_norm _fused_rms_norm_backward _safe_softmax addcdiv addcmul
    binary_cross_entropy_with_logits elu elu_backward hardsigmoid hardsigmoid_backward hardswish
    hardswish_backward hardtanh hardtanh_backward leaky_relu leaky_relu_backward lerp mish
    mish_backward mse_loss mse_loss_backward softplus softplus_backward
"""
"""Operators for which PyTorch's decomposition fuses well, or lets less be saved (log-softmax)."""
_OWN_MEMORY = ("non_alias", "unsafe_view_alias")


class AotGraphs(NamedTuple):
    """A forward and a backward graph that run without AOTAutograd's runtime wrapper.

    The forward graph gives the results, the saved tensors and the saved sizes. The backward graph
    takes those sizes, those tensors, and a tangent for each differentiable result.
    """

    forward: AtenGraph
    backward: AtenGraph | None
    differentiable: tuple[bool, ...]
    """For each result."""
    levels: Levels


class WrappedGraphs(NamedTuple):
    """Graphs that change their inputs or return aliases, and so need AOTAutograd's wrapper."""

    run: Callable[..., Any]
    backward: AtenGraph | None
    tangents: dict[int, int]
    """For each tangent of the backward graph, the output of the autograd node that it is for."""
    levels: Levels


def trace(
    captured: fx.GraphModule,
    examples: Sequence[Any],
    names: Names,
    runner_for: Callable[[AtenGraph, int], Callable[[list[Any]], list[Any]]],
) -> AotGraphs | WrappedGraphs:
    """`runner_for` gives the function that AOTAutograd's wrapper is to call for each graph.

    It is also told how many of the forward graph's outputs come before those that are saved.
    """
    from torch._functorch import config
    from torch._functorch.aot_autograd import aot_module_simplified

    from preheat.training.rematerialization import partition

    context = torch._guards.TracingContext.get()
    graphs: list[AtenGraph] = []
    fx_graphs: list[fx.Graph] = []
    metadata: Any = None

    def compiler(module: fx.GraphModule, _: object) -> Callable[[list[Any]], list[Any]]:
        nonlocal metadata
        if not graphs:
            metadata = context.fw_metadata
            operators.draw_seeds_at_once(module.graph)
        fx_graphs.append(module.graph)
        graphs.append(fx_reader.read(module, names))
        run = functools.partial(runner_for(graphs[-1], metadata.num_forward))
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
    backward = graphs[1] if len(graphs) > 1 else None
    tangents = _tangents(fx_graphs[1]) if backward else {}
    levels = dependencies.levels(tangents)
    differentiable = tuple(bool(backward and x.requires_grad) for x in metadata.output_info)
    plain = AotGraphs(graphs[0], backward, differentiable, levels)
    if _is_plain(plain, metadata, examples):
        return plain

    has_subclasses = _has_subclass_outputs(metadata)
    if len(levels) > 1 and (has_subclasses or metadata.num_graphsafe_rng_states):
        raise NotImplementedError(
            "A result is computed from another, in a graph with tensor subclasses or RNG states."
        )
    # Whatever `donated_buffer` was while tracing, the wrapper would refuse `retain_graph=True`.
    metadata.bw_donated_idxs = []
    # The autograd node has no outputs for effect tokens, and only one for each tensor subclass.
    outputs = fx_graphs[0].output_node().meta["desc"][len(metadata.tokens) :]
    numbers = {} if has_subclasses else {n: outputs.index(x) for n, x in tangents.items()}
    return WrappedGraphs(wrapper, backward, numbers, levels)


def _tangents(backward: fx.Graph) -> dict[int, Any]:
    """By input: AOTAutograd's description of the forward output that each tangent is for."""
    inputs = (x.meta.get("desc") for x in backward.find_nodes(op="placeholder"))
    return {n: x.output for n, x in enumerate(inputs) if isinstance(x, TangentAOTInput)}


def _has_subclass_outputs(metadata: Any) -> bool:
    subclass = torch._functorch._aot_autograd.schemas.SubclassCreationMeta
    return any(isinstance(x, subclass) for x in metadata.subclass_fw_graph_out_meta)


def _is_plain(graphs: AotGraphs, metadata: Any, examples: Sequence[Any]) -> bool:
    forward, backward, differentiable, _ = graphs
    saved = len(forward.outputs) - len(differentiable)
    return (
        forward.inputs == len(examples)
        and all(map(is_plain_value, examples))
        and not any(x.mutates_data or x.mutates_metadata for x in metadata.input_info)
        and all(x.output_type.name in _OWN_MEMORY for x in metadata.output_info)
        and not _has_subclass_outputs(metadata)
        and not (metadata.tokens or metadata.num_graphsafe_rng_states)
        and metadata.grad_enabled_mutation is None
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
