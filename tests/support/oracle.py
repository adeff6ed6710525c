"""What a model means: its primitives in NumPy, before any pass or schedule has seen them."""

from preheat.compiler.frontend.onnx import lower, read_model
from preheat.compiler.ir import oracle


def run_oracle(model, feeds):
    lowered = lower(read_model(model), feeds)
    return oracle.run(lowered.graph, feeds, lowered.signature.bind(feeds))
