"""A model with weights that are large enough to get entries of their own, and ways to watch it."""

import json
import subprocess
import sys

import numpy as np
import onnx

from preheat import background
from tests.support.models import assert_close, noise, parse_model

WIDTH = 160


def weight(seed):
    return noise(WIDTH, WIDTH, seed=seed, scale=0.1)


def save_model(path, seed=0, external=False):
    """Each value of its input `axes` needs a variant of its own."""
    text = f"""f (float[n, {WIDTH}] x, int64[1] axes) => (float[?, ?] y) {{
        p = MatMul(x, w)  y = ReduceSum(p, axes)
    }}"""
    proto = onnx.load_from_string(parse_model(text, {"w": weight(seed)}))
    onnx.save(proto, path, save_as_external_data=external, location="w.bin")
    return path


def feeds_for(axis, rows=3):
    return {"x": noise(rows, WIDTH), "axes": np.array([axis])}


def assert_runs(session, axis=0, seed=0, rows=3):
    feeds = feeds_for(axis, rows)
    want = (feeds["x"] @ weight(seed)).sum(axis, keepdims=True)
    assert_close(session.run(None, feeds), [want], 1e-4)


def python(program, *arguments):
    """Starts a fresh process, which finds all that this one has cached. See `printed_json`."""
    background.finish_writes()
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def printed_json(process):
    """The last line of its output, once it has succeeded."""
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0
    return json.loads(output.splitlines()[-1])
