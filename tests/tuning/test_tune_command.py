"""`preheat tune`, and the files that it exports and imports."""

import io
import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from preheat.cache import Store, tuning_file
from preheat.cache.tuning import TuningTable
from preheat.cli import main
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.compiler.tuning.trials import StepTrials
from preheat.engine.backends import build_for
from preheat.errors import InvalidArgument
from preheat.options import CompileOptions
from preheat.plan import CPU_TARGETS, GpuTarget
from tests.support.models import CPU, assert_close, noise, parse_model
from tests.support.paths import DATA
from tests.support.tuning import EXHAUSTIVE, NEGATE, Searches, session_with, unchanged

# In the first release's format, which every later one must read. Never edit it.
VERSION_1 = (DATA / "tuning-v1.json").read_text()
TUNE = "tune model.onnx --device cpu --shape x=8x40"


@pytest.fixture
def preheat(capsys, monkeypatch, tmp_path):
    """Gives what the command printed. It must end with `status`, or an error that holds it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "160")
    Path("model.onnx").write_bytes(NEGATE)

    def invoke(command, status=0):
        with pytest.raises(SystemExit) as ending:
            main(command.split())
        code = ending.value.code
        assert status in str(code) if isinstance(status, str) else code == status
        return capsys.readouterr().out

    return invoke


@pytest.fixture
def searches(monkeypatch):
    searches = Searches(monkeypatch)
    searches.plant(unchanged)
    return searches


@pytest.fixture
def change_cache(monkeypatch, tmp_path):
    return lambda: monkeypatch.setenv("PREHEAT_CACHE_DIR", str(tmp_path / "elsewhere"))


def run(options, provider=CPU):
    x = noise(8, 40)
    assert_close(session_with(options, provider).run(None, {"x": x}), [-x])


def test_tune_prints_before_and_after_and_sessions_use_the_result(preheat, searches):
    run({})
    assert not searches.uses_planted(s0=8)
    (row,) = (line for line in preheat(TUNE).splitlines() if line.startswith("pointwise"))
    assert row.split()[-4:] == ["1", "2000000.0", "1000000.0", "Planted(number=0)"]
    run({})
    assert searches.uses_planted(s0=8)


@pytest.mark.parametrize(("is_terminal", "unit"), [(True, "?s"), (False, "µs")])
def test_tune_prints_in_an_ascii_locale(preheat, searches, monkeypatch, is_terminal, unit):
    stdout = io.TextIOWrapper(io.BytesIO(), "ascii")
    stdout.isatty = lambda: is_terminal
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        preheat(TUNE)
    assert f"now take 1,000,000.0 {unit}" in stdout.buffer.getvalue().decode("utf-8")


def test_tune_times_only_what_has_no_result_unless_asked(preheat, searches):
    preheat(TUNE)
    repeated = preheat(TUNE)
    assert "Timed 0 candidates" in repeated
    assert "Planted(number=0)" in repeated
    assert "Timed 0" not in preheat(f"{TUNE} --again")
    assert "Timed 0" not in preheat(TUNE.replace("8x40", "100x40"))
    assert [searches.uses_planted(s0=rows) for rows in (8, 30, 100)] == [True, False, True]


def test_another_machine_imports_the_results(preheat, searches, change_cache, provider):
    device = "cpu" if provider == CPU else "cuda"
    preheat(f"{TUNE.replace('cpu', device)} --no-tf32 --export tuned.json")
    change_cache()
    run({}, provider)
    searches.timed.clear()
    assert "Imported 1 result from tuned.json" in preheat("tune --import tuned.json")
    for options in ({}, EXHAUSTIVE):
        run(options, provider)
        assert (searches.uses_planted(s0=8), searches.timed) == (True, [])


def test_spaces_in_a_devices_name_do_not_matter(preheat):
    Path("pasted.json").write_text(VERSION_1.replace("Some GPU", " Some\u00a0GPU"), "utf-8")
    preheat("tune --import pasted.json")
    (result,) = TuningTable(Store.open(), "sm_90", "Some GPU").results("0123456789abcdef" * 2)
    assert result.work == 197


def test_a_build_with_no_device_uses_the_results_of_its_architecture(
    preheat, searches, fake_driver
):
    preheat(TUNE.replace("cpu", "cuda"))
    for name, is_tuned in (("sm_90", True), ("sm_80", False)):
        lowered, target = lower(read_model(NEGATE), None), GpuTarget.named(name)
        searches.plans.append(build_for(lowered, target, CompileOptions(), Store.open()).plan)
        assert searches.uses_planted(s0=8) == is_tuned


@pytest.mark.parametrize(
    "change", [{"device": "another"}, {"choice": {"number": 7}}, {"algorithm": "Retired"}], ids=str
)
def test_a_result_that_does_not_apply_counts_as_absent(preheat, searches, change_cache, change):
    preheat(f"{TUNE} --export tuned.json")
    document = json.loads(Path("tuned.json").read_text())
    document["results"][0] |= change
    Path("tuned.json").write_text(json.dumps(document))
    change_cache()
    preheat("tune --import tuned.json")
    run({})
    assert not searches.uses_planted(s0=8)
    run(EXHAUSTIVE)
    assert searches.uses_planted(s0=8)


def test_ctrl_c_reports_and_exports_what_was_found(preheat, searches, monkeypatch):
    def check(trials, choice):
        if trials._template.kind == "reduction":
            raise KeyboardInterrupt

    model = "f (float[n, 40] x) => (float[n, 8] y) { p = MatMul(x, w)  y = Softmax(p) }"
    Path("model.onnx").write_bytes(parse_model(model, {"w": noise(40, 8)}))
    monkeypatch.setattr(StepTrials, "check", check)
    assert "Unfinished: 1 of 2" in preheat(f"{TUNE} --export tuned.json", status=130)
    (result,) = tuning_file.decode(Path("tuned.json").read_bytes(), "")
    assert result.problem == "matmul 8x40 by 40x8"


@pytest.mark.parametrize("target", [*CPU_TARGETS, "sm_90", "gfx90a"])
def test_results_are_read_back_for_every_target(cache_dir, target):
    result = replace(tuning_file.decode(VERSION_1.encode(), "")[0], target=target)
    table = TuningTable(Store(cache_dir), target, result.device)
    assert table.add(result)
    assert table.results(result.kernel) == [result]


def test_results_from_before_the_bfloat16_target_still_serve_its_processors(cache_dir):
    result = replace(tuning_file.decode(VERSION_1.encode(), "")[0], target="avx512-vnni")
    assert TuningTable(Store(cache_dir), result.target, result.device).add(result)
    assert TuningTable.for_target(Store(cache_dir), "avx512-bf16").results(result.kernel) == [
        result
    ]


def test_a_version_1_file_survives_import_and_export_whole(preheat):
    Path("old.json").write_text(VERSION_1)
    preheat("tune --import old.json --export new.json")
    old, new = (json.loads(Path(name).read_text())["results"] for name in ("old.json", "new.json"))
    assert sorted(new, key=str) == sorted(old, key=str)


@pytest.mark.parametrize(
    "data",
    [
        VERSION_1.replace("\n", "\r\n").encode("utf-8-sig"),
        VERSION_1.replace('"rows": 64', '"rows": 64.0').encode(),
        VERSION_1.replace('"complete": true', '"note": [1], "complete": null').encode(),
    ],
    ids=["windows", "floats", "other-fields"],
)
def test_a_file_may_have_been_saved_by_another_tool(preheat, data):
    Path("saved.json").write_bytes(data)
    preheat("tune --import saved.json --export all.json")
    exported = tuning_file.decode(Path("all.json").read_bytes(), "")
    assert sorted(exported, key=str) == sorted(tuning_file.decode(VERSION_1.encode(), ""), key=str)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_file_that_is_not_utf_8_is_refused_by_name(preheat, encoding):
    Path("saved.json").write_text(VERSION_1.replace("{", '{"note": "in µs", ', 1), encoding)
    preheat("tune --import saved.json", status="saved.json is not UTF-8")


def test_an_export_replaces_an_earlier_one_but_not_an_import(preheat):
    Path("old.json").write_text(VERSION_1)
    preheat(f"{TUNE} --import old.json --export old.json", status="an input of this command")
    assert Path("old.json").read_text() == VERSION_1
    assert "Exported 0 results" in preheat("tune --export old.json")


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (VERSION_1, "\n", "is empty"),
        (VERSION_1, "[]", "is not a tuning file"),
        (VERSION_1[300:], "", "cannot be read as JSON.*line"),
        ('"work": 128', r'"work": "\ud800"', "ud800.*not valid Unicode"),
        ('"version": 1', '"version": 2', "version 2.*Upgrade"),
        ('"work": 128,', "", r"results\[1\]: .*missing.*`work`"),
        ('"work": 128', '"work": 128, "work": 5', '"work" is given twice'),
        ('"rows": 6,', '"rows": 6.5,', r"results\[1\].choice.*Expected `int`, got `float`"),
        ("12.5", "NaN", r"results\[0\].rule_microseconds: Expected `float` >= 0"),
        ('"Tile"', '"Tile "', r"results\[0\].algorithm: Expected `str` matching"),
    ],
    ids=lambda text: text[:20],
)
def test_a_faulty_file_is_refused_with_the_cause(old, new, complaint):
    with pytest.raises(InvalidArgument, match=f"^mine.json.*{complaint}"):
        tuning_file.decode(VERSION_1.replace(old, new).encode(), "mine.json")


def test_nothing_is_imported_if_one_file_is_faulty(preheat):
    Path("good.json").write_text(VERSION_1)
    preheat("tune --import good.json --import model.onnx", status="model.onnx cannot be read")
    assert "Exported 0 results" in preheat("tune --export all.json")


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("tune", "Give a MODEL"),
        ("tune --import missing.json", "missing.json"),
        (f"{TUNE} --export nowhere/tuned.json", "a folder that exists"),
        (f"{TUNE} --export model.onnx", "the model itself"),
        ("tune --export model.onnx", "not a tuning file"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_timed(preheat, searches, command, complaint):
    preheat(command, status=complaint)
    assert (searches.timed, Path("model.onnx").read_bytes()) == ([], NEGATE)
