"""A few seeds. `python -m tests.random_graphs` tries many."""

import sys
from functools import partial

import onnx
import pytest

from preheat.compiler.codegen.llvm import scalars
from preheat.compiler.ir import Op
from tests.random_graphs.__main__ import main
from tests.random_graphs.case import Case
from tests.random_graphs.compare import Guarded, Verdict, compare, session_on
from tests.random_graphs.generate import generate
from tests.random_graphs.shrink import shrink
from tests.random_graphs.worker import Worker
from tests.support.models import CPU, parse_model, random_feeds
from tests.support.stored import printed_json, python
from tests.tiers import in_integration

pytestmark = pytest.mark.usefixtures("tf32_at_any_size")


def check(case, provider):
    verdict = compare(case, partial(session_on, provider, 2))
    assert not verdict.fault, f"{verdict.fault}\n{case}"
    assert verdict.judges


@pytest.mark.parametrize("seed", [*range(2, 6), *map(in_integration, range(6, 15))])
def test_random_graph_matches_its_judges(provider, seed):
    check(generate(seed, "small", "any"), provider)


@pytest.mark.parametrize("family", ["language", "vision"])
@pytest.mark.parametrize("seed", [0, in_integration(1)])
def test_random_layers_match_their_judges(family, seed):
    check(generate(seed, "small", family), CPU)


def test_a_planted_fault_is_found_and_cut_down_to_its_node(monkeypatch):
    monkeypatch.setitem(scalars._FLOAT32, Op.ABS, lambda x: x)
    text = """g (float[2, 3] x, float[3] w) => (float[2, 3] y, float[2, 3] z) {
        a = Sub(x, w)  b = Abs(a)  c = Mul(b, w)  y = Neg(c)  z = Relu(a)
    }"""
    model = parse_model(text)
    case = Case(onnx.load_from_string(model), [random_feeds(model)], use_tf32=False)
    assert compare(case, Guarded).fault.startswith("differs from the oracle")
    small = shrink(case, lambda x: compare(x, Guarded).fault)
    assert [node.op_type for node in small.model.graph.node] == ["Abs"]


@pytest.mark.parametrize("limit", [[], ["--seconds", "0"]])
def test_the_command_fails_if_no_graph_was_judged(monkeypatch, limit):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    monkeypatch.setattr(Worker, "check_seed", lambda *_: Verdict())
    monkeypatch.setattr(sys, "argv", ["random_graphs", "0:3", *limit])
    assert main() == "No graph was judged."


@pytest.mark.integration
def test_a_process_for_a_real_gpu_can_build_kernels():
    pytest.importorskip("triton")
    program = """if True:
        from preheat.compiler.codegen import triton
        from tests.random_graphs import worker
        from tests.support.models import parse_model, plan_for

        worker._start("cuda")
        plan = plan_for(parse_model("g (float[4, 8] x) => (float[4, 8] y) { y = Softmax(x) }"))
        print(len(triton.build_kernel(plan.kernels[0], plan.target).image))
    """
    assert printed_json(python(program)) > 0
