"""Each way of walking trees, on each device, against the oracle."""

from functools import cache

import numpy as np
import pytest

from preheat.compiler import pipeline
from preheat.compiler.codegen import triton
from preheat.compiler.codegen.assemble import Selection, assemble
from preheat.compiler.codegen.template import SizeClasses
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.compiler.schedule import schedule
from preheat.plan import CPU_TARGETS
from preheat.runtime import cpu
from tests.support.forests import AWKWARD, MODES, ensemble, grow, regressor, rows_from
from tests.support.isolated import run_every_size_class
from tests.support.isolated_cpu import ARM_TOOLS, can_emulate_arm, run_guarded, run_on_arm
from tests.support.models import CPU, assert_close, open_session, plan_for
from tests.support.oracle import run_oracle
from tests.support.tuning import EXHAUSTIVE, session_with

MANY = np.append(np.linspace(-9, 9, 700), np.nan)
"""More thresholds for a feature than one byte can rank."""


@cache
def forest(name):
    """A model, the numbers that its features take, and their type."""
    match name:
        case "boosted":
            return regressor(grow(67, 6, pool=MANY, modes=MODES[:6])), MANY, np.float32
        case "by-target":
            roots = grow(21, 3, targets=lambda tree, _: [tree % 3])
            return regressor(roots, n_targets=3, aggregate_function="MIN"), AWKWARD, np.float32
        case "wide-leaves":
            roots = grow(3, 4, targets=lambda *_: range(35))
            return regressor(roots, n_targets=35, aggregate_function="MAX"), AWKWARD, np.float32
        case "deep":
            return regressor(grow(2, 11, pool=MANY)), MANY, np.float32
        case "sets":
            return ensemble(grow(9, 2, modes=MODES), np.float64), AWKWARD, np.float64
        case "only-leaves":
            return regressor(grow(2, 0)), AWKWARD, np.float32


@pytest.fixture(params=["boosted", "by-target", "wide-leaves", "deep", "sets", "only-leaves"])
def name(request):
    return request.param


def calls_of(name, counts):
    model, pool, dtype = forest(name)
    calls = [rows_from(pool, count, dtype) for count in counts]
    return model, calls, [run_oracle(model, feeds) for feeds in calls]


def check_cpu(name, target, run):
    model, calls, expected = calls_of(name, (300, 1, 0))
    draft = pipeline.draft_for(lower(read_model(model), calls[0]), target)
    (trees,) = (template for template in draft.templates if template.kind == "trees")
    descent, *sweeps = sorted(trees.candidates(), key=str)
    assert bool(sweeps) == (name not in ("deep", "only-leaves"))
    for choice in (descent, *sweeps[::2]):

        def select(template, choice=choice):
            own = template is trees
            return Selection(SizeClasses((choice,)) if own else template.size_classes())

        for got, want in zip(run(assemble(draft, select), calls), expected, strict=True):
            assert_close(got, want, 0)


@pytest.mark.parametrize("instruction_set", cpu.host.runnable_targets())
def test_cpu_kernels_match_oracle_and_stay_inside_their_buffers(name, instruction_set):
    check_cpu(name, cpu.host.runnable_targets()[instruction_set], run_guarded)


@pytest.mark.integration
@pytest.mark.skipif(not can_emulate_arm(), reason=f"needs {', '.join(ARM_TOOLS)}")
def test_neon_kernels_match_oracle_under_emulation(tmp_path):
    check_cpu("by-target", CPU_TARGETS["neon"], lambda *job: run_on_arm(*job, tmp_path))


def test_gpu_kernels_match_oracle(cuda, name):
    model, calls, _ = calls_of(name, (35, 1, 0))
    for feeds, outputs in run_every_size_class(model, calls):
        assert_close(outputs, run_oracle(model, feeds), 0)


def test_64_bit_offsets_match_oracle(provider, monkeypatch):
    monkeypatch.setattr(schedule, "INT32_INDEX_LIMIT", -1)
    model, (feeds,), (expected,) = calls_of("by-target", [40])
    assert_close(open_session(model, provider).run(None, feeds), expected, 0)


@pytest.mark.integration
def test_gpu_kernels_build():
    pytest.importorskip("triton")
    plans = [plan_for(forest(name)[0]) for name in ("wide-leaves", "deep", "sets")]
    kernels = [kernel for plan in plans for kernel in plan.kernels if kernel.name == "trees"]
    assert triton.build(kernels, plans[0].target).keys() == set(kernels)


def test_a_row_gives_the_same_bits_in_any_batch():
    model, (feeds,), _ = calls_of("boosted", [3000])
    session = open_session(model, CPU)
    (whole,) = session.run(None, feeds)
    for rows in (1, 9, 129):
        assert_close(session.run(None, {"x": feeds["x"][-rows:]}), [whole[-rows:]], 0)


def test_many_rows_sweep_small_trees_and_few_descend_them():
    draft = pipeline.draft_for(lower(read_model(forest("boosted")[0]), None), cpu.host_target())
    (step,) = (step for step in assemble(draft).steps if step.kind == "trees")
    few, many = (launch.summary for launch in step.launches)
    assert "descent" in few
    assert "sweep" in many


def test_every_candidate_of_a_search_passes_its_check(provider):
    model, (feeds,), (expected,) = calls_of("by-target", [40])
    session = session_with(EXHAUSTIVE, provider, model)
    session._backend.observe = (tasks := []).append
    assert_close(session.run(None, feeds), expected, 0)
    assert max(len(task.outcome.seconds) for task in tasks) > 2
    assert not any(task.outcome.rejected for task in tasks)
