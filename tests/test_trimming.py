"""Trimming keeps the meaning of any graph."""

import numpy as np

from preheat.compiler import ir
from preheat.compiler.frontend.onnx import NeedsHost, lower, read_model
from preheat.compiler.ir import oracle
from preheat.compiler.passes.trimming import trim
from tests.random_graphs.generate import generate
from tests.support.models import assert_close


def some_part(x, random):
    """One run or two, of each static axis."""
    for axis, extent in enumerate(x.shape):
        if isinstance(extent, int) and extent > 1:
            count = random.choice([2, 4]) if extent > 3 else 2
            runs = np.sort(random.choice(extent + 1, count, replace=False)).reshape(-1, 2).tolist()
            x = ir.concat([ir.narrow(x, axis, start, stop - start) for start, stop in runs], axis)
    return x


def test_parts_of_random_graphs_are_as_they_were():
    for seed in range(30):
        case, random = generate(seed), np.random.default_rng(seed)
        feeds = case.calls[0]
        try:
            lowered = lower(read_model(case.model.SerializeToString()), feeds)
        except NeedsHost:
            continue
        sizes = lowered.signature.bind(feeds)
        graph = ir.Graph(tuple(some_part(x, random) for x in lowered.graph.outputs))
        assert_close(oracle.run(trim(graph, {}), feeds, sizes), oracle.run(graph, feeds, sizes))
