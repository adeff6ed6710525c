"""Tuning files that the first release wrote. Never rewrite them: every release must open them."""

import json

import numpy as np
import pytest

from preheat.cache import Store, tuning_file
from preheat.cache.tuning import TuningTable
from preheat.cli import main
from preheat.compiler import pipeline
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.compiler.tuning.keys import tuning_key
from preheat.compiler.tuning.selection import applicable
from preheat.distributed import mscclpp
from preheat.distributed.algorithms import NCCL, Algorithm, Choice
from preheat.distributed.choices import Hardware
from preheat.dtypes import DType
from preheat.options import CompileOptions
from preheat.plan import CPU_TARGETS, CollectiveKind, GpuTarget
from tests.support.models import noise, parse_model
from tests.support.paths import DATA

KERNELS, COLLECTIVES = DATA / "tuning-v1-kernels.json", DATA / "tuning-v1-collectives.json"
TARGETS = CPU_TARGETS["avx2"], GpuTarget.named("sm_90")
MODEL = """
f (float[48, 64] x, float[1, 16, 28, 28] image, float[2, 64, 32] q, float[2, 32, 64] k,
   float[2, 64, 32] v, float[64, 1024] rows, float[4, 64] token)
=> (float[?, ?] product, float[?, ?, ?, ?] convolved, float[?, ?, ?] attended, float[?, ?] chances,
    float[?, ?] negated, float[?, ?] quantized) {
    product = MatMul(x, w)
    convolved = Conv<pads=[1, 1, 1, 1]>(image, filters)
    scores = MatMul(q, k)  weights = Softmax(scores)  attended = MatMul(weights, v)
    chances = Softmax(rows)
    negated = Neg(x)
    quantized = com.microsoft.MatMulNBits<K=64, N=96, bits=4, block_size=32>(token, codes, scales)
}"""


def templates_for(target):
    weights = {
        "w": noise(64, 96),
        "filters": noise(32, 16, 3, 3),
        "codes": np.arange(96 * 2 * 16).astype(np.uint8).reshape(96, 2, 16),
        "scales": noise(96 * 2),
    }
    lowered = lower(read_model(parse_model(MODEL, weights)), None)
    return pipeline.draft_for(lowered, target, CompileOptions()).templates


def command(*words):
    with pytest.raises(SystemExit) as ending:
        main(list(map(str, words)))
    assert ending.value.code == 0


def test_kernels_survive_an_import_and_an_export(tmp_path):
    command("tune", "--import", KERNELS, "--export", exported := tmp_path / "exported.json")
    assert json.loads(exported.read_bytes()) == json.loads(KERNELS.read_bytes())


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_each_result_still_finds_its_kernel(target):
    """Keys and `algorithm` hold the names of classes, so a mere rename could orphan a result."""
    command("tune", "--import", KERNELS)
    table = TuningTable.for_target(Store.open(), str(target))
    used = [
        result
        for template in templates_for(target)
        for result, _ in applicable(template, table.results(tuning_key(template)))
    ]
    written = [x for x in tuning_file.decode(KERNELS.read_bytes(), "") if x.target == str(target)]
    assert written
    assert [x.problem for x in written if x not in used] == []


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.FLOAT32])
def test_each_collective_gives_the_choices_that_were_exported(dtype):
    profiles = mscclpp.decode(COLLECTIVES.read_bytes(), "")
    node = Hardware("sm_90", "NVIDIA H100 80GB HBM3", 8, "nvlink")

    def choices(kind):
        configs = mscclpp.configs_for(profiles, node, kind, dtype)
        return {x.size: Choice.nearest(kind, x.algorithm, x.blocks, x.threads) for x in configs}

    assert choices(CollectiveKind.ALL_REDUCE) == {
        1 << 10: Choice(Algorithm.ONE_SHOT, 1, 256),
        1 << 16: Choice(Algorithm.TWO_SHOT, 16, 512),
        1 << 22: Choice(Algorithm.TWO_SHOT_PLAIN, 64, 1024),
        1 << 26: NCCL,
    }
    assert choices(CollectiveKind.ALL_GATHER) == {1 << 10: Choice(Algorithm.ALL_GATHER, 4, 256)}
    assert choices(CollectiveKind.REDUCE_SCATTER) == {
        1 << 10: Choice(Algorithm.REDUCE_SCATTER, 8, 512)
    }
