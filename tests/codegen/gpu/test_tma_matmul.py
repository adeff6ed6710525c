"""The persistent TMA matmul, which shares large matmuls with the general template."""

from dataclasses import replace

import pytest

from preheat.cache.encoding import decode, encode
from preheat.compiler import ir, pipeline
from preheat.compiler.codegen.assemble import Selection, assemble
from preheat.compiler.codegen.strided import Strided
from preheat.compiler.codegen.template import SizeClasses
from preheat.compiler.codegen.templates import Alternatives
from preheat.compiler.codegen.triton import tma_matmul
from preheat.compiler.codegen.triton.matmul import Matmul
from preheat.compiler.codegen.triton.template import Tile
from preheat.compiler.codegen.triton.tma_matmul import TmaTile
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.compiler.schedule import schedule
from preheat.compiler.tuning.keys import tuning_key
from preheat.dtypes import DType
from preheat.plan import DescriptorType, GpuTarget
from tests.support.isolated import run_plan
from tests.support.layers import Layer
from tests.support.models import CUDA, assert_close, noise, open_session
from tests.support.oracle import run_oracle
from tests.support.templates import ROUNDING
from tests.support.tuning import EXHAUSTIVE, session_with

HOPPER = GpuTarget.named("sm_90")


def weights(k, n):
    return {"w": noise(k, n, scale=k**-0.5), "b": noise(n)}


LAYERS = {
    "gelu": Layer(
        """f (real[batch, m, 264] x, real[batch, m, 328] skip) => (real[batch, m, 328] y) {
            p = MatMul(x, w)  s = Add(p, b)  g = Gelu(s)  y = Add(g, skip)
        }""",
        [{"batch": 3, "m": 99}, {"batch": 1, "m": 1}, {"batch": 0, "m": 5}],
        weights(264, 328),
    ),
    "transposed": Layer(
        """f (real[256, 1032] x, real[256, 256] w) => (real[1032, 256] y) {
            y = Gemm<transA=1, transB=1>(x, w)
        }""",
        [{}],
    ),
    "sliced-input-and-float32-output": Layer(
        """f (real[m, 520] x) => (real[m, 256] y, float[m, 256] z) {
            part = Slice(x, first, last, axis)  y = MatMul(part, w)  z = Cast<to=1>(y)
        }""",
        [{"m": 70}],
        {"w": weights(256, 256)["w"], "first": [264], "last": [520], "axis": [1]},
    ),
    "pointwise-convolution": Layer(
        "f (real[n, 256, 5, 5] x) => (real[n, 256, 5, 5] y) { r = Relu(x)  y = Conv(r, w) }",
        [{"n": 2}],
        {"w": noise(256, 256, 1, 1, scale=1 / 16)},
    ),
}
LARGE = Layer(
    "f (real[m, 520] x) => (real[m, 6408] y) { p = MatMul(x, w)  y = Add(p, b) }",
    [{"m": 4099}],
    weights(520, 6408),
)


def draft_for(model, target=HOPPER):
    return pipeline.draft_for(lower(read_model(model), None), target)


def with_each_tma_tile(draft):
    def select(template):
        tiles = tuple(x for x in template.candidates() if isinstance(x, TmaTile))
        return Selection(SizeClasses(tiles) if tiles else template.size_classes())

    plan = assemble(draft, select)
    assert any("TMA" in x.summary for step in plan.steps for x in step.launches)
    return plan


def check(layer, dtype, processors=2):
    """With few SMs, each block takes several tiles."""
    model = layer.model(dtype)
    plan = with_each_tma_tile(draft_for(model, replace(HOPPER, processors=processors)))
    for feeds, outputs in run_plan(plan, layer.calls(dtype)):
        assert_close(outputs, run_oracle(model, feeds), ROUNDING[dtype])


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "float16") for name in LAYERS), ("pointwise-convolution", "bfloat16")],
)
def test_each_tile_matches_the_oracle(hopper, name, dtype):
    check(LAYERS[name], dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("hopper", ["real"], indirect=True)
def test_a_matmul_that_fills_the_device_matches_the_oracle(hopper):
    check(LARGE, "float16", hopper.target.processors)


@pytest.mark.gpu
@pytest.mark.parametrize("hopper", ["real"], indirect=True)
def test_a_session_runs_the_rules_choice_directly_and_in_a_graph(hopper):
    layer = Layer(
        """f (real[16, 515, 768] x, real[768, 3328] w) => (real[16, 515, 768] y) {
            p = MatMul(x, w)  s = Add(p, b)  g = Gelu(s)  q = MatMul(g, v)  y = Add(q, x)
        }""",
        [{}],
        {"b": noise(3328), "v": weights(3328, 768)["w"]},
    )
    model, (feeds,) = layer.model("float16"), layer.calls("float16")
    assert "TMA" in assemble(draft_for(model, hopper.target)).steps[0].launches[0].summary
    session, expected = open_session(model, CUDA), run_oracle(model, feeds)
    for _ in range(3):
        assert_close(session.run(None, feeds), expected, ROUNDING["float16"])


def test_64_bit_offsets_match_the_oracle(hopper, monkeypatch):
    monkeypatch.setattr(schedule, "INT32_INDEX_LIMIT", -1)
    check(LAYERS["sliced-input-and-float32-output"], "float16")


def test_a_search_compares_the_two_templates(hopper, monkeypatch):
    monkeypatch.setattr(Matmul, "shortlist", lambda self, sizes: [self.safe_choice()])
    monkeypatch.setattr(tma_matmul, "_LEAST_M", 1)
    layer = LAYERS["sliced-input-and-float32-output"]
    session = session_with(EXHAUSTIVE, CUDA, model := layer.model("float16"))
    session._backend.observe = (tasks := []).append
    (feeds,) = layer.calls("float16")
    assert_close(session.run(None, feeds), run_oracle(model, feeds), ROUNDING["float16"])
    (outcome,) = (task.outcome for task in tasks)
    assert {type(tile) for tile in outcome.seconds} >= {Tile, TmaTile}
    assert not outcome.rejected


@pytest.mark.integration
@pytest.mark.parametrize(("name", "maps"), [("gelu", 4), ("sliced-input-and-float32-output", 3)])
def test_triton_builds_each_tile_with_tma_and_wgmma(each_triton, name, maps):
    plan = with_each_tma_tile(draft_for(LAYERS[name].model("float16")))
    built = pipeline.build(plan)
    for kernel, binary in built.items():
        assert "cp.async.bulk.tensor.2d.shared::" in binary.ptx
        assert "cp.async.bulk.tensor.2d.global" in binary.ptx
        assert "wgmma" in binary.ptx
        assert (len(binary.tensor_maps), binary.hidden_pointers) == (maps, 2)
        assert decode(encode((kernel, binary))) == (kernel, binary)
    if name == "gelu":  # Two blocks of the rule's tile fit an SM, which keeps 1 KiB for each.
        assert built[plan.steps[0].launches[0].kernel].shared_bytes <= 113 << 10


@pytest.mark.parametrize(
    ("m", "k", "is_chosen"),
    [(16384, 1024, True), (2048, 1024, False), (16384, 4096, False), ("m", 1024, False)],
)
def test_the_rule_takes_it_only_where_it_wins_at_every_size(m, k, is_chosen):
    inputs = f"float16[{m}, {k}] a, float16[{k}, 3072] b"
    model = Layer(f"f ({inputs}) => (float16[?, ?] y) {{ y = MatMul(a, b) }}", []).model()
    (step,) = assemble(draft_for(model)).steps
    assert {"TMA" in launch.summary for launch in step.launches} == {is_chosen}


def test_operands_are_described_as_they_lie():
    (step,) = with_each_tma_tile(draft_for(LAYERS["transposed"].model("float16"))).steps
    launch = step.launches[0]
    x, w, y = launch.kernel.typed_arguments([0, 0, 0, *launch.sizes])
    assert all(isinstance(kind, DescriptorType) for kind in launch.kernel.parameters)
    assert [view[1:] for view in (x, w, y)] == [
        ((256, 1032), (1032, 1)),
        ((256, 256), (256, 1)),
        ((1032, 256), (256, 1)),
    ]


def test_a_step_keeps_the_general_templates_tuning_key():
    (both,) = draft_for(LAYERS["gelu"].model("float16")).templates
    assert isinstance(both, Alternatives)
    assert tuning_key(both) == tuning_key(Matmul(both.schedule, both.group, HOPPER))


@pytest.mark.parametrize(
    ("inputs", "target", "reason"),
    [
        ("float16[m, 256] a, float16[256, 256] b", "sm_80", "for sm_90"),
        ("float[m, 256] a, float[256, 256] b", "sm_90", "not float16"),
        ("float16[2, m, 256] a, float16[2, 256, 256] b", "sm_90", "batched"),
        ("float16[m, 256] a, float16[256, 64] b", "sm_90", "too small"),
        ("float16[m, k] a, float16[k, 256] b", "sm_90", "too small"),
    ],
)
def test_it_says_why_it_declines(inputs, target, reason):
    kind = inputs.partition("[")[0]
    model = Layer(f"f ({inputs}) => ({kind}[?, ?] y) {{ y = MatMul(a, b) }}", []).model()
    draft = draft_for(model, GpuTarget.named(target))
    (declined,) = Alternatives(draft.schedule, draft.schedule.groups[-1], draft.target).declined
    assert reason in declined


def test_rows_that_overlap_do_not_suit_tma():
    base = ir.Value(ir.Input("x"), (), DType.FLOAT16, (4096,))
    assert Strided(base, 8, (10, 64), (64, 1)).suits_tma
    assert not Strided(base, 8, (10, 64), (32, 1)).suits_tma
    assert not Strided(base, 4, (10, 64), (64, 1)).suits_tma


def test_the_patches_of_a_convolution_are_not_a_strided_matrix():
    text = (
        "f (real[n, 64, 14, 14] x) => (real[n, 256, 14, 14] y) { y = Conv<pads=[1,1,1,1]>(x, w) }"
    )
    draft = draft_for(Layer(text, [], {"w": noise(256, 64, 3, 3)}).model("float16"))
    (group,) = (x.group for x in draft.templates if x.kind == "convolution")
    assert "not a strided matrix" in Alternatives(draft.schedule, group, HOPPER).declined[0]
