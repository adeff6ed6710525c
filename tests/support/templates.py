"""Reaches all of a template's kernels: every size class on a GPU, and every candidate."""

from preheat.compiler.codegen.assemble import Selection, assemble
from preheat.compiler.codegen.template import SizeClasses
from tests.support.isolated import run_every_size_class
from tests.support.layers import LAYERS
from tests.support.models import assert_close
from tests.support.oracle import run_oracle

# Values are rounded between kernels, and tensor cores round their operands.
ROUNDING = {"float32": 2e-5, "tf32": 8e-3, "float16": 8e-3, "bfloat16": 6e-2}


def check(name, dtype, tolerance, use_tf32=False):
    model = LAYERS[name].model(dtype)
    for feeds, outputs in run_every_size_class(model, LAYERS[name].calls(dtype), use_tf32):
        assert_close(outputs, run_oracle(model, feeds), tolerance)


def candidate_plans(draft):
    """A plan with each step's first candidate for all sizes, one with its second, and so on."""
    for number in range(max(len(template.candidates()) for template in draft.templates)):

        def select(template, number=number):
            return Selection(SizeClasses(tuple(template.candidates()[: number + 1][-1:])))

        yield assemble(draft, select)
