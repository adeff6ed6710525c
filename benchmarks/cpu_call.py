"""Time a repeated call to a one-node model, which is all overhead."""

from __future__ import annotations

import argparse
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.cpu_sides import Runner, Side, median_seconds
from corpus.layout import MODEL

_RELU = """
    <ir_version: 10, opset_import: ["": 20]>
    relu (float[rows, 8] x) => (float[rows, 8] y) { y = Relu(x) }"""


def main() -> None:
    import onnx

    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu_call", description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="how long each side is timed")
    seconds = parser.parse_args().seconds
    x = np.linspace(-1, 1, 8, dtype=np.float32)[None]
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(_RELU), model := Path(folder, MODEL))
        with (
            closing(Side("preheat", model, threads=0)) as ours,
            closing(Side("onnxruntime", model, threads=0)) as theirs,
        ):
            for side in (ours, theirs):
                np.testing.assert_array_equal(side.ask(Runner.feed, {"x": x}), [x.clip(0)])
            our_time, their_time = median_seconds([ours, theirs], seconds)
    print(f"preheat {our_time * 1e6:.1f} µs, ONNX Runtime {their_time * 1e6:.1f} µs")


if __name__ == "__main__":
    main()
