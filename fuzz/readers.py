"""Each reader, as a function of bytes. It may accept them or refuse them, and do nothing else."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from preheat import dims, errors
from preheat.cache import Store, encoding, tuning_file
from preheat.compiler import ir
from preheat.compiler.frontend import onnx
from preheat.compiler.ir import oracle
from preheat.distributed import mscclpp
from preheat.engine import OnnxFile
from preheat.genai.config import Config, ModelConfig
from preheat.genai.folder import CONFIG, member
from preheat.genai.params import GeneratorParams
from preheat.sources import ModelSource

Reader: TypeAlias = Callable[[bytes, Path], None]
"""It is given a folder of its own, which it keeps from one input to the next."""

_MOST_EVALUATED = 50_000
OUTSIDE = b"This lies outside the model's folder. " * 8


def feed(reader: Reader, data: bytes, folder: Path) -> None:
    """Raises whatever is a fault of ours."""
    try:
        reader(data, folder)
    except errors.ALL as refusal:
        message = str(refusal).replace("\n", "")
    else:
        return
    assert message.isprintable(), f"a message is not plain text: {message!r:.200}"


def model(data: bytes, _: Path) -> None:
    """Lowering is the last stage that judges a model."""
    read = onnx.read_model(data)
    try:
        _evaluate(onnx.lower(read, None))
    except onnx.NeedsHost as need:
        onnx.cut(read, need)
    except onnx.NeedsExample:
        pass


def _evaluate(lowered: onnx.Lowered) -> None:
    """Where the oracle would index out of bounds, so would a kernel."""
    sizes, values = lowered.assumptions.hints, lowered.graph.values
    counters = {x.op.counter.name: 0 for x in values if isinstance(x.op, ir.Loop)}
    shapes = {x: [dims.evaluate(n, {**sizes, **counters}) for n in x.shape] for x in values}
    assert all(n >= 0 for shape in shapes.values() for n in shape), "a length is negative"
    trips = [dims.evaluate(x.op.count, sizes) for x in values if isinstance(x.op, ir.Loop)]
    elements = sum(math.prod(max(1, n) for n in shape) for shape in shapes.values())
    if elements * math.prod(trips) < _MOST_EVALUATED:
        inputs = {x.op.name: x for x in values if isinstance(x.op, ir.Input)}
        feeds = {name: np.zeros(shapes[x], x.dtype.numpy) for name, x in inputs.items()}
        oracle.run(lowered.graph, feeds, sizes)


def external_data(data: bytes, folder: Path) -> None:
    (path := _model_folder(folder) / "model.onnx").write_bytes(data)
    onnx.read_model(source := ModelSource(path))
    assert all(x.view() != OUTSIDE for x in source.externals.values()), "it left the folder"


@functools.cache
def _model_folder(folder: Path) -> Path:
    (inner := folder / "model" / "sub").mkdir(parents=True)
    (outside := folder / "outside.bin").write_bytes(OUTSIDE)
    (inner.parent / "w.bin").write_bytes(bytes(range(256)))
    (inner / "hard.bin").hardlink_to(outside)
    links: dict[str, Path | str] = {
        "out.bin": outside,
        "up": folder,
        "in.bin": "../w.bin",
        "loop": "loop",
    }
    for name, target in links.items():
        (inner / name).symlink_to(target)
    return inner.parent


def plan(data: bytes, _: Path) -> None:
    """As if its checksum were right, or nothing would reach the decoder."""
    with contextlib.suppress(encoding.Undecodable):
        encoding.decode(data)


def bundle(data: bytes, folder: Path) -> None:
    """All but loading its machine code, which is trusted."""
    (path := folder / "model.preheat").write_bytes(data)
    OnnxFile(path, Store(folder, capacity=0)).parsed()


def tuning(data: bytes, _: Path) -> None:
    results = tuning_file.decode(data, "The file")
    again = tuning_file.decode(tuning_file.encode(results).encode(), "The copy")
    assert sorted(map(repr, again)) == sorted(map(repr, results))


def collectives_tuning(data: bytes, _: Path) -> None:
    mscclpp.summary(mscclpp.decode(data, "The file"))


def genai_config(data: bytes, folder: Path) -> None:
    (folder / CONFIG).write_bytes(data)
    (folder / "model.onnx").touch()
    config = Config(folder)
    config.overlay(data.decode(errors="replace"))
    model_config = ModelConfig.of(config)
    member(folder, model_config.filename)
    stand_in: Any = SimpleNamespace(_model_config=model_config)
    GeneratorParams(stand_in)._options.check(model_config.context_length)


READERS: dict[str, Reader] = {
    reader.__name__: reader
    for reader in (model, external_data, plan, bundle, tuning, collectives_tuning, genai_config)
}
