"""`preheat build`, and running what it makes."""

import json
import os
import sys
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from preheat import InferenceSession, errors
from preheat.cache import Store
from preheat.cli import main
from preheat.engine import CpuBackend
from preheat.plan import GpuTarget
from preheat.runtime import cpu, gpu
from preheat.sources.bundle import Bundle
from tests.support.models import CUDA, assert_close, noise, open_session, parse_model, reference
from tests.support.paths import DATA
from tests.support.stored import assert_runs, feeds_for, printed_json, python, save_model, weight

pytestmark = pytest.mark.usefixtures("models_on_disk")

HERE = cpu.host_target().name
MANIFEST = {"format": "preheat-bundle", "version": 1, "model": "graph.onnx"}


def command(*words):
    with pytest.raises(SystemExit) as ending:
        main(list(map(str, words)))
    return ending.value.code


@pytest.fixture
def bundle_for(tmp_path):
    """Builds a bundle that serves axis 0, and then removes the model and the cache."""

    def build(*targets, external=False):
        (folder := tmp_path / "model").mkdir()
        model, bundle = save_model(folder / "m.onnx", external=external), tmp_path / "m.preheat"
        np.savez(folder / "call.npz", **feeds_for(0))
        options = [f"--target={target}" for target in targets]
        call = folder / "call.npz"
        assert command("build", model, "-o", bundle, "--inputs", call, "--no-tf32", *options) == 0
        for path in folder.iterdir():
            path.unlink()
        Store.open().clear()
        return bundle

    return build


@pytest.fixture
def card_without_triton(fake_driver, monkeypatch):
    """Puts the fake GPU on a machine that has no Triton."""

    def install(target):
        device = gpu.Gpu("Another card", target, fake_driver)
        monkeypatch.setattr(gpu, "open_gpu", lambda ordinal: device)
        monkeypatch.setattr("importlib.util.find_spec", lambda name, *_: None)

    return install


def write_archive(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def become_another_release(monkeypatch):
    for module in ("engine.onnx_file", "sources.bundle"):
        monkeypatch.setattr(f"preheat.{module}.own_digest", lambda: "another release")


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.parametrize("external", [False, True])
def test_bundle_runs_without_compiling_and_compiles_what_it_lacks(bundle_for, builds, external):
    bundle = bundle_for(HERE, external=external)
    session = InferenceSession(bundle)
    assert_runs(session, axis=0, rows=7)
    assert not builds
    bundle.write_bytes(b"")
    assert_runs(session, axis=1)
    assert len(builds) == 1


@pytest.mark.parametrize(
    ("built", "asked", "is_served"),
    [("bfloat16", "bfloat16", True), ("bfloat16", "float32", False), ("float16", "float32", True)],
)
def test_a_cpu_plan_serves_only_its_own_precision(tmp_path, builds, built, asked, is_served):
    model, bundle = tmp_path / "m.onnx", tmp_path / "m.preheat"
    model.write_bytes(parse_model("g (float[4] x) => (float[4] y) { y = Relu(x) }"))
    assert command("build", model, "-o", bundle, "--target", HERE, "--precision", built) == 0
    Store.open().clear()
    builds.clear()
    InferenceSession(bundle, providers=[("CPUExecutionProvider", {"precision": asked})])
    assert (not builds) == is_served


@pytest.mark.integration
def test_command_runs_a_bundle_with_no_compiler_and_no_cache(bundle_for, tmp_path, monkeypatch):
    bundle = bundle_for(HERE, external=True)
    np.savez(tmp_path / "in.npz", **feeds_for(0))
    monkeypatch.setenv("PREHEAT_CACHE_SIZE", "0")
    program = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["onnx", "triton", "msgspec", "preheat.compiler"]))
        from preheat.cli import app
        app(["run", "--device", "cpu", *sys.argv[1:]], standalone_mode=False)
        print("true")"""
    files = "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz"
    assert printed_json(python(program, bundle, *files))
    with np.load(tmp_path / "out.npz") as saved:
        assert_close(saved["y"], (feeds_for(0)["x"] @ weight(0)).sum(0, keepdims=True), 1e-4)


def test_bench_gives_onnxruntime_the_model_inside(bundle_for, tmp_path, capsys):
    bundle = bundle_for(HERE, external=True)
    np.savez(call := tmp_path / "in.npz", **feeds_for(0))
    options = "--against=onnxruntime", "--device=cpu", "--seconds=0"
    assert command("bench", bundle, "--inputs", call, *options) == 0
    assert "The outputs agree" in capsys.readouterr().out


def test_any_card_of_the_architecture_needs_no_triton(bundle_for, card_without_triton):
    bundle = bundle_for("sm_80", "sm_86")
    card_without_triton(replace(GpuTarget.named("sm_86"), processors=28))
    session = open_session(bundle, CUDA)
    assert_runs(session)
    with pytest.raises(errors.EPFail, match=r"no usable plan for this call.*Triton"):
        session.run(None, feeds_for(1))


def test_another_architecture_is_recompiled_or_refused(
    fake_driver, bundle_for, card_without_triton, builds
):
    bundle = bundle_for("sm_80")
    assert_runs(open_session(bundle, CUDA))
    assert len(builds) == 1
    card_without_triton(GpuTarget.named("sm_89"))
    with pytest.raises(errors.EPFail, match=r"on sm_89.*built for sm_80.*Triton is not installed"):
        open_session(bundle, CUDA).run(None, feeds_for(0))


@pytest.mark.integration
def test_real_kernels_are_built_with_no_gpu(bundle_for):
    pytest.importorskip("triton")
    plans = [data for name, data in members_of(bundle_for("sm_80")).items() if "plans/" in name]
    assert any(b"\x7fELF" in data and b".target sm_80" in data for data in plans)


@pytest.mark.skipif(HERE == "neon", reason="needs x86-64")
@pytest.mark.parametrize(("targets", "is_served"), [(["neon", "sse"], True), (["neon"], False)])
def test_lesser_instruction_set_serves_and_a_foreign_one_does_not(
    bundle_for, builds, targets, is_served
):
    assert_runs(InferenceSession(bundle_for(*targets)))
    assert (not builds) == is_served


def test_tuning_travels_in_the_bundle_and_beats_an_untuned_stored_plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = save_model(tmp_path / "m.onnx")
    np.savez("call", **feeds_for(0, rows=40))
    assert command("tune", model, "--device=cpu", "--inputs=call.npz", "--export=t.json") == 0
    Store.open().clear()
    assert command("tune", "--import=t.json") == 0
    assert command("build", model, "--target", HERE, "--inputs=call.npz") == 0
    Store.open().clear()
    tuned, load = [], CpuBackend.load

    def spy(backend, compiled):
        tuned.append(any(step.tuned for step in compiled.plan.steps))
        return load(backend, compiled)

    monkeypatch.setattr(CpuBackend, "load", spy)
    for path in (model, "m.preheat"):
        assert_runs(InferenceSession(path), rows=40)
    assert tuned == [False, True]


def test_another_release_recompiles(bundle_for, builds, monkeypatch):
    bundle = bundle_for(HERE, external=True)
    become_another_release(monkeypatch)
    for _ in range(2):
        assert_runs(InferenceSession(bundle))
    assert len(builds) == 1


def test_another_release_finds_damage_to_the_weights(bundle_for, monkeypatch):
    bundle = bundle_for(HERE, external=True)
    bundle.write_bytes(bundle.read_bytes().replace(weight(0).tobytes(), weight(1).tobytes()))
    become_another_release(monkeypatch)
    with pytest.raises(errors.InvalidProtobuf, match="damaged"):
        InferenceSession(bundle)


def test_manifest_may_have_a_bom_but_must_be_utf8(tmp_path):
    def bundle(encoding):
        members = {"manifest.json": json.dumps(MANIFEST).encode(encoding), "graph.onnx": model}
        return write_archive(tmp_path / "m.preheat", members)

    model = save_model(tmp_path / "m.onnx").read_bytes()
    assert_runs(InferenceSession(bundle("utf-8-sig")))
    with pytest.raises(errors.InvalidProtobuf, match="utf-8"):
        InferenceSession(bundle("utf-16"))


def test_sizes_may_depend_on_a_random_operator(tmp_path, builds, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "f (float[n] x) => (int64[1, ?] y) { r = RandomUniformLike<low=1.0, high=2.0>(x)"
    (tmp_path / "m.onnx").write_bytes(parse_model(text + " y = NonZero(r) }"))
    assert command("build", "m.onnx", "--target", HERE) == 0
    (y,) = InferenceSession("m.preheat").run(None, {"x": np.zeros(3, np.float32)})
    assert y.tolist() == [[0, 1, 2]]
    assert not builds


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_version_1_as_documented_opens(tmp_path, compression):
    """Never change this test: every release must open these."""
    model = save_model(tmp_path / "m.onnx", external=True)
    manifest = MANIFEST | {"external": {"w.bin": "data/0"}, "release": "0.0", "new": "ignored"}
    members = {
        "manifest.json": json.dumps(manifest),
        "graph.onnx": model.read_bytes(),
        "data/0": weight(0).tobytes(),
        f"compiled/plans/{'0' * 32}": b"of a release long ago",
    }
    (tmp_path / "w.bin").unlink()
    assert_runs(InferenceSession(write_archive(tmp_path / "m.preheat", members, compression)))


@pytest.mark.parametrize("large_bytes", [100, 1 << 20], ids=["mapped", "in-memory"])
def test_version_1_as_first_released_opens_whole(monkeypatch, large_bytes):
    """Never rebuild this file: `preheat build --target avx2` of the first release wrote it."""
    monkeypatch.setattr("preheat.sources.source.LARGE_BYTES", large_bytes)
    read, entry = [], Bundle.entry

    def spy(bundle, kind, key):
        span = entry(bundle, kind, key)
        read.append(kind)
        return span

    monkeypatch.setattr(Bundle, "entry", spy)
    session = InferenceSession(DATA / "bundle-v1.preheat")
    assert [(x.name, x.shape) for x in session.get_inputs()] == [("x", ["n", 24])]
    assert session.get_modelmeta().graph_name == "layer"
    x, w = noise(5, 24), np.arange(24 * 16).reshape(24, 16) % 7 - 3
    want = np.maximum(x @ w + np.arange(16), 0).astype(np.float32)
    assert_close(session.run(None, {"x": x}), [want], 1e-5)
    assert not read, "only the release that wrote compiled/ may read it"


def test_model_swapped_inside_a_bundle_gets_no_stale_plan(bundle_for, tmp_path):
    bundle, other = bundle_for(HERE), save_model(tmp_path / "other.onnx", seed=1)
    write_archive(bundle, members_of(bundle) | {"model.onnx": other.read_bytes()})
    assert_runs(InferenceSession(bundle), seed=1)


@pytest.mark.parametrize("part", ["compiled/plans", "compiled/weights", "model.onnx"])
def test_damage_is_mended_from_the_model_or_reported(bundle_for, builds, part):
    bundle = bundle_for(HERE)
    data = bytearray(bundle.read_bytes())
    with zipfile.ZipFile(bundle) as archive:
        members = [x for x in archive.infolist() if x.filename.startswith(part)]
    assert members
    for member in members:
        data[member.header_offset + 50 + len(member.filename) + member.file_size // 2] ^= 1
    bundle.write_bytes(data)
    if part == "model.onnx":
        with pytest.raises((errors.NoSuchFile, errors.InvalidProtobuf), match="damaged"):
            InferenceSession(bundle)
    else:
        assert_runs(InferenceSession(bundle))
        assert len(builds) == 1


def test_truncated_bundle_is_named(bundle_for):
    os.truncate(bundle := bundle_for(HERE), 5000)
    with pytest.raises(errors.InvalidProtobuf, match=r"m\.preheat.*truncated or damaged"):
        InferenceSession(bundle)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"data.pkl": ""}, "a ZIP archive, but not a bundle"),
        ({"manifest.json": "{"}, "damaged"),
        ({"manifest.json": json.dumps(MANIFEST | {"version": 2})}, "version 2.*Upgrade"),
        ({"manifest.json": json.dumps(MANIFEST | {"external": 1})}, "manifest is malformed"),
        ({"manifest.json": json.dumps(MANIFEST)}, "lacks 'graph.onnx'"),
    ],
)
def test_other_archives_are_refused(tmp_path, members, message):
    with pytest.raises(errors.InvalidProtobuf, match=message):
        InferenceSession(write_archive(tmp_path / "m.preheat", members))


def test_segments_that_the_calls_reach_are_bundled(tmp_path, builds, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parse_model("""f (float[n] x) => (float[?] y) {
        total = ReduceSum<keepdims=0>(x)  zero = Constant<value=float {0}>()
        up = Greater(total, zero)
        y = If(up) <then_branch = a () => (float[?] p) { p = Concat<axis=0>(x, x) },
                    else_branch = b () => (float[?] q) { q = Neg(x) }>
    }""")
    (tmp_path / "m.onnx").write_bytes(model)
    calls = {"up": {"x": np.ones(3, np.float32)}, "down": {"x": -np.ones(3, np.float32)}}
    for name, feeds in calls.items():
        np.savez(name, **feeds)
    assert command("build", "m.onnx", "--target", HERE, "--inputs=up.npz", "--inputs=down.npz") == 0
    Store.open().clear()
    session = InferenceSession("m.preheat")
    for feeds in calls.values():
        assert_close(session.run(None, feeds), reference(model, feeds))
    assert not builds


def test_shape_that_needs_its_own_variant_is_bundled(tmp_path, builds, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "f (float[n] a, float[m] b) => (float[n] y) { y = Add(a, b) }"
    (tmp_path / "m.onnx").write_bytes(parse_model(text))
    options = "--target", HERE, "--shape=a=5", "--shape=b=1"
    assert command("build", "m.onnx", *options) == 0
    assert command("build", "m.preheat", *options, "-o", "rebuilt.preheat") == 0
    session = InferenceSession("rebuilt.preheat")
    for length in (1, 4):
        (y,) = session.run(None, {"a": [1] * 4, "b": [2] * length})
        assert y.tolist() == [3] * 4
    assert not builds


def test_failed_build_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx").write_bytes(parse_model("f (float x) => (float y) { y = Neg(x) }"))
    (tmp_path / "m.preheat").write_text("earlier")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "Triton is not installed" in command("build", "m.onnx", "--target=sm_80")
    assert "For a CPU: avx512" in command("build", "m.onnx", "--target=z80")
    assert "the model itself" in command("build", "m.onnx", "-o", "m.onnx")
    assert "ends in .preheat" in command("build", "m.onnx", "-o", "m.bin")
    assert "folder that exists" in command("build", "m.onnx", "-o", "absent/m.preheat")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_cache_commands(tmp_path, cache_dir, capsys):
    assert_runs(InferenceSession(save_model(tmp_path / "m.onnx")))
    (store := Store.open()).put("tuning", "0" * 32, b"costly")
    assert command("cache", "info") == 0
    shown = capsys.readouterr().out
    assert str(cache_dir) in shown
    assert ["weights", "1"] in [line.split()[:2] for line in shown.splitlines()]
    assert command("cache", "clear", "--keep-tuning") == 0
    assert [entry.kind for entry in store.entries()] == ["tuning"]
    assert command("cache", "clear") == 0
    assert not list(store.entries())
