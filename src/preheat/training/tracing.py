"""From a graph of Dynamo's to forward and backward traces, by way of AOTAutograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from preheat.plan import AtenGraph
from preheat.training import importing, operators
from preheat.training.names import Names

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


class Wrapped(NamedTuple):
    """Traces that only AOTAutograd's own wrapper can run."""

    run: Callable[..., Any]
    gradients: dict[int, int]
    """For each gradient among the backward trace's inputs, its output of the autograd node."""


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
    with settings, operators.own_attention(captured):
        wrapper: Callable[..., Any] = aot_module_simplified(
            captured,
            examples,
            fw_compiler=compiler,
            bw_compiler=compiler,
            partition_fn=partition,
            decompositions=_decompositions(),
        )
    return _plain(traces, facts[0], examples) or Wrapped(wrapper, _gradients(graphs, facts[0]))


def _gradients(graphs: Sequence[fx.Graph], facts: Any) -> dict[int, int]:
    # Tokens and tensor subclasses give the node other outputs than the forward graph has.
    if len(graphs) < 2 or facts.tokens or _has_subclass_outputs(facts):
        return {}
    outputs = graphs[0].output_node().meta["desc"]
    inputs = (x.meta.get("desc") for x in graphs[1].find_nodes(op="placeholder"))
    return {n: outputs.index(x.output) for n, x in enumerate(inputs) if x and x.is_tangent()}


def _has_subclass_outputs(facts: Any) -> bool:
    subclass = torch._functorch._aot_autograd.schemas.SubclassCreationMeta
    return any(isinstance(x, subclass) for x in facts.subclass_fw_graph_out_meta)


def _plain(traces: Sequence[AtenGraph], facts: Any, examples: Sequence[Any]) -> Traces | None:
    forward, backward = (*traces, None)[:2]
    assert forward is not None
    differentiable = tuple(bool(backward and x.requires_grad) for x in facts.output_info)
    saved = len(forward.outputs) - len(differentiable)
    is_plain = (
        forward.inputs == len(examples)
        and all(map(is_plain_value, examples))
        and not any(x.mutates_data or x.mutates_metadata for x in facts.input_info)
        and all(x.output_type.name in _OWN_MEMORY for x in facts.output_info)
        and not _has_subclass_outputs(facts)
        and not (facts.tokens or facts.num_graphsafe_rng_states)
        and facts.grad_enabled_mutation is None
        and (backward.inputs == saved + sum(differentiable) if backward else saved == 0)
    )
    return Traces(forward, backward, differentiable) if is_plain else None


def is_plain_value(example: object) -> bool:
    fake = torch._subclasses.FakeTensor
    return type(example) in (torch.Tensor, torch.nn.Parameter, fake, torch.SymInt, int)


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import get_decompositions

    aten = torch.ops.aten
    theirs = get_decompositions([getattr(aten, name) for name in _DECOMPOSED.split()])
    return {**theirs, aten.native_dropout.default: operators.dropout}
