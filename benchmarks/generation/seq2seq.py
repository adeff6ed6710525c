"""Time BART-large's and Whisper-large's beam search on a GPU, beside Transformers' `generate`.

The weights are random and in float16, and every text is held to one length. A time runs from the
source on the host to the tokens on the host.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.generation.translation import result_of, with_optimum
from benchmarks.harness.floors import Ceilings, measure_ceilings
from benchmarks.harness.measure import ERROR_LIMIT, median_ms
from benchmarks.harness.processes import Worker
from benchmarks.harness.tables import rounded, show
from corpus.layout import Array, Feeds, write_case
from corpus.reference import worst_error

_START, _END, _PAD, _FIRST_WORD = 0, 2, 1, 4
_HEAD_SIZE, _MELS, _ITEM_BYTES = 64, 128, 2
_CHECKPOINT = "checkpoint"
_GRAPHS = "encoder_model", "decoder_model", "decoder_with_past_model"


@dataclass(frozen=True)
class Shape:
    family: str
    layers: int
    width: int
    vocabulary: int
    keys: int
    """The length of an encoded source."""
    tokens: int
    """How many are generated."""

    def sources(self, batch: int) -> Array:
        random = np.random.default_rng(0)
        if self.family == "whisper":
            return random.standard_normal((batch, _MELS, 2 * self.keys)).astype(np.float16)
        return random.integers(_FIRST_WORD, self.vocabulary, (batch, self.keys))

    def floor_ms(self, batch: int, beams: int, ceilings: Ceilings) -> float:
        """The encoder's FLOPs, then each step's bytes. Beams read their source's keys once."""
        square, rows = self.width**2, batch * beams

        def seconds(weights: int, tokens: int, attended: int, cached: int) -> float:
            flops = tokens * (2 * weights + 4 * self.layers * attended * self.width)
            read = _ITEM_BYTES * (weights + 2 * self.layers * cached * self.width)
            return max(flops / ceilings.operations["float16"], read / ceilings.memory_bytes)

        # An encoder's layer has 12 squares of weights, and 2 more project it for cross-attention.
        total = seconds(14 * self.layers * square, batch * self.keys, self.keys, 0)
        decoder = 14 * self.layers * square + self.width * self.vocabulary
        for past in range(self.tokens):
            total += seconds(decoder, rows, self.keys + past, batch * (self.keys + past))
        return total * 1e3


SHAPES = {
    "bart": Shape("bart", layers=12, width=1024, vocabulary=50264, keys=512, tokens=64),
    "whisper": Shape("whisper", layers=32, width=1280, vocabulary=51866, keys=1500, tokens=64),
}
_TITLES = {"bart": "BART-large", "whisper": "Whisper-large"}


def _tiny(shape: Shape) -> Shape:
    keys = 24 if shape.family == "bart" else shape.keys  # Optimum exports Whisper at one length.
    return replace(shape, layers=1, width=128, vocabulary=512, keys=keys, tokens=6)


def _random_model(shape: Shape, device: str) -> Any:
    """The same in every process."""
    import torch
    from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq

    sizes = {"layers": shape.layers, "attention_heads": shape.width // _HEAD_SIZE}
    sizes["ffn_dim"] = 4 * shape.width
    is_audio = shape.family == "whisper"
    config = AutoConfig.for_model(
        shape.family,
        d_model=shape.width,
        vocab_size=shape.vocabulary,
        **{f"{part}_{k}": x for part in ("encoder", "decoder") for k, x in sizes.items()},
        **dict.fromkeys(("bos_token_id", "decoder_start_token_id"), _START),
        eos_token_id=_END,
        pad_token_id=_PAD,
        forced_eos_token_id=None,
        begin_suppress_tokens=None,
        **({"num_mel_bins": _MELS} if is_audio else {}),
    )
    torch.manual_seed(0)
    kind = AutoModelForSpeechSeq2Seq if is_audio else AutoModelForSeq2SeqLM
    with torch.device(device):
        # PyTorch's exporter mixes float32 into a float16 graph, unless attention is spelled out.
        return kind.from_config(config, attn_implementation="eager").half().eval()


def _export_graph(shape: Shape, folder: Path, device: str, graph: str) -> None:
    """As Optimum exports it, but without the session in which it tidies the outputs' shapes."""
    sys.modules["diffusers"] = None  # type: ignore[assignment]  # Optimum would import it.
    import optimum.exporters.onnx.model_configs  # noqa: F401 - it registers the families
    from optimum.exporters.onnx import export
    from optimum.exporters.tasks import TasksManager
    from optimum.exporters.utils import get_encoder_decoder_models_for_export

    model = _random_model(shape, device)
    if graph == _GRAPHS[0]:
        model.save_pretrained(folder / _CHECKPOINT)
        model.config.save_pretrained(folder)
        model.generation_config.save_pretrained(folder)
    task = "automatic-speech-recognition" if shape.family == "whisper" else "text2text-generation"
    configure = TasksManager.get_exporter_config_constructor(
        "onnx", model, f"{task}-with-past", library_name="transformers"
    )
    parts = get_encoder_decoder_models_for_export(
        model, configure(model.config, float_dtype="fp16")
    )
    # Past 2 GB, PyTorch writes a file for each weight, under names that the graphs share.
    with tempfile.TemporaryDirectory(dir=folder) as own:
        path = Path(own, f"{graph}.onnx")
        export(*parts[graph], path, device=device, dtype="fp16", disable_dynamic_axes_fix=True)
        for file in Path(own).glob(f"{graph}.onnx*"):
            file.rename(folder / file.name)


def export_once(shape: Shape, folder: Path, device: str) -> None:
    """The graphs are exported side by side, since each takes a minute or more."""

    def write(path: Path) -> list[Feeds]:
        def export(graph: str) -> None:
            work = partial(_export_graph, shape, path.parent, device, graph)
            with closing(Worker()) as worker:
                result_of(worker, partial(with_optimum, work))

        with ThreadPoolExecutor(len(_GRAPHS)) as pool:
            list(pool.map(export, _GRAPHS))
        return []

    if not folder.exists():
        write_case(folder, write)


@cache
def _open_preheat(folder: Path, device: str) -> Any:
    import preheat.genai as og

    config = og.Config(folder)
    config.append_provider(device)
    return og.Model(config)


@cache
def _open_transformers(shape: Shape, folder: Path, device: str) -> Any:
    from transformers import AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq

    kind = AutoModelForSpeechSeq2Seq if shape.family == "whisper" else AutoModelForSeq2SeqLM
    model = kind.from_pretrained(folder / _CHECKPOINT, dtype="float16", attn_implementation="sdpa")
    return model.to(device).eval()


def _preheat(
    shape: Shape, folder: Path, device: str, batch: int, beams: int, seconds: float
) -> tuple[float, Array, Array]:
    """With the best texts, and the logits that follow them."""
    import preheat.genai as og

    model, length = _open_preheat(folder, device), 1 + shape.tokens
    params = og.GeneratorParams(model)
    params.set_search_options(batch_size=batch, num_beams=beams)
    params.set_search_options(min_length=length, max_length=length)
    inputs = og.NamedTensors({"input_ids": shape.sources(batch)})
    if shape.family == "whisper":
        inputs["audio_features"] = inputs["input_ids"]
        inputs["input_ids"] = np.full((batch, 1), _START)

    def generate() -> tuple[og.Generator, Array]:
        generator = og.Generator(model, params)
        generator.set_inputs(inputs)
        while not generator.is_done():
            generator.generate_next_token()
        return generator, np.stack([generator.get_sequence(row) for row in range(batch)])

    generator, texts = generate()
    logits = generator.get_logits()[::beams, 0]
    del generator
    generate()
    return median_ms(lambda: [generate()[1]], seconds, least_calls=3), texts, logits


def _transformers(
    shape: Shape, folder: Path, device: str, texts: Array, beams: int, seconds: float
) -> tuple[float, Array]:
    """With its logits after preheat's texts. Random weights leave near ties, so its own differ."""
    import torch
    from transformers import GenerationMixin

    model, length = _open_transformers(shape, folder, device), 1 + shape.tokens
    sources = torch.from_numpy(shape.sources(len(texts)))

    def generate() -> list[Array]:
        # Whisper's own `generate` is a transcription service around this loop.
        lengths = {"min_length": length, "max_length": length}
        found = GenerationMixin.generate(model, sources.to(device), num_beams=beams, **lengths)
        return [found.cpu().numpy()]

    with torch.inference_mode():
        given = torch.from_numpy(texts).long().to(device)
        logits = model(sources.to(device), decoder_input_ids=given).logits[:, -1].float().cpu()
        assert generate()[0].shape == texts.shape
        return median_ms(generate, seconds, least_calls=3), logits.numpy()


def _rows(
    shape: Shape, folder: Path, args: argparse.Namespace, ceilings: Ceilings
) -> Iterator[list[str]]:
    """One side's process ends before the other's starts, so each has all of the card's memory."""
    model, settings = (shape, folder, args.device), (args.beams, args.seconds)
    title = _TITLES[shape.family]
    with closing(Worker()) as worker:
        found = [result_of(worker, partial(_preheat, *model, x, *settings)) for x in args.batches]
    with closing(Worker()) as worker:
        for batch, (ours, texts, logits) in zip(args.batches, found, strict=True):
            theirs, wanted = result_of(worker, partial(_transformers, *model, texts, *settings))
            if not (error := worst_error([logits], [wanted])) < ERROR_LIMIT:
                raise SystemExit(f"{title} {batch}: its logits are {error:.1e} from PyTorch's.")
            share = shape.floor_ms(batch, args.beams, ceilings) / ours
            figures = rounded(ours), rounded(theirs), f"{theirs / ours:.2f}", f"{share:.0%}"
            yield [title, str(batch), *figures, f"{error:.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    add("--batches", type=int, nargs="+", default=[1, 32], metavar="SIZE")
    add("--beams", type=int, default=4)
    add("--seconds", type=float, default=3, help="how long each side is timed")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is a dry run, at tiny sizes")
    add("--folder", type=Path, help="where the models are kept from one run to the next")
    add("--write", action="store_true", help="only export the models to that folder")
    args = parser.parse_args()
    if args.write and not args.folder:
        parser.error("--write needs --folder.")
    if args.device == "cpu":
        print("This is a dry run, whose times and floors mean nothing.", file=sys.stderr)

    with tempfile.TemporaryDirectory() as scratch:
        models = {}
        for name in args.models:
            shape = SHAPES[name] if args.device == "cuda" else _tiny(SHAPES[name])
            models[shape] = (args.folder or Path(scratch)) / f"{name}-{args.device}"
            export_once(shape, models[shape], args.device)
        if not args.write:
            ceilings = measure_ceilings(args.device)
            header = ["Model", "Batch", "preheat, ms", "Transformers, ms", "Ratio"]
            rows = (row for model in models.items() for row in _rows(*model, args, ceilings))
            show([*header, "Share of floor", "Relative L2"], rows)
