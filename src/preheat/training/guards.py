"""Guards that Dynamo leaves out to save time, and without which it ignores changes to a model."""

from __future__ import annotations

import inspect
import itertools
import types
from collections.abc import Collection, Sequence

from torch import fx
from torch._dynamo import config
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GlobalSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import Guard, Source, TracingContext
from torch.nn.modules import module as nn_module

_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_GLOBAL_HOOKS = (
    "_global_forward_pre_hooks",
    "_global_forward_hooks",
    "_global_backward_pre_hooks",
    "_global_backward_hooks",
)


def guard_modules(captured: fx.GraphModule) -> None:
    """Have Dynamo recompile when a module's hooks, class or tensors change."""
    guards = [*TracingContext.get().guards_context.dynamo_guards]
    _guard_changes_in_place(guards)
    _guard_hooks(guards)
    _guard_classes(captured)


def _guard_changes_in_place(guards: Sequence[Guard]) -> None:
    """PyTorch 2.11 skips the guards on what an unchanged dictionary holds, by its version tag.

    So it misses a new `requires_grad`, `data` or `__class__`. A back end cannot patch the two
    options that decide this, because the guards are built after it has returned.
    """
    for guard in guards if config.skip_tensor_guards_with_matching_dict_tags else ():
        if guard.create_fn_name() == "TENSOR_MATCH":
            # A tensor that has a guard on any attribute is always checked, in full.
            source = AttrSource(guard.originating_source, "requires_grad")
            install_guard(source.make_guard(GuardBuilder.CONSTANT_MATCH))
    install_guard(_source_of(nn_module).make_guard(_skip_no_module))


def _skip_no_module(builder: GuardBuilder, _: Guard) -> None:
    builder.guard_manager.find_tag_safe_roots = lambda: None


def _guard_hooks(guards: Sequence[Guard]) -> None:
    empty = {
        x.originating_source
        for x in guards
        if x.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT
    }
    for guard in guards:
        source = guard.originating_source
        if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
            if _describes_no_hook(source, empty):
                TracingContext.get().guards_context.dynamo_guards.inner.discard(guard)
            else:
                install_guard(source.make_guard(GuardBuilder.SEQUENCE_LENGTH))
        elif isinstance(source, AttrSource) and source.member in _FORWARD_HOOKS:
            install_guard(source.base.make_guard(_match_order))
    for name in _GLOBAL_HOOKS:
        source = AttrSource(_source_of(nn_module), name)
        install_guard(source.make_guard(GuardBuilder.SEQUENCE_LENGTH))


def _describes_no_hook(table: AttrSource, empty: Collection[Source]) -> bool:
    """Which hooks take keywords is of no account while a guard says that there are no hooks."""
    hooks = table.member.removesuffix("_with_kwargs")
    return hooks != table.member and AttrSource(table.base, hooks) in empty


def _match_order(builder: GuardBuilder, guard: Guard) -> None:
    """Dynamo checks hooks in the order that they were added, which `prepend=True` departs from."""
    expected = _order(builder.get(guard))
    if any(len(positions) > 1 for positions in expected):
        builder.get_guard_manager(guard).add_lambda_guard(
            lambda now: _order(now) == expected, [f"hooks of {guard.name}"], guard.user_stack
        )


def _order(module: object) -> list[list[int]]:
    """The pre-hooks and the hooks in the order that they run, each as its rank by age."""
    tables = (getattr(module, name, {}) for name in _FORWARD_HOOKS)
    return [[[*dict.keys(hooks)].index(key) for key in hooks] for hooks in tables]


def _guard_classes(captured: fx.GraphModule) -> None:
    stacks = (node.meta.get("nn_module_stack", {}) for node in captured.graph.nodes)
    classes = {cls for stack in stacks for _, cls in stack.values()}
    for cls, name in itertools.product(classes, ("forward", "__call__")):
        # Another kind of attribute may be a new object each time that it is read.
        if isinstance(inspect.getattr_static(cls, name, None), types.FunctionType):
            install_guard(AttrSource(_source_of(cls), name).make_guard(GuardBuilder.ID_MATCH))


def _source_of(thing: object) -> GlobalSource:
    output = InstructionTranslator.current_tx().output
    return GlobalSource(output.install_global_by_id("__preheat_guarded", thing))
