"""Seeded random models. `PREHEAT_RANDOM_GRAPHS` is how many to try, or a range such as 200:500."""

import os

import onnx
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from tests.support.models import assert_close, open_session, reference
from tests.support.oracle import run_oracle
from tests.support.random_graphs import RandomGraph

pytestmark = pytest.mark.usefixtures("tf32_at_any_size")

SEEDS = range(*map(int, os.environ.get("PREHEAT_RANDOM_GRAPHS", "40").split(":")))


def generate(seed):
    graph = RandomGraph(seed)
    print(onnx.printer.to_text(graph.model.graph))  # pytest shows this when a case fails.
    return graph.model.SerializeToString(), graph


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph_matches_oracle(provider, seed):
    model, graph = generate(seed)
    session = open_session(model, provider, graph.use_tf32)
    for feeds in graph.calls:
        assert_close(session.run(None, feeds), run_oracle(model, feeds))


def test_oracle_matches_onnx_runtime_on_random_graphs():
    """The oracle shares the lowerings and the simplifier, so it needs a check of its own."""
    compared = 0
    for seed in SEEDS:
        model, graph = generate(seed)
        if "bfloat16" in onnx.printer.to_text(onnx.load_from_string(model)):
            continue  # ONNX Runtime's Python API cannot pass this type.
        # ONNX Runtime refuses many empty tensors, and lacks kernels for many types.
        for feeds in graph.calls[:-1]:
            try:
                want = reference(model, feeds)
            except (ort_errors.NotImplemented, ort_errors.InvalidGraph):
                break
            assert_close(run_oracle(model, feeds), want)
            compared += 1
    assert compared >= len(SEEDS) // 2
