"""Older cards and AMD's: right results in the interpreter, and real builds that fit."""

import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest

import preheat
from corpus.layout import write_case
from corpus.synthetic import cut_down
from preheat.compiler import pipeline
from preheat.errors import Fail
from preheat.options import Effort
from preheat.plan.gpus import ARCHITECTURES
from tests.support.layers import LAYERS
from tests.support.models import CPU, CUDA, assert_close, parse_model, plan_for, reference, run
from tests.support.paths import ROOT
from tests.support.templates import ROUNDING, check

ROCM, MIGRAPHX = "ROCMExecutionProvider", "MIGraphXExecutionProvider"


@pytest.mark.parametrize(
    ("name", "layer"), [("sm_60", "conv"), ("sm_60", "masked-attention"), ("gfx942", "attention")]
)
def test_half_precision_layers_match_the_oracle(card, name, layer):
    card(name)
    check(layer, "float16", ROUNDING["float16"])


def test_a_card_without_tf32_multiplies_in_full(card):
    card("sm_75")
    check("batched-matmul", "float32", ROUNDING["float32"], use_tf32=True)


def test_bytes_are_multiplied_exactly_without_tensor_cores(card):
    card("sm_60")
    model = parse_model(
        "f (int8[n, 2100] a, int8[2100, 20] b) => (int32[n, 20] y) { y = MatMulInteger(a, b) }"
    )
    random = np.random.default_rng(0)
    a, b = (random.integers(-128, -120, shape, np.int8) for shape in ((3, 2100), (2100, 20)))
    assert_close(run(model, {"a": a, "b": b}, CUDA), [a.astype(np.int32) @ b])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_scatter_adds_without_atomics(card, tmp_path, dtype):
    card("sm_60")
    (feeds,) = cut_down.scatter_add(dtype, path := tmp_path / "model.onnx")
    expected = feeds["x"].copy()
    np.add.at(expected, (feeds["rows"], np.arange(70)), feeds["updates"])
    assert_close(run(path, feeds, CUDA), [expected], 0)
    assert not any("atomic" in kernel.source for kernel in plan_for(path, "sm_60").kernels)


def test_amd_providers_run_on_amd_cards(card):
    card("gfx942")
    assert preheat.get_available_providers() == [ROCM, MIGRAPHX, CPU]
    model, (feeds, *_) = LAYERS["dense"].model(), LAYERS["dense"].calls()
    session = preheat.InferenceSession(model, providers=[CUDA, (ROCM, {"enable_hip_graph": 1})])
    assert session.get_providers() == [ROCM, CPU]
    assert_close(session.run(None, feeds), reference(model, feeds))  # So TF32 is off.


def test_amd_options_mean_what_cudas_do():
    from preheat.api.amd_options import as_cuda_options
    from preheat.api.provider_options import read_cuda_options

    given = {"migraphx_fp16_enable": "1", "migraphx_exhaustive_tune": True, "migraphx_mem_limit": 9}
    read = read_cuda_options(as_cuda_options(given | {"device_id": 2}))
    assert (read.device_id, read.memory.limit, read.tuning.effort) == (2, 9, Effort.SEARCH)
    assert str(read.compile.precision) == "float16"


def check_targets(*arguments, before="", first_path=()):
    """In a process of its own, since Triton cannot both interpret and compile in one."""
    if importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton")
    program = f"from tools import targets\n{before}\nraise SystemExit(targets.main())"
    return subprocess.run(
        [sys.executable, "-c", program, "--quick", *arguments],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([*first_path, *sys.path])},
        capture_output=True,
        text=True,
        check=False,
    )


def newest_triton():
    """A folder that `pip install --target` has put Triton in."""
    return os.environ.get("PREHEAT_TEST_NEWEST_TRITON") or pytest.skip("no other Triton")


def build_negation(name):
    model = parse_model("f (float[n] x) => (float[n] y) { y = Neg(x) }")
    (binary,) = pipeline.build(plan_for(model, name)).values()
    return binary


@pytest.mark.integration
@pytest.mark.parametrize("name", ["sm_90", "sm_100", "sm_120"])
def test_the_newest_triton_builds_what_a_driver_for_cuda_12_loads(monkeypatch, name):
    monkeypatch.syspath_prepend(newest_triton())  # The workers inherit it.
    assert ".version 8." in build_negation(name).ptx  # CUDA 13 has PTX 9.


@pytest.mark.integration
def test_a_triton_that_is_too_old_for_the_card_is_named():
    if not pytest.importorskip("triton").__version__.startswith("3.6."):
        pytest.skip("needs Triton 3.6")
    with pytest.raises(Fail, match=r"cannot build for sm_110.*upgrade triton"):
        build_negation("sm_110")


@pytest.mark.integration
@pytest.mark.long
def test_every_kernel_fits_hopper_pascal_and_an_amd_card():
    names = ["sm_60", "sm_90", "gfx942"]
    done = check_targets(*(f"--target={name}" for name in names))
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"{name}: " in done.stdout for name in names)


@pytest.mark.exhaustive
@pytest.mark.long
@pytest.mark.parametrize("release", ["installed", "newest"])
def test_every_kernel_fits_every_target(release):
    done = check_targets(first_path=[newest_triton()] if release == "newest" else [])
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"{name}: " in done.stdout for name in ARCHITECTURES)


@pytest.mark.integration
def test_the_quick_check_finds_a_refused_instruction_and_an_overflow(tmp_path):
    """Only the int4 GEMV has an eviction hint, which Pascal's assembler refuses."""
    write_case(tmp_path / "phi", cut_down.MODELS["phi-token"])
    mistakes = """
from preheat.plan import gpus
gpus.ARCHITECTURES["sm_60"] = gpus.Architecture(1, 56, has_atomics=False, has_eviction_hints=True)
"""
    done = check_targets(tmp_path / "phi", "--target=sm_60", before=mistakes)
    assert done.returncode == 1
    assert "matmul does not build" in done.stdout
    assert "attention needs" in done.stdout
