"""Time int8 models, and float32 ones run in half precision, beside the same in float16."""

from __future__ import annotations

import argparse
import logging
import shutil
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness.measure import expected_path, steady_ms, store_expected
from benchmarks.harness.processes import CORES, TIMEOUT, Failure, isolated
from benchmarks.harness.sides import PROVIDERS
from benchmarks.harness.tables import show
from corpus.layout import MODEL, Array, Feeds, read_inputs, write_case
from corpus.reference import reference_outputs, worst_error
from corpus.synthetic.models import Model
from corpus.synthetic.networks import NETWORKS, Shape, make_feeds

_BATCHES = 1, 32


@dataclass(frozen=True)
class Case:
    network: str
    form: str
    """The kind of quantisation, which ends the folder's name."""
    precision: str = "float32"
    input_type: str = "float32"

    @property
    def folder(self) -> str:
        return f"{self.network}-{self.form}"

    @property
    def name(self) -> str:
        return self.folder + f", precision={self.precision}" * (self.precision != "float32")

    @property
    def is_quantised(self) -> bool:
        return not self.form.startswith("float")


CASES = {
    Case("resnet50", "float16", input_type="float16"): "ResNet-50 float16",
    Case("resnet50", "qdq-from-float16", input_type="float16"): "ResNet-50 QDQ, float16 image",
    Case("resnet50", "qdq"): "ResNet-50 QDQ, float32 image",
    Case("resnet50", "float32", precision="float16"): "ResNet-50 float32, `precision=float16`",
    Case("bert", "float16"): "BERT-base float16",
    Case("bert", "qdq"): "BERT-base QDQ, float32 attention",
    Case("bert", "qdq", precision="float16"): "BERT-base QDQ, `precision=float16`",
    Case("bert", "dynamic"): "BERT-base, dynamic int8",
    Case("bert", "float32", precision="float16"): "BERT-base float32, `precision=float16`",
}
"""A network's first case is its baseline. An image in float32 takes twice as long to copy."""


@dataclass(frozen=True)
class Result:
    median_ms: float
    error: float
    """Relative L2 against ONNX Runtime's CPU result on the float32 model."""
    limit: float


def quantise(root: Path, network: str, form: str, path: Path) -> list[Feeds]:
    """Quantise with 7-bit weights, without which ONNX Runtime's sums saturate on some CPUs."""
    import onnx
    from onnxruntime import quantization

    logging.disable(logging.WARNING)
    source = root / Model(network, "float32").name
    # Given a path, the quantiser writes a file beside it, which another form would write too.
    model, inputs = onnx.load(source / MODEL), read_inputs(source)
    options: dict[str, object] = {"per_channel": True, "reduce_range": True}
    if network == "bert":
        options |= {"op_types_to_quantize": ["MatMul", "Gemm"]}
    if form == "dynamic":
        quantization.quantize_dynamic(model, path, **options)
        return inputs

    class Reader:
        get_next = partial(next, iter(inputs[-1:]), None)

    activations = quantization.QuantType.QUInt8
    kept = list(_matmuls_without_weights(source / MODEL))
    quantization.quantize_static(
        model,
        path,
        Reader(),
        activation_type=activations,
        nodes_to_exclude=kept,
        **options,
    )
    return inputs


def _matmuls_without_weights(model: Path) -> Iterator[str]:
    """Attention's matmuls, which stay in floats, as in the dynamic quantiser's models."""
    import onnx

    graph = onnx.load(model, load_external_data=False).graph
    weights = {tensor.name for tensor in graph.initializer}
    return (x.name for x in graph.node if x.op_type == "MatMul" and x.input[1] not in weights)


def take_float16(source: Path, path: Path) -> list[Feeds]:
    import onnx

    model = onnx.load(source / MODEL)
    (image,) = model.graph.input
    for node in model.graph.node:
        node.input[:] = ["widened" if name == image.name else name for name in node.input]
    image.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    cast = onnx.helper.make_node("Cast", [image.name], ["widened"], to=onnx.TensorProto.FLOAT)
    model.graph.node.insert(0, cast)
    onnx.save(model, path)
    return [{name: x.astype(np.float16) for name, x in f.items()} for f in read_inputs(source)]


def write(root: Path, network: str, form: str) -> None:
    """Write the quantised model and ONNX Runtime's results for it."""
    folder = root / f"{network}-{form}"
    if not folder.exists():
        write_case(folder, partial(quantise, root, network, form))
    halved = root / f"{network}-{form}-from-float16"
    if halved.name in (case.folder for case in CASES) and not halved.exists():
        write_case(halved, partial(take_float16, folder))
    shapes = NETWORKS[network].timed
    if missing := [shape for shape in shapes if not _peer_path(folder, shape).exists()]:
        inputs = [make_feeds(network, shape) for shape in missing]
        results = reference_outputs(folder / MODEL, inputs, max(1, CORES // 4))
        for shape, (output,) in zip(missing, results, strict=True):
            np.save(_peer_path(folder, shape), output)
    for shape in shapes if halved.exists() else ():
        shutil.copy(_peer_path(folder, shape), _peer_path(halved, shape))


def _peer_path(folder: Path, shape: Shape) -> Path:
    return folder / f"onnxruntime_{'x'.join(map(str, shape))}.npy"


def measure(root: Path, case: Case, device: str, seconds: float) -> list[Result]:
    """One result for each shape. With `seconds` at 0, it only compiles."""
    import preheat

    options = {"precision": case.precision} if case.precision != "float32" else {}
    providers = [(PROVIDERS[device], options)]
    session = preheat.InferenceSession(root / case.folder / MODEL, providers=providers)

    def measure_shape(shape: Shape) -> Result:
        call = partial(session.run, None, make_feeds(case.network, shape, case.input_type))
        expected: list[Array] = [np.load(expected_path(root, case.network, shape))]
        limit = 1e-2
        if case.is_quantised:
            # A code that rounds the other way is as large as the error of quantising.
            limit = 1.5 * worst_error([np.load(_peer_path(root / case.folder, shape))], expected)
        if (error := worst_error(call(), expected)) > limit:
            raise ValueError(f"the result is wrong: relative L2 {error:.1e}, limit {limit:.1e}")
        taken = steady_ms(call, seconds)
        if (error := max(error, worst_error(call(), expected))) > limit:
            raise ValueError(f"a repeated result is wrong: relative L2 {error:.1e}")
        return Result(taken, error, limit)

    shapes = NETWORKS[case.network].timed
    if not seconds:
        session.run(None, make_feeds(case.network, shapes[0], case.input_type))
        return []
    return list(map(measure_shape, shapes))


def prepare(root: Path, cases: list[Case], device: str | None) -> list[Failure]:
    """Write the models and references. With a device, fill the cache as each model is ready."""

    def reference(network: str) -> object:
        return isolated(partial(store_expected, root, network), TIMEOUT)

    def model(network: str, form: str) -> object:
        return isolated(partial(write, root, network, form), TIMEOUT)

    def build(case: Case) -> object:
        if case.is_quantised:
            written[case.network, case.form.partition("-")[0]].result()
        return isolated(partial(measure, root, case, device, 0), TIMEOUT) if device else None

    forms = dict.fromkeys((x.network, x.form.partition("-")[0]) for x in cases if x.is_quantised)
    with ThreadPoolExecutor(CORES) as pool:
        written = {key: pool.submit(model, *key) for key in forms}
        jobs = [pool.submit(reference, network) for network in {case.network for case in cases}]
        jobs += [*written.values(), *(pool.submit(build, case) for case in cases)]
        return [outcome for job in jobs if isinstance(outcome := job.result(), Failure)]


def report(results: dict[Case, list[Result] | Failure]) -> None:
    def cells(case: Case, found: list[Result] | Failure) -> list[str]:
        if isinstance(found, Failure):
            return [found.cell]
        baseline = results.get(next(x for x in CASES if x.network == case.network))
        ratios = [
            f"{baseline[n].median_ms / x.median_ms:.2f}" if isinstance(baseline, list) else ""
            for n, x in enumerate(found)
        ]
        worst = max(found, key=lambda x: x.error)
        times = (f"{x.median_ms:.3f}" for x in found)
        return [*times, *ratios, f"{worst.error:.1e}", f"{worst.limit:.1e}"]

    header = ["Model", *(f"Batch {n}, ms" for n in _BATCHES)]
    header += [*(f"Ratio to float16, batch {n}" for n in _BATCHES), "Relative L2", "Limit"]
    show(header, ([CASES[case], *cells(case, found)] for case, found in results.items()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="filled by tools.export_models")
    add("--only", nargs="+", default=[""], metavar="NAME", help="part of a name, such as bert")
    add("--write", action="store_true", help="only add the quantised models to DIR")
    add("--seconds", type=float, default=0.2, help="how long each case is timed")
    add("--device", default="cuda", choices=PROVIDERS, help="cpu is a dry run")
    args = parser.parse_args()
    cases = [case for case in CASES if any(word in case.name for word in args.only)]
    if not cases:
        sys.exit(f"No case matches. Choose from {[case.name for case in CASES]}.")

    started = time.perf_counter()
    failures = prepare(args.folder, cases, None if args.write else args.device)
    for failure in failures:
        print(f"Not prepared: {failure.reason}", file=sys.stderr)
    print(f"Prepared in {time.perf_counter() - started:.0f} s", file=sys.stderr, flush=True)
    if args.write:
        return int(bool(failures))

    results = {}
    for case in cases:
        work = partial(measure, args.folder, case, args.device, args.seconds)
        results[case] = isolated(work, TIMEOUT)
        print(case.name, results[case], file=sys.stderr, flush=True)
    report(results)
    return int(any(isinstance(result, Failure) for result in results.values()))
