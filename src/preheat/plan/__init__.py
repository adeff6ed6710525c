"""The contract between the compiler and the runtime."""

from preheat.plan.deferred import Deferred, Recipe
from preheat.plan.faults import divisor_site, fault_error
from preheat.plan.gpus import GpuTarget
from preheat.plan.interface import Declaration, Interface, Metadata
from preheat.plan.plan import DRAW, Compiled, Plan, Tensor
from preheat.plan.script import Body, HostCall, Script, Segment, Stage
from preheat.plan.signature import Signature
from preheat.plan.steps import (
    Binary,
    Buffer,
    Call,
    Exchange,
    Kernel,
    Launch,
    Repeat,
    Space,
    Step,
    size_class,
)
from preheat.plan.target import CPU_TARGETS, CpuTarget, Target
from preheat.plan.trace import Named, Operation, Ref, TensorType, Trace

__all__ = [
    "CPU_TARGETS",
    "DRAW",
    "Binary",
    "Body",
    "Buffer",
    "Call",
    "Compiled",
    "CpuTarget",
    "Declaration",
    "Deferred",
    "Exchange",
    "GpuTarget",
    "HostCall",
    "Interface",
    "Kernel",
    "Launch",
    "Metadata",
    "Named",
    "Operation",
    "Plan",
    "Recipe",
    "Ref",
    "Repeat",
    "Script",
    "Segment",
    "Signature",
    "Space",
    "Stage",
    "Step",
    "Target",
    "Tensor",
    "TensorType",
    "Trace",
    "divisor_site",
    "fault_error",
    "size_class",
]
