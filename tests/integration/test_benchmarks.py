"""The benchmarks, in dry runs on tiny models: GPU time is too scarce to debug them."""

import math
import os
import re
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest

import preheat.genai as og
from benchmarks import __main__ as entry_point
from benchmarks.generation import language, serving
from benchmarks.harness.floors import Ceilings
from benchmarks.harness.measure import Measurement
from benchmarks.harness.memory import DeviceMemory
from benchmarks.harness.processes import Failure, isolated
from benchmarks.harness.records import Record
from benchmarks.harness.tables import read_tables
from benchmarks.inference import bfloat16, cpu, gpu_report
from benchmarks.inference.call import APIS
from benchmarks.inference.operators import compare as operators
from benchmarks.inference.operators.cases import CASES as OPERATORS
from benchmarks.inference.unseen import sweep
from benchmarks.inference.unseen.results import NOT_EXPORTED, Result
from benchmarks.startup import first_result
from benchmarks.training import step
from corpus.layout import MODEL, read_inputs, write_case
from corpus.reference import reference_outputs, worst_error
from corpus.synthetic.models import Model
from tests.support.genai import TINY
from tests.support.models import noise, parse_model
from tests.support.paths import ROOT
from tests.support.stored import feeds_for, save_model


def write_stand_in(folder, element, operator):
    """A tiny model with ResNet-50's interface."""

    def build(path):
        path.write_bytes(
            parse_model(f"""
                tiny ({element}[batch, 3, 224, 224] pixel_values) => ({element}[batch, 3] logits) {{
                    axes = Constant<value_ints = [2, 3]>()
                    logits = {operator}<keepdims = 0>(pixel_values, axes)
                }}""")
        )
        return [Model("resnet50", "float32").feeds((2,))]

    write_case(folder, build)


def benchmark(name, *arguments):
    command = [sys.executable, "-m", "benchmarks", name, *arguments, "--device", "cpu"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def wait_for_ever():
    threading.Event().wait()


def test_a_wrong_result_fails_its_rows_and_no_others(tmp_path):
    write_stand_in(tmp_path / "resnet50-float32", "float", "ReduceMax")
    write_stand_in(tmp_path / "resnet50-float16", "float16", "ReduceMin")
    has_torch = find_spec("torch")  # It measures the ceilings.
    options = ["--only", "resnet50", "--seconds", "0", *([] if has_torch else ["--no-floors"])]
    done = benchmark("gpu", tmp_path, *options)
    assert done.returncode == 1, done.stderr
    errors = dict(read_tables(done.stdout)[-1].select(["Case", "Relative L2"]).rows)
    for batch in (1, 32):
        assert errors[f"ResNet-50 float32, batch {batch}"] == "0.0e+00 / 0.0e+00 / 0.0e+00"
        for side in ("preheat", "ort-default", "ort-best"):
            assert f"float16, batch {batch}, {side}: the first result is wrong" in done.stdout
    assert "| ResNet-50 float16, batch 32 | failed | failed | failed |" in done.stdout
    if has_torch:
        assert "| ResNet-50 float32, batch 32 | 0.0 | 19 | 19.3 | " in done.stdout


def test_the_cpu_benchmark_gives_each_model_its_floor(tmp_path):
    def write(path):
        text = "dense (float[64, 64] x) => (float[64, 64] y) { y = MatMul(x, x) }"
        path.write_bytes(parse_model(text))
        return [{"x": noise(64, 64)}]

    write_case(folder := tmp_path / "dense", write)
    ceilings = Ceilings({"float32": 2 * 64**3 * 1e3}, 1e12, math.inf)
    (result,) = cpu.compare(folder, read_inputs(folder), ["onnxruntime"], 1, 0, ceilings)
    assert (result.floor.bound, result.floor.ms) == ("compute", pytest.approx(1))
    assert "| 1.00 |" in str(cpu.tabulate({"dense": result}, ["onnxruntime", "openvino"]))


def test_the_bfloat16_benchmark_gives_each_side_its_precision(tmp_path):
    def write(path):
        text = "dense (float[1, 300] x) => (float[1, 300] y) { y = MatMul(x, w) }"
        path.write_bytes(parse_model(text, {"w": noise(300, 300)}))
        return [{"x": noise(1, 300)}]

    write_case(folder := tmp_path / "dense", write)
    sides = [bfloat16.OURS, bfloat16.FLOAT32]
    half, full = results = bfloat16.compare(folder, 0, sides, 1, 0)
    assert full.error < 1e-5 < half.error
    assert f"| {half.error:.1e} |" in str(bfloat16.tabulate({"dense": results}, sides))


@pytest.mark.parametrize("name", ["depthwise 7x7, 384x14x14", "transpose, keys", "tile"])
def test_lone_operators_are_checked_and_timed(name):
    assert operators.compare(OPERATORS[name], 1, 0).ratio > 0


def test_the_sweep_prints_every_row_and_times_only_right_answers(tmp_path):
    for name, operator in (("swin", "ReduceMean"), ("beit", "ReduceMax")):
        write_stand_in(case := tmp_path / f"{name}.dynamo", "float", operator)
        np.savez(case / "expected.npz", read_inputs(case)[0]["pixel_values"].mean((2, 3)))
    arguments = ["--exporters", "dynamo", "--jobs", "1", "--seconds", "0"]
    done = benchmark("unseen", "measure", tmp_path, *arguments, "--only", "swin", "beit", "gru")
    (_, (summary,)), (header, (wrong, missing, right)) = read_tables(done.stdout)
    assert done.returncode == 1
    assert header == ["Model", "CPU, dynamo, ms", "CPU, dynamo, ratio"]
    assert (wrong, missing) == (["beit", "Failed", ""], ["gru", "Not run", ""])
    assert summary[:3] == ["CPU", "1 of 3", right[-1]]
    assert "beit, CPU, dynamo: failed: wrong: relative L2" in done.stderr


def test_a_missing_export_fails_the_sweep(tmp_path):
    outcomes = {tmp_path / "swin.dynamo": Result(1, 2, 0), tmp_path / "gru.dynamo": NOT_EXPORTED}
    with mock.patch.object(sweep, "time_cases", return_value=outcomes):
        assert not sweep.measure([None], [*outcomes], ["cpu"], 0)


def test_quantised_models_are_made_checked_and_timed(tmp_path):
    def build(path):
        text = """tiny (float[batch, 3, 224, 224] pixel_values) => (float[batch, 4, 7, 7] logits) {
            logits = Conv<strides = [32, 32]>(pixel_values, w)
        }"""
        path.write_bytes(parse_model(text, {"w": noise(4, 3, 2, 2)}))
        return [Model("resnet50", "float32").feeds((2,))]

    write_case(tmp_path / "resnet50-float32", build)
    done = benchmark("quantised", tmp_path, "--only", "qdq-from-float16", "--seconds", "0.001")
    assert done.returncode == 0, done.stderr
    assert read_tables(done.stdout)[0].select(["Model", "Ratio to float16, batch 32"]).rows == [
        ["ResNet-50 QDQ, float16 image", ""]
    ]


def test_accuracy_checks_both_precisions(tmp_path):
    write_stand_in(tmp_path / "resnet50-float32", "float", "ReduceMax")
    done = benchmark("accuracy", tmp_path)
    assert done.returncode == 0, done.stderr
    assert read_tables(done.stdout)[0].rows == [["resnet50-float32", *["0.0e+00"] * 4]]


def test_a_call_is_checked_timed_and_recorded_through_each_api(tmp_path):
    done = benchmark("--record", tmp_path / "call.md", "call", "--seconds", "0")
    assert done.returncode == 0, done.stderr
    assert Record(tmp_path / "call.md").table(["Call"]).rows == [[x] for x in APIS]


def test_the_entry_point_lists_the_benchmarks_that_the_manual_names(capsys):
    assert entry_point.main() == 0
    listing, manual = capsys.readouterr().out, (ROOT / "benchmarks/README.md").read_text("utf-8")
    for name in entry_point.BENCHMARKS:
        assert re.search(rf"\n  {name} +[A-Z]", listing)
        assert re.search(rf"`{name}[ `]", manual)
    assert entry_point.main("gpus") == 2
    assert "no benchmark named 'gpus'" in capsys.readouterr().err


def test_startup_reports_each_side_and_who_imported_the_compiler(tmp_path, monkeypatch, capsys):
    def build(path):
        save_model(path)
        return [feeds_for(0), feeds_for(0, rows=9)]

    write_case(tmp_path / "tiny", build)
    monkeypatch.setattr(sys, "argv", ["startup", "--corpus", str(tmp_path), "--repeats", "1"])
    assert first_result.main() == 0
    *_, phases, shapes = read_tables(capsys.readouterr().out)
    assert dict(phases.select(["Start", "Compiler imported"]).rows) == {
        "ONNX Runtime": "",
        "Cache empty": "yes",
        "Second start": "no",
        "Cache filled": "no",
    }
    assert shapes.select(["Unseen shape", "Compiler imported"]).rows == [["9x160", "no"]]


def test_startup_checks_a_first_token_against_a_plain_session(tmp_path):
    write_case(folder := tmp_path / "phi35", lambda path: first_result.write_phi(path, TINY))
    ours, theirs = (
        first_result.start(x, folder, "cpu", tmp_path) for x in ("preheat", "onnxruntime")
    )
    assert ours.outputs[0].shape == (1, TINY.vocabulary)
    assert worst_error(ours.outputs, theirs.outputs) < 0.1


def test_generation_on_a_gpu_runs_and_checks_its_outputs(small_gpu, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(language, "_BATCH", 2)
    work = language.Workload(long=6, short=3, steps=2, repeats=1)
    phi = replace(TINY, dtype=np.float16, block=0)
    ceilings = Ceilings({"float16": 1e12, "float32": 1e12}, 1e9, 1e9)
    assert language.on_gpu(tmp_path, phi, work, "cpu", ceilings)
    _, _, floors, batches = read_tables(capsys.readouterr().out)
    assert floors.select(["Bound by"]).rows == [["memory"]] * 2
    assert "Gain in tokens a second" in batches.header


def test_the_serving_benchmark_checks_its_outputs_and_reports_each_case(tmp_path, capsys):
    model = serving.open_model(TINY.write(tmp_path), "cpu")
    work = serving.Workload(((1, 20), (3, 9)), requests=3, tokens=10, steps=3, repeats=1)
    assert serving.decoding(model, TINY, tmp_path, work, 1e9, 1e-4)
    assert serving.saturated(model, TINY, work, 1e9, 1e-4)
    engine, prompt = og.Engine(model), np.arange(3, 9)
    _, (answer,) = serving.timed_answers(engine, [prompt], 3)
    assert serving.shortfall(engine, prompt, [*answer[:-1], answer[-1] ^ 1]) > 1e-3
    assert serving.arrivals(model, work, 1e-4)
    assert serving.speculation(model, np.resize([5, 6, 7], 30), work)
    assert [len(x.rows) for x in read_tables(capsys.readouterr().out)] == [3, 1, 1, 1]


def test_a_training_side_is_compared_with_no_other_than_its_baseline(tmp_path, capsys):
    def report(**losses):
        results = {
            step.Job("bert", side, "cpu", 1, tmp_path): (None, step.Steady(1, each, 5, 0, 0))
            for side, each in losses.items()
        }
        is_right, (table,) = step.report(results), read_tables(capsys.readouterr().out)
        return is_right, dict(table.select(["Side", "Ratio"]).rows)

    assert report(eager=[1], compile=[1]) == (True, {"Eager": "", "torch.compile": ""})
    assert report(preheat=[1]) == (False, {})
    assert report(eager=[1, 1], preheat=[1, math.nan]) == (False, {"Eager": "1.00"})


@pytest.mark.parametrize(("pid", "used"), [(os.getpid(), 7), (-1, 30)], ids=["listed", "unlisted"])
def test_device_memory_is_the_process_own_where_nvml_lists_it(pid, used, monkeypatch):
    nvml = mock.Mock(NVMLError=OSError)
    nvml.nvmlDeviceGetMemoryInfo.side_effect = [mock.Mock(used=100), mock.Mock(used=130)]
    nvml.nvmlDeviceGetComputeRunningProcesses.return_value = [mock.Mock(pid=pid, usedGpuMemory=7)]
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    assert DeviceMemory().used_bytes() == used


def test_the_fused_bert_computes_what_the_exported_one_does(tmp_path):
    for tool in ("torch", "transformers", "onnxscript"):
        pytest.importorskip(tool)
    tiny = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    results = []
    for model in (Model("bert", "float32"), Model("bert", "float32", fused=True)):
        folder = tmp_path / model.name
        write_case(folder, partial(model.write, **tiny))
        results.append(reference_outputs(folder / MODEL, read_inputs(folder)))
    assert max(map(worst_error, *results)) < 1e-5


def test_the_mean_is_geometric_and_needs_every_case(capsys):
    def row(*medians):
        results = (Measurement(ms, 0, 0, 0, 0) if ms else Failure("broke") for ms in medians)
        return dict(zip(sides, results, strict=True))

    sides = ["preheat", "ort-default", "ort-best"]
    gpu_report.report({"small": row(1, 2, 1), "large": row(2, 16, None)}, sides, {})
    text = capsys.readouterr().out
    assert "| Geometric mean |  |  |  | 4.00 |  |" in text
    assert "- large, ort-best: broke" in text


@pytest.mark.parametrize(
    ("work", "timeout", "reason"),
    [
        (partial(int, "one"), 60, "ValueError"),
        (partial(os._exit, 3), 60, "ended with status 3"),
        (wait_for_ever, 0.1, "no result within"),
    ],
)
def test_a_failing_process_is_a_result(work, timeout, reason):
    assert reason in isolated(work, timeout).reason


@pytest.mark.parametrize(
    ("got", "error"), [([3, 4], 0), ([3, 5], 0.2), ([3, np.nan], math.inf), ([[3, 4]], math.inf)]
)
def test_the_worst_output_sets_the_error(got, error):
    want = np.float32([3, 4])
    assert worst_error([want, np.float32(got)], [want, want]) == error
