"""ONNX Runtime's FusedAdam, on preheat's kernels."""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

import torch
from torch.optim.optimizer import ParamsT

from preheat.reference.adam import Coefficients, Corrections
from preheat.training.adam_steps import Batch, Row, step_for

Form: TypeAlias = tuple[torch.device, torch.dtype, int, tuple[int, ...]]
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
    """Adam, with all parameters of a type and device updated together.

    The arguments and their defaults are ONNX Runtime's. The state has the form of
    `torch.optim.AdamW`'s, so either loads the other's.
    """

    param_groups: list[dict[str, Any]]
    _step_supports_amp_scaling = True
    """So a GradScaler leaves unscaling and skipping to the kernel, and waits for nothing."""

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
        self._checked: dict[int, Hashable] = {}
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._checked = {}
        self.param_groups = [self.defaults | group for group in self.param_groups]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            _numbers(self.defaults | param_group)
        super().add_param_group(param_group)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.defaults["set_grad_none"] if set_to_none is None else set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        work: defaultdict[tuple[torch.device, torch.dtype], list[Batch]] = defaultdict(list)
        moved, copies = [], []  # The copies of gradients have to outlive the launch.
        for group in self.param_groups:
            rows: defaultdict[tuple[torch.device, torch.dtype], list[Row]] = defaultdict(list)
            for weights in group["params"]:
                if (grads := weights.grad) is not None:
                    form = _form(weights)
                    if grads.is_sparse or _form(grads) != form:
                        copies.append(grads := _like(weights, grads))
                    rows[form[:2]].append(self._row(weights, grads, form, group))
                    moved.append(weights)
            for kind, some in rows.items():
                work[kind].append(Batch(some, *_numbers(group)))
        for (device, dtype), batches in work.items():
            scale, overflow = (self._from_scaler(x, device) for x in ("grad_scale", "found_inf"))
            step_for(device, dtype)(batches, scale, overflow)
        torch.autograd.graph.increment_version(moved)
        return loss

    def _row(
        self, weights: torch.Tensor, grads: torch.Tensor, form: Form, group: Mapping[str, Any]
    ) -> Row:
        """Kernels see only addresses, so whenever one changes, what lies there is checked."""
        state, address = self.state[weights], weights.data_ptr()
        try:
            held = _addresses(state)
            is_known = self._checked[id(weights)] == (address, held, form)
        except (KeyError, AttributeError):
            is_known = False
        if not is_known:
            _settle(weights, state, group)
            held = _addresses(state)
            self._checked[id(weights)] = address, held, form
        return address, grads.data_ptr(), *held, form[2]

    def _from_scaler(self, name: str, device: torch.device) -> torch.Tensor | None:
        given = getattr(self, name, None)
        if given is None:
            return None
        return torch.as_tensor(given).to(device, torch.float32, non_blocking=device.type != "cpu")


def _form(x: torch.Tensor) -> Form:
    return x.device, x.dtype, x.numel(), x.stride()


def _addresses(state: Mapping[str, torch.Tensor]) -> tuple[int, int, int]:
    return state["exp_avg"].data_ptr(), state["exp_avg_sq"].data_ptr(), state["step"].data_ptr()


def _numbers(group: Mapping[str, Any]) -> tuple[Coefficients, Corrections]:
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


def _settle(weights: torch.Tensor, state: dict[str, Any], group: Mapping[str, Any]) -> None:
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
    state["step"] = torch.as_tensor(step).to(data.device, torch.float32, copy=True).reshape(())
    for name in ("exp_avg", "exp_avg_sq"):
        average = state[name] if name in state else torch.zeros_like(data)
        if average.shape != data.shape:
            raise ValueError(
                f"{name} has shape {tuple(average.shape)}, but its parameter has "
                f"{tuple(data.shape)}. The optimizer's state is from another model."
            )
        state[name] = average if _form(average) == _form(data) else _like(data, average)


def _like(weights: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    if other.is_sparse:
        raise RuntimeError("FusedAdam does not support sparse gradients. Use SparseAdam for those.")
    return weights.new_empty_strided(weights.shape, weights.stride()).copy_(other.detach())
