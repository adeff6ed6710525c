"""ONNX Runtime's FusedAdam, on preheat's kernels."""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.optim.optimizer import ParamsT

from preheat.dtypes import Array
from preheat.plan.adam import Coefficients, Corrections
from preheat.training.adam_steps import Batch, step_for

Kind: TypeAlias = tuple[torch.device, torch.dtype]
State: TypeAlias = dict[str, Any]
_TYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64
_UNSUPPORTED = "amsgrad", "maximize"


class AdamWMode(enum.IntEnum):
    ADAM_L2_REGULARIZATION = 0
    """As `torch.optim.Adam`: the decay is added to the gradient."""
    ADAMW_TRANSFORMERS = 1
    """As Transformers' old AdamW: `eps` comes before the bias correction, and the decay last."""
    ADAMW_TORCH = 2
    """As `torch.optim.AdamW`."""


class FusedAdam(torch.optim.Optimizer):  # type: ignore[misc]
    """Multi-tensor Adam: all parameters of a type and device are updated together.

    The arguments and their defaults are ONNX Runtime's. The state has the form of
    `torch.optim.AdamW`'s, so either loads the other's.
    """

    param_groups: list[dict[str, Any]]
    _step_supports_amp_scaling = True
    """Has a GradScaler leave unscaling and skipping to the kernel, and so never synchronise."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        adam_w_mode: AdamWMode | int = AdamWMode.ADAMW_TRANSFORMERS,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "adam_w_mode": int(AdamWMode(adam_w_mode)),
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "set_grad_none": set_grad_none,
        }
        self._tables: dict[int, _PointerTable] = {}
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._tables = {}
        self.param_groups = [self.defaults | group for group in self.param_groups]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            _hyperparameters(self.defaults | param_group)
        super().add_param_group(param_group)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.defaults["set_grad_none"] if set_to_none is None else set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        work: defaultdict[Kind, list[Batch]] = defaultdict(list)
        updated: list[torch.Tensor] = []
        copies: list[torch.Tensor] = []  # They have to outlive the launch.
        for group in self.param_groups:
            live = [x for x in group["params"] if x.grad is not None]
            for kind, rows in self._rows(live, group, copies).items():
                work[kind].append(Batch(rows, *_hyperparameters(group)))
            updated += live
        for (device, dtype), batches in work.items():
            scale, overflow = (self._from_scaler(x, device) for x in ("grad_scale", "found_inf"))
            step_for(device, dtype)(batches, scale, overflow)
        torch.autograd.graph.increment_version(updated)
        return loss

    def _rows(
        self, live: Sequence[torch.Tensor], group: Mapping[str, Any], copies: list[torch.Tensor]
    ) -> dict[Kind, Array]:
        """The multi-tensor kernel's table: a row of five addresses and a length for each parameter.

        Tensors are checked again whenever the address of a parameter or of its state changes.
        Lists are compared with `map`, so that no Python loop runs in a usual step.
        """
        grads, states = [x.grad for x in live], list(map(self.state.__getitem__, live))
        table = self._tables.get(id(group))
        if not (table and table.matches(live, grads, states)):
            for number, (weights, state) in enumerate(zip(live, states, strict=True)):
                _prepare_state(weights, state, group)
                if not _is_like(weights, grads[number]):
                    grads[number] = _like(weights, grads[number])
            copies += grads
            table = self._tables[id(group)] = _PointerTable(live, states)
        return table.rows(grads)

    def _from_scaler(self, name: str, device: torch.device) -> torch.Tensor | None:
        given = getattr(self, name, None)
        if given is None:
            return None
        return torch.as_tensor(given).to(device, torch.float32, non_blocking=device.type != "cpu")


class _PointerTable:
    """The addresses of a group's parameters and states, after their layout has been checked."""

    def __init__(self, live: Sequence[torch.Tensor], states: Sequence[State]) -> None:
        self._addresses, self._layouts = _addresses(live, states), _layouts(live)
        weights, *state = self._addresses
        counts = [x.numel() for x in live]
        self._rows = np.array([weights, weights, *state, counts], np.int64).T
        self._kinds: defaultdict[Kind, list[int]] = defaultdict(list)
        for number, x in enumerate(live):
            self._kinds[x.device, x.dtype].append(number)

    def matches(
        self, live: Sequence[torch.Tensor], grads: Sequence[torch.Tensor], states: Sequence[State]
    ) -> bool:
        try:
            return _addresses(live, states) == self._addresses and _layouts(grads) == self._layouts
        except (KeyError, TypeError, RuntimeError):  # No state yet, or tensors of another sort.
            return False

    def rows(self, grads: Sequence[torch.Tensor]) -> dict[Kind, Array]:
        self._rows[:, 1] = list(map(torch.Tensor.data_ptr, grads))
        return {kind: self._rows[numbers] for kind, numbers in self._kinds.items()}


def _addresses(live: Sequence[torch.Tensor], states: Sequence[State]) -> list[list[int]]:
    columns = [live, *(map(itemgetter(x), states) for x in ("exp_avg", "exp_avg_sq", "step"))]
    return [list(map(torch.Tensor.data_ptr, column)) for column in columns]


def _layouts(tensors: Sequence[torch.Tensor]) -> list[list[Any]]:
    methods = torch.Tensor.get_device, torch.Tensor.numel, torch.Tensor.stride
    return [list(map(x, tensors)) for x in (attrgetter("dtype", "layout"), *methods)]


def _is_like(weights: torch.Tensor, other: torch.Tensor) -> bool:
    return other.layout is torch.strided and _layouts([other]) == _layouts([weights])


def _hyperparameters(group: Mapping[str, Any]) -> tuple[Coefficients, Corrections]:
    for option in _UNSUPPORTED:
        if group.get(option):
            raise RuntimeError(f"FusedAdam does not support {option}. Use torch.optim.AdamW.")
    rate, eps, decay = (float(group[name]) for name in ("lr", "eps", "weight_decay"))
    beta1, beta2 = map(float, group["betas"])
    for name, number in ("lr", rate), ("eps", eps), ("weight_decay", decay):
        if not number >= 0:
            raise ValueError(f"{name} is {number}, but must be 0 or more.")
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ValueError(f"betas are {beta1, beta2}, but each must be from 0 up to 1.")

    mode = AdamWMode(group["adam_w_mode"])
    l2, kept = (decay, 1.0) if mode is AdamWMode.ADAM_L2_REGULARIZATION else (0.0, 1 - rate * decay)
    early, late = 0.0, eps
    if mode is AdamWMode.ADAMW_TRANSFORMERS:
        rate, early, late = rate * kept, eps, 0.0
    corrects = group["bias_correction"]
    log1, log2 = (math.log(beta) if corrects and beta else -math.inf for beta in (beta1, beta2))
    plain = Coefficients(1.0, l2, 1 - beta1, beta2, 1 - beta2, kept, rate, early)
    return plain, Corrections(log1, log2, late)


def _prepare_state(weights: torch.Tensor, state: State, group: Mapping[str, Any]) -> None:
    """Make the state, or lay it out as the kernels need it."""
    data = weights.data
    if type(data) is not torch.Tensor or data.device.type not in ("cpu", "cuda"):
        raise TypeError(
            f"FusedAdam needs plain tensors on a CPU or GPU, but a parameter is a "
            f"{type(data).__name__} on {data.device}."
        )
    if data.dtype not in _TYPES:
        raise TypeError(f"FusedAdam needs real floats, but a parameter is {data.dtype}.")
    if not data.permute(sorted(range(data.ndim), key=data.stride, reverse=True)).is_contiguous():
        raise ValueError(
            f"FusedAdam needs parameters without gaps or overlaps, but one of shape "
            f"{tuple(data.shape)} has strides {data.stride()}. Make it contiguous."
        )
    # ONNX Runtime's checkpoints count steps by group.
    step = state.get("step", group.get("step", 0) if state else 0)
    state["step"] = torch.as_tensor(step).to(data.device, torch.float32).reshape(())
    for name in ("exp_avg", "exp_avg_sq"):
        average = state[name] if name in state else torch.zeros_like(data)
        if average.shape != data.shape:
            raise ValueError(
                f"{name} has shape {tuple(average.shape)}, but its parameter has "
                f"{tuple(data.shape)}. The optimizer's state is from another model."
            )
        state[name] = average if _is_like(data, average) else _like(data, average)


def _like(weights: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    if other.is_sparse:
        raise RuntimeError("FusedAdam does not support sparse gradients. Use SparseAdam for those.")
    return weights.new_empty_strided(weights.shape, weights.stride()).copy_(other.detach())
