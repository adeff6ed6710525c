"""The reference result of a model: its primitives in NumPy, before any pass or schedule."""

from preheat.compiler.frontend.onnx import lower, read_model
from preheat.compiler.ir import oracle


def run_oracle(model, feeds):
    return run_parsed(read_model(model), feeds)


def run_parsed(parsed, feeds):
    lowered = lower(parsed, feeds)
    return oracle.run(lowered.graph, feeds, lowered.signature.bind(feeds))
