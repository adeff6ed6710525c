"""A plan is the same whether equal kernels are written once or each time."""

from dataclasses import replace

import numpy as np
import pytest

from preheat.cache.encoding import encode
from preheat.compiler import ir, pipeline
from preheat.compiler.codegen.assemble import assemble
from preheat.compiler.codegen.equal_steps import Writer
from preheat.compiler.codegen.llvm.template import LlvmTemplate
from preheat.compiler.codegen.triton.template import TritonTemplate
from preheat.compiler.frontend.onnx import NeedsHost, lower, read_model
from preheat.options import CompileOptions
from preheat.plan import CPU_TARGETS, GpuTarget
from tests.random_graphs.generate import generate
from tests.support.genai import TINY
from tests.support.models import noise, parse_model

AVX2 = CPU_TARGETS["avx2"]


@pytest.fixture(params=[AVX2, GpuTarget.named("sm_90")], ids=["cpu", "gpu"])
def writings(request, monkeypatch):
    """Checks a graph's plan, and gives how many kernels it took to write, with and without."""
    template = LlvmTemplate if request.param is AVX2 else TritonTemplate
    emit, emitted = template.emit, []
    monkeypatch.setattr(template, "emit", lambda *args: emitted.append(emit(*args)) or emitted[-1])

    def written(draft):
        emitted.clear()
        plan = assemble(draft)
        return len(emitted), encode(replace(plan, weights=())), [x.tobytes() for x in plan.weights]

    def check(lowered):
        draft = pipeline.draft_for(lowered, request.param, CompileOptions())
        once, *plan = written(draft)
        with monkeypatch.context() as patch:
            patch.setattr(Writer, "emit", lambda _, template, choice: template.emit(choice))
            each, *expected = written(draft)
        assert plan == expected
        return once, each

    return check


def test_equal_layers_are_written_once(writings, tmp_path):
    replace(TINY, layers=3).write(tmp_path)
    once, each = writings(lower(read_model(tmp_path / "model.onnx"), None))
    assert once < 0.7 * each


def test_two_copies_of_a_random_graph_share_their_kernels(writings):
    counts = []
    for seed in range(4):
        case = generate(seed)
        try:
            lowered = lower(read_model(case.model.SerializeToString()), case.calls[0])
        except NeedsHost:
            continue
        if ir.enclosing_loops(lowered.graph):
            continue  # A copy would need counters of its own.
        twins = {}
        for x in lowered.graph.values:
            op = ir.Input(f"other {x.op.name}") if isinstance(x.op, ir.Input) else x.op
            twins[x] = replace(x, op=op, inputs=tuple(twins[y] for y in x.inputs))
        outputs = (*lowered.graph.outputs, *(twins[x] for x in lowered.graph.outputs))
        names = tuple(map(str, range(len(outputs))))
        counts.append(writings(replace(lowered, graph=ir.Graph(outputs), output_names=names)))
    once, each = np.sum(counts, 0)
    assert once < each


ALMOST_EQUAL = {
    "a zero's sign": ("Max(x@, c@)", [np.float32(0.0), np.float32(-0.0)]),
    "the node to blame": ("Gather(c@, picks@)", [noise(5, 8), noise(5, 8, seed=1)]),
    "weights that let AVX2 take a short cut": (
        "MatMulInteger(codes@, c@)",
        [np.full((8, 8), 3, np.int8), np.full((8, 8), -128, np.int8)],
    ),
}


@pytest.mark.parametrize("difference", ALMOST_EQUAL)
def test_steps_that_are_almost_equal_keep_what_is_their_own(writings, difference):
    call, constants = ALMOST_EQUAL[difference]
    inputs, output, node = (
        [text.replace("@", n) for n in "01"]
        for text in (
            "float[3, 8] x@, uint8[3, 8] codes@, int64[3] picks@",
            "float[] y@",
            f"[node@] z@ = {call}  y@ = Cast<to = 1>(z@)",
        )
    )
    text = f"g ({', '.join(inputs)}) => ({', '.join(output)}) {{ {'  '.join(node)} }}"
    model = parse_model(text, {f"c{n}": x for n, x in enumerate(constants)})
    writings(lower(read_model(model), None))
