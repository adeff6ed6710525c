"""Templates register for a primitive and a kind of target, and say what they can run."""

import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest

from preheat.compiler import ir, pipeline
from preheat.compiler.codegen.template import Declined, SizeClasses, implements
from preheat.compiler.codegen.triton.scan import Scan
from preheat.compiler.codegen.triton.template import Tile
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.compiler.tuning.keys import tuning_key
from preheat.errors import Fail
from preheat.options import CompileOptions
from preheat.plan import CPU_TARGETS, GpuTarget
from tests.support.isolated import run_lowered
from tests.support.models import assert_close, noise, parse_model

HOPPER = GpuTarget.named("sm_90")


class PrefixSum(ir.Scan):
    """A primitive that only this file has templates for."""


@dataclass(frozen=True)
class WideTile(Tile):
    pass


@implements(PrefixSum, on=GpuTarget, priority=1)
class WideRows(Scan):
    def can_run(self):
        return self.group.anchor.shape[1] >= 64 or Declined("its rows are short")

    def size_classes(self):
        return SizeClasses((WideTile(1, 64),))

    def size_classes_over(self, fallback):
        return SizeClasses((*fallback.choices, WideTile(1, 64)), self.group.anchor.shape[0], (4,))


@implements(PrefixSum, on=GpuTarget)
class AnyRows(Scan):
    def can_run(self):
        return self.group.anchor.shape[1] > 2 or Declined("it has nothing to carry")


def prefix_sum(width):
    text = f"f (float[n, {width}] x) => (float[n, {width}] y) {{ y = CumSum(x, axis) }}"
    lowered = lower(read_model(parse_model(text, {"axis": 1})), None)
    (y,) = lowered.graph.outputs
    own = ir.Value(PrefixSum(y.op.op, y.op.axis), y.inputs, y.dtype, y.shape)
    return replace(lowered, graph=ir.Graph((own,)))


def template_for(width, target=HOPPER):
    (template,) = pipeline.draft_for(prefix_sum(width), target, CompileOptions()).templates
    return template


def test_a_template_that_declines_is_passed_over():
    assert type(template_for(8)) is AnyRows


def test_templates_that_can_all_run_share_the_size_classes_and_the_search():
    both = template_for(100)
    assert [type(x) for x in both.size_classes().choices] == [Tile, WideTile]
    assert {type(x) for x in both.candidates()} == {Tile, WideTile}
    assert type(both.safe_choice()) is Tile
    assert tuning_key(both) == tuning_key(AnyRows(both.schedule, both.group, HOPPER))


def test_each_template_of_a_step_runs(cuda):
    results = list(run_lowered(prefix_sum(100), [{"x": noise(6, 100)}]))
    assert len(results) == 2
    for feeds, (y,) in results:
        assert_close(y, np.cumsum(feeds["x"], 1))


def test_the_error_gives_each_reason():
    reasons = "AnyRows declines: it has nothing to carry. WideRows declines: its rows are short."
    with pytest.raises(Fail, match=f"No template can run this PrefixSum on sm_90. {reasons}"):
        template_for(2)


def test_a_template_serves_only_its_kind_of_target():
    with pytest.raises(Fail, match="No template can run this PrefixSum"):
        template_for(8, CPU_TARGETS["avx2"])


@pytest.mark.integration
@pytest.mark.parametrize(
    ("target", "own", "other"),
    [("CPU_TARGETS['avx2']", "llvm", "triton"), ("GpuTarget.named('sm_90')", "triton", "llvm")],
)
def test_a_compile_imports_only_its_own_templates(target, own, other):
    program = f"""
import sys
from preheat.compiler import pipeline
from preheat.compiler.codegen.assemble import assemble
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.options import CompileOptions
from preheat.plan import CPU_TARGETS, GpuTarget
lowered = lower(read_model(sys.stdin.buffer.read()), None)
assemble(pipeline.draft_for(lowered, {target}, CompileOptions()))
print(*sys.modules)"""
    model = parse_model("f (float[n, 8] x) => (float[n, 8] y) { y = Relu(x) }")
    printed = subprocess.check_output([sys.executable, "-c", program], input=model)
    assert f"preheat.compiler.codegen.{own}.template" in printed.decode().split()
    assert f"preheat.compiler.codegen.{other}.template" not in printed.decode().split()
