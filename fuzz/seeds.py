"""Valid inputs to start from. The project's own code makes them all."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random

import numpy as np
import onnx

from fuzz.mutations import archive_of, members_of
from fuzz.operators import lone_node, operators
from preheat.cache import Store, encode, tuning_file
from preheat.compiler import pipeline
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.distributed import mscclpp
from preheat.engine import OnnxFile
from preheat.engine.bundling import target_named, write_bundle
from preheat.genai.folder import CONFIG
from preheat.options import CompileOptions
from preheat.plan import GpuTarget
from tests.random_graphs.generate import generate
from tests.support.genai import TINY

_CALLS = """
    <ir_version: 10, opset_import: ["" : 20, "local" : 1]>
    g (float[n, 4] x, string[n] words) => (float[n, 4] y, string[n] z, int64[2, ?] at) {
        t = local.Twice(x)  y = Add(t, w)  z = StringConcat(words, words)  at = NonZero(y)
    }
    <domain: "local", opset_import: ["" : 20]>
    Leak <slope: float = 0.5> (v) => (r) { r = LeakyRelu<alpha: float = @slope>(v) }
    <domain: "local", opset_import: ["" : 20, "local" : 1]>
    Twice (v) => (r) { t = local.Leak(v)  r = local.Leak<slope = 2.0>(t) }"""
_PLAIN = (
    '<ir_version: 10, opset_import: ["" : 20]> g (float[n, 4] x) => (float[n, 4] y) {y = Add(x, w)}'
)


def _parsed(text: str) -> onnx.ModelProto:
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(4, np.float32), "w"))
    return model


def _saved_apart(folder: Path) -> Path:
    how = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0}
    onnx.save(_parsed(_PLAIN), path := folder / "seed.onnx", **how)  # type: ignore[arg-type]
    return path


def model(_: Path) -> Iterator[bytes]:
    yield _parsed(_CALLS).SerializeToString()
    graphs = (generate(seed, "small").model.SerializeToString() for seed in range(60))
    yield from (data for data in graphs if len(data) < 2000)
    yield from (lone_node(name, Random(name)).SerializeToString() for name in operators())


def external_data(folder: Path) -> Iterator[bytes]:
    yield _saved_apart(folder).read_bytes()


def plan(_: Path) -> Iterator[bytes]:
    read = read_model(_parsed(_PLAIN).SerializeToString())
    made = pipeline.plan_by_rule(lower(read, None), GpuTarget.named("sm_90"), CompileOptions())
    yield from map(encode, (read.interface, made.signature, made.steps, [*made.weights]))


def bundle(folder: Path) -> Iterator[bytes]:
    opened, path = OnnxFile(_saved_apart(folder), Store(folder, capacity=0)), folder / "bundle"
    write_bundle(opened, [target_named("sse")], [], CompileOptions(), path, "0")
    yield path.read_bytes()
    yield archive_of(members_of(path.read_bytes()), zipfile.ZIP_DEFLATED)


def tuning(_: Path) -> Iterator[bytes]:
    result = tuning_file.TuningResult(
        "sm_90", "H100", "0f", 64, "Tile", {"rows": 16}, "a sum", 2, 1
    )
    yield tuning_file.encode([result]).encode()


def collectives_tuning(_: Path) -> Iterator[bytes]:
    entry = {"message_size": 1024, "algorithm": "nccl", "nblocks": 4, "nthreads": 512}
    collectives = {"allreduce": [entry], "allgather": {"configs": [entry]}}
    profile = {"sku": "H100", "scale": 8, "dtype": "float16", "collectives": collectives}
    yield json.dumps({"version": mscclpp.VERSION, "profiles": [profile]}).encode()


def genai_config(folder: Path) -> Iterator[bytes]:
    TINY.write(folder)
    config = json.loads((folder / CONFIG).read_bytes())
    yield json.dumps(config).encode()
    options = {"intra_op_num_threads": 2, "provider_options": [{"cuda": {"device_id": "0"}}]}
    config["model"]["decoder"]["session_options"] = options
    yield json.dumps(config).encode()


SEEDS: dict[str, Callable[[Path], Iterator[bytes]]] = {
    make.__name__: make
    for make in (model, external_data, plan, bundle, tuning, collectives_tuning, genai_config)
}
