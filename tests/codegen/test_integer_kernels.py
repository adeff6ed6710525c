"""Integer matmuls are exact, on every instruction set and on tensor cores."""

import re

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from preheat.compiler import pipeline
from preheat.compiler.codegen import triton
from preheat.compiler.codegen.assemble import assemble
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.plan import CPU_TARGETS, GpuTarget
from preheat.runtime.cpu import host_target
from tests.support.fakes.x86 import real_or_emulated
from tests.support.isolated import run_every_size_class
from tests.support.isolated_cpu import ARM_TOOLS, can_emulate_arm, run_guarded, run_on_arm
from tests.support.models import assert_close, plan_for
from tests.support.oracle import run_oracle
from tests.support.quantized import EXACT, bell_shaped, dense
from tests.support.templates import candidate_plans
from tests.tiers import in_integration

ARM = [name for name, target in CPU_TARGETS.items() if not target.is_x86]
X86 = [name for name in CPU_TARGETS if name not in {*ARM, "avx512-bf16"}]
"""That one has the same integer kernels as `avx512-vnni`."""


def draft_of(name, target):
    return pipeline.draft_for(lower(read_model(EXACT[name].model()), None), target)


def check(name, results):
    for feeds, got in zip(EXACT[name].calls(), results, strict=True):
        assert_close(got, run_oracle(EXACT[name].model(), feeds))


@pytest.mark.parametrize("name", EXACT)
def test_oracle_matches_onnx(name):
    """Not ONNX Runtime, whose sums saturate on processors without VNNI."""
    evaluator = ReferenceEvaluator(onnx.load_from_string(EXACT[name].model()))
    check(name, [evaluator.run(None, feeds) for feeds in EXACT[name].calls()])


@pytest.mark.parametrize("target", [x if x == "avx2" else in_integration(x) for x in X86])
@pytest.mark.parametrize("name", EXACT)
def test_x86_matmuls_are_exact_and_stay_inside_their_buffers(name, target, monkeypatch):
    """Instructions that this processor lacks are compiled, and then run by their definitions."""
    plan = assemble(draft_of(name, real_or_emulated(target, monkeypatch)))
    check(name, run_guarded(plan, EXACT[name].calls()))


def _on_the_limits():
    """Two, four or eight weights that share a 16-bit lane, and add up to just over or under 128."""
    weights = np.zeros((16 * 14, 32), np.int8)
    shares = [[127, 1], [127, 2], [32] * 4, [32, 32, 32, 33], [16] * 8, [16] * 7 + [17], [127] * 8]
    for chain, share in enumerate([*shares, *map(np.negative, shares)]):
        lane = 16 * chain + 2 * (chain % 2) + np.array([0, 1, 4, 5, 8, 9, 12, 13])
        weights[lane[: len(share)], 5 * chain % 32] = share
    weights[:4, 31] = -128
    return weights


@pytest.mark.parametrize("target", ["avx2", in_integration("avx512")])
@pytest.mark.parametrize("weights", [_on_the_limits(), bell_shaped(2101, 37)], ids=["edge", "bell"])
def test_sums_in_16_bits_are_exact_for_the_worst_activations(weights, target, monkeypatch):
    lowered = lower(read_model(dense("uint8", weights, 0).model()), None)
    plan = pipeline.plan_by_rule(lowered, real_or_emulated(target, monkeypatch))
    assert "chains" in plan.steps[-1].launches[-1].summary
    x = np.ascontiguousarray(np.vstack([weights.T > 0, weights.T < 0]) * np.uint8(255))
    ((y,),) = run_guarded(plan, [{"x": x, "p": np.zeros((), np.uint8)}])
    np.testing.assert_array_equal(y, x.astype(np.int32) @ weights)


@pytest.mark.integration
@pytest.mark.skipif(not can_emulate_arm(), reason=f"needs {', '.join(ARM_TOOLS)}")
@pytest.mark.parametrize("target", ARM)
@pytest.mark.parametrize("name", ["dense", "ragged-signed", "two-activations", "conv", "stem"])
def test_arm_matmuls_are_exact_under_emulation(name, target, tmp_path):
    plan = assemble(draft_of(name, CPU_TARGETS[target]))
    check(name, run_on_arm(plan, EXACT[name].calls(), tmp_path))


@pytest.mark.parametrize("name", ["deep", "conv"])
def test_every_candidate_is_exact(name):
    draft = draft_of(name, host_target())
    for plan in candidate_plans(draft):
        check(name, run_guarded(plan, EXACT[name].calls()))


@pytest.mark.parametrize(
    ("name", "target", "instruction"),
    [
        ("conv", "avx512-amx", "ldtilecfg"),
        ("dense", "avx512-vnni", "vpdpbusd.512"),
        ("dense", "avx2-vnni", "vpdpbusd.256"),
        ("small-weights", "avx512", "pmaddubs.w.512"),
        ("small-weights", "avx2", "pmadd.ub.sw"),
        ("bell-shaped-weights", "avx2", "pmadd.ub.sw"),
        ("dense", "avx2", "pmadd.wd"),
        ("conv", "neon-dot", "sdot"),
    ],
)
def test_matmuls_use_the_quickest_exact_instruction(name, target, instruction):
    source = assemble(draft_of(name, CPU_TARGETS[target])).steps[-1].launches[-1].kernel.source
    assert instruction in re.search(r"@llvm\.(x86|aarch64)[\w.]+", source)[0]


@pytest.mark.parametrize("name", EXACT)
def test_gpu_matmuls_are_exact(cuda, name):
    model = EXACT[name].model()
    for feeds, outputs in run_every_size_class(model, EXACT[name].calls()):
        assert_close(outputs, run_oracle(model, feeds))


@pytest.mark.integration
@pytest.mark.parametrize(
    ("target", "instruction"),
    [("sm_80", r"mma\.sync\S*\.s32\.s8\.s8"), ("sm_90", r"wgmma\.mma_async\S*\.s32\.s8\.s8")],
)
def test_gpu_matmuls_use_int8_tensor_cores_and_wide_loads(target, instruction):
    plans = [plan_for(EXACT[name].model(), target) for name in ("dense", "conv")]
    kernels = [plan.steps[-1].launches[-1].kernel for plan in plans]
    for binary in triton.build(kernels, GpuTarget.named(target)).values():
        assert re.search(instruction, binary.ptx)
        assert re.search(r"cp\.async\.c[ag]\.shared\.global.*0x10", binary.ptx)
