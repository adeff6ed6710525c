"""Refuses a variant that would break what the session's options require."""

from __future__ import annotations

from preheat.dtypes import DType
from preheat.errors import Fail, InvalidArgument
from preheat.options import Requirements
from preheat.plan import Compiled, PartitionedModel, PointerType, Step


def check_requirements(variant: Compiled | PartitionedModel, required: Requirements) -> None:
    if isinstance(variant, PartitionedModel):
        # Control flow computes nothing itself, and ONNX Runtime drives it from the host too.
        computed = (call for call in variant.host_calls() if not call.bodies)
        if required.gpu_only and (call := next(computed, None)):
            raise Fail(
                f"session.disable_cpu_ep_fallback is set, but {call} runs on the CPU, because "
                f"{call.reason}."
            )
    elif required.deterministic:
        for step in filter(_adds_floats_atomically, variant.plan.steps):
            nodes = ", ".join(f"{name!r} ({op_type})" for op_type, name in step.nodes)
            raise InvalidArgument(
                f"`use_deterministic_compute` is set, but on a GPU the scatter in {nodes} adds "
                "floats in no fixed order. Turn the option off, or run the model on the CPU."
            )


def _adds_floats_atomically(step: Step) -> bool:
    floats = {PointerType(DType.FLOAT32), PointerType(DType.FLOAT64)}
    return any(
        "tl.atomic_add(" in kernel.source and not floats.isdisjoint(kernel.parameters)
        for kernel in (launch.kernel for launch in step.launches)
    )
