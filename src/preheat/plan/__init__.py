"""The contract between the compiler and the runtime."""

from preheat.plan.interface import Declaration, Interface, Metadata
from preheat.plan.plan import Binary, Buffer, Kernel, Launch, Plan, Space, Step, Tensor
from preheat.plan.signature import Signature
from preheat.plan.target import Target

__all__ = [
    "Binary",
    "Buffer",
    "Declaration",
    "Interface",
    "Kernel",
    "Launch",
    "Metadata",
    "Plan",
    "Signature",
    "Space",
    "Step",
    "Target",
    "Tensor",
]
