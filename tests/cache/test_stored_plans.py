"""Starting from the cache. Whatever becomes of it costs time, and never a result."""

import errno
import gc
import os
import shutil
import tempfile
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

from preheat import InferenceSession, background, errors
from preheat.cache import KINDS, Span, Store, digests
from preheat.cache import store as store_module
from preheat.compiler.frontend import onnx as frontend
from preheat.engine import Backend, CpuBackend, Engine, OnnxFile, OnnxModel, onnx_file
from preheat.sources import ModelSource, hashing
from tests.support.jobs import eventually, no_threads
from tests.support.models import CUDA, assert_close, open_session, parse_model, reference
from tests.support.stored import (
    WIDTH,
    assert_runs,
    feeds_for,
    printed_json,
    python,
    save_model,
    weight,
)

pytestmark = pytest.mark.usefixtures("models_on_disk")

RUN = """
import json, sys
import numpy as np
import preheat, preheat.sources.source
preheat.sources.source.LARGE_BYTES = 1024
session = preheat.InferenceSession(sys.argv[1])
x = np.ones((3, 160), np.float32)
sums = [float(session.run(None, {"x": x, "axes": [axis]})[0].sum()) for axis in (0, 1)]
heavy = {"preheat.compiler", "onnx", "triton", "google.protobuf", "ml_dtypes", "msgspec"}
print(json.dumps([sums, sorted(heavy & set(sys.modules))]))
"""
SUMS = pytest.approx([3 * weight(0).sum()] * 2, rel=1e-4)


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model.onnx")


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0x40
    path.write_bytes(data)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def replace_with_folder(path):
    path.unlink()
    path.mkdir()


def damage(how, *kinds):
    entries = list(Store.open().entries(*kinds))
    assert entries
    for entry in entries:
        how(entry.path)


@pytest.mark.integration
def test_start_from_stored_plans_imports_no_compiler(model):
    session = InferenceSession(model)
    assert_runs(session, 0)
    assert_runs(session, 1)
    assert printed_json(python(RUN, model)) == [SUMS, []]


def test_second_session_builds_nothing_at_any_size(model, provider, builds):
    assert_runs(open_session(model, provider))
    assert_runs(open_session(model, provider), rows=5)
    assert_runs(open_session(model.read_bytes(), provider), rows=2)
    assert len(builds) == 1


def test_stored_session_describes_its_model(model):
    first, second = InferenceSession(model), InferenceSession(model)
    assert second._engine.interface == first._engine.interface


def test_options_target_and_release_each_get_their_own_plan(model, cuda, builds, monkeypatch):
    InferenceSession(model).run(None, feeds_for(0))
    for use_tf32 in (False, True):
        open_session(model, CUDA, use_tf32).run(None, feeds_for(0))
    monkeypatch.setattr(onnx_file, "own_digest", lambda: "another release")
    assert_runs(InferenceSession(model))
    assert len(builds) == 4


@pytest.mark.parametrize("has_source", [True, False])
def test_the_version_is_in_every_plans_key(monkeypatch, tmp_path, has_source):
    if not has_source:
        monkeypatch.setattr(digests, "__file__", str(tmp_path / "frozen/cache/digests.pyc"))
    before = digests.own_digest.__wrapped__()
    monkeypatch.setattr("preheat.__version__", "99.0")
    assert digests.own_digest.__wrapped__() != before


def test_plan_is_rebuilt_when_its_tuning_is_out_of_date(model, builds, monkeypatch):
    assert_runs(InferenceSession(model))
    monkeypatch.setattr(Backend, "is_current", lambda self, plan: False)
    assert_runs(InferenceSession(model))
    assert len(builds) == 2


def test_segments_that_the_host_drives_are_stored(builds, tmp_path):
    branching = parse_model("""f (float[n] x) => (float[?] y) {
        total = ReduceSum<keepdims=0>(x)  zero = Constant<value=float {0}>()
        up = Greater(total, zero)
        y = If(up) <then_branch = a () => (float[?] p) { p = Concat<axis=0>(x, x) },
                    else_branch = b () => (float[?] q) { q = Neg(x) }>
    }""")
    (path := tmp_path / "model.onnx").write_bytes(branching)
    counts = []
    for _ in range(2):
        session = InferenceSession(path)
        for x in (np.ones(3, np.float32), -np.ones(3, np.float32)):
            assert_close(session.run(None, {"x": x}), reference(branching, {"x": x}))
        counts.append(len(builds))
    assert counts[0] == counts[1] >= 3


def test_a_partitioned_model_is_parsed_once_for_its_first_result(monkeypatch):
    reads, read = [], frontend.read_model
    monkeypatch.setattr(frontend, "read_model", lambda source: reads.append(1) or read(source))
    model = parse_model("""f (float[n] x) => (int64[?, ?] y) {
        r = Relu(x)  at = NonZero(r)  y = Neg(at)
    }""")
    assert InferenceSession(model).run(None, {"x": np.float32([-1, 2])})[0].tolist() == [[-1]]
    assert len(reads) == 1


def test_compiling_lets_go_of_the_model_without_waiting_for_the_collector(model):
    gc.disable()
    try:
        assert_runs(session := InferenceSession(model))
        assert Store.open().keys("models"), "the store gets its copy when the mapping ends"
    finally:
        gc.enable()
    assert_runs(session, axis=1)


def test_variants_share_weights_on_disk(model):
    session = InferenceSession(model)
    assert_runs(session, 0)
    assert_runs(session, 1)
    assert len(Store.open().keys("weights")) == 1


def test_weights_of_the_last_run_are_read_ahead_and_only_once(model, monkeypatch):
    store = Store.open()

    def preloading():
        (opened := OnnxModel(OnnxFile(model, store))).preload("test")
        return opened

    Engine(preloading(), CpuBackend(1, store=store)).run(feeds_for(0))
    background.finish_writes()
    reads, fill = [], Store.fill
    monkeypatch.setattr(Store, "fill", lambda *given: reads.append(given[1]) or fill(*given))
    want = (feeds_for(0)["x"] @ weight(0)).sum(0, keepdims=True)
    opened = preloading()
    eventually(lambda: reads)
    assert_close(Engine(opened, CpuBackend(1, store=store)).run(feeds_for(0)), [want], 1e-4)
    assert reads == ["weights"]


class TestChangedFiles:
    @pytest.mark.parametrize("external", [False, True])
    @pytest.mark.parametrize("mapped", [False, True])
    def test_change_in_place_is_noticed(self, tmp_path, external, mapped):
        """Size, inode and time of modification stay the same, and with a mapping all times do."""
        model = save_model(tmp_path / "model.onnx", external=external)
        changed = tmp_path / "w.bin" if external else model
        old = changed.read_bytes()
        new = old.replace(weight(0).tobytes(), weight(1).tobytes())
        mapping = np.memmap(changed, np.uint8, "r+")
        mapping[:] = np.frombuffer(old, np.uint8)  # Only a page's first write sets the times.
        before = changed.stat()
        assert_runs(InferenceSession(model))
        if mapped:
            mapping[:] = np.frombuffer(new, np.uint8)
        else:
            with changed.open("r+b") as file:
                file.write(new)
            os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert_runs(InferenceSession(model), seed=1)

    def test_every_block_of_a_large_file_counts(self):
        block = hashing.BLOCK_BYTES
        data = bytearray(2 * block + 5)

        def digest_with_one_at(position):
            data[position] = 1
            found = hashing.Hashing(Span(memoryview(data), 0, len(data))).result()
            data[position] = 0
            return found

        positions = 0, block - 1, block, 2 * block - 1, 2 * block + 4
        assert len({*map(digest_with_one_at, positions * 2)}) == len(positions)

    @pytest.mark.parametrize("has_disk", [True, False])
    def test_a_copy_of_many_blocks_is_exact(self, model, monkeypatch, has_disk):
        def refuse(*_):
            raise OSError(errno.ENOSPC, "The disk is full")

        monkeypatch.setattr(hashing, "BLOCK_BYTES", 1000)
        if not has_disk:
            monkeypatch.setattr(Store, "nameless_file", refuse)
            monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
        for _ in "empty cache", "stored copy":
            assert bytes(ModelSource(model, Store.open()).graph.view()) == model.read_bytes()
            gc.collect()
            assert len(Store.open().keys("models")) == has_disk

    def test_weights_are_read_while_the_model_is_hashed(self, model, monkeypatch):
        assert_runs(InferenceSession(model))
        reading, fill, result = threading.Event(), Store.fill, hashing.Hashing.result
        monkeypatch.setattr(Store, "fill", lambda *given: reading.set() or fill(*given))

        def only_once_reading(self):
            assert reading.wait(30)
            return result(self)

        monkeypatch.setattr(hashing.Hashing, "result", only_once_reading)
        assert_runs(InferenceSession(model))

    def test_a_file_for_each_tensor_does_not_start_threads_for_each(self, tmp_path, monkeypatch):
        started, start = [], hashing.Hashing.__init__
        monkeypatch.setattr(
            hashing.Hashing, "__init__", lambda *given: started.append(start(*given))
        )
        source = ModelSource(save_model(tmp_path / "model.onnx", external=True), Store.open())
        started.clear()
        for seed in range(10):
            weight(seed).tofile(tmp_path / f"{seed}.bin")
        files = [source.external(f"{seed}.bin") for seed in range(10)]
        assert len(started) == 2
        assert len({x.digest for x in files}) == len(started) == 10

    @pytest.mark.parametrize("is_hashed", [False, True])
    def test_file_cut_short_while_it_is_opened_is_named(self, model, monkeypatch, is_hashed):
        monkeypatch.setattr("preheat.sources.source._MOST_HASHED_AHEAD", 0)
        opened = OnnxModel(OnnxFile(model, Store.open()))
        if is_hashed:
            assert opened.file.source.graph.digest
        os.truncate(model, 100)
        with pytest.raises(errors.NoSuchFile, match=r"model\.onnx.*ends too soon"):
            Engine(opened, CpuBackend(1))

    @pytest.mark.parametrize("external", [False, True])
    @pytest.mark.parametrize("stored", [False, True])
    def test_live_session_needs_neither_the_files_nor_the_cache(
        self, tmp_path, cache_dir, external, stored
    ):
        model = save_model(tmp_path / "model.onnx", external=external)
        if stored:
            assert_runs(InferenceSession(model))
        assert_runs(session := InferenceSession(model))
        for path in tmp_path.iterdir():
            path.write_bytes(b"")
        shutil.rmtree(cache_dir)
        assert_runs(session, axis=1)

    def test_a_session_with_a_stored_plan_waits_for_its_copy(self, model):
        assert_runs(InferenceSession(model))
        background.finish_writes()
        damage(Path.unlink, "models")
        with no_threads():
            session = InferenceSession(model)
            model.write_bytes(b"")
        assert_runs(session, axis=1)

    def test_stored_plan_does_not_excuse_missing_or_escaping_data(self, tmp_path):
        (folder := tmp_path / "model").mkdir()
        model = save_model(folder / "model.onnx", external=True)
        assert_runs(InferenceSession(model))
        moved = (folder / "w.bin").rename(tmp_path / "w.bin")
        with pytest.raises(errors.NoSuchFile, match=r"initializer 'w'.*w\.bin"):
            InferenceSession(model)
        (folder / "w.bin").symlink_to(moved)
        with pytest.raises(errors.InvalidGraph, match="outside the model's folder"):
            InferenceSession(model)

    def test_losing_both_copies_is_an_error_and_not_another_model(self, model):
        assert_runs(session := InferenceSession(model))
        save_model(model, seed=1)
        damage(flip, "models")
        for _ in range(2):
            with pytest.raises(errors.Fail, match="Create the session again"):
                session.run(None, feeds_for(1))
        assert_runs(session, axis=0)


class TestDamagedCache:
    @pytest.mark.parametrize("how", [flip, truncate, Path.unlink])
    @pytest.mark.parametrize("kinds", [["plans"], ["weights"], ["models"], KINDS], ids="+".join)
    def test_it_is_rebuilt(self, model, builds, how, kinds):
        assert_runs(InferenceSession(model))
        damage(how, *kinds)
        for _ in range(2):
            builds.clear()
            session = InferenceSession(model)
            assert_runs(session, 0)
            assert_runs(session, 1)
        assert not builds

    @pytest.mark.parametrize("how", [flip, truncate, Path.unlink, replace_with_folder])
    def test_live_session_goes_on(self, model, how):
        assert_runs(InferenceSession(model))
        session = InferenceSession(model)
        damage(how)
        assert_runs(session, 0)
        assert_runs(session, 1)

    @pytest.mark.parametrize("fault", [errno.EROFS, errno.ENOSPC])
    @pytest.mark.parametrize("filled", [False, True])
    def test_nothing_can_be_written(self, model, builds, monkeypatch, fault, filled):
        def refuse(*_, **__):
            raise OSError(fault, os.strerror(fault))

        if filled:
            assert_runs(InferenceSession(model))
            background.finish_writes()
        monkeypatch.setattr(store_module, "_private", refuse)
        monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
        monkeypatch.setattr(os, "utime", refuse)
        session = InferenceSession(model)
        model.write_bytes(b"")
        assert_runs(session, 0)
        assert_runs(session, 1)
        assert len(builds) == 2

    @pytest.mark.integration
    @pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
    def test_writes_that_fail_halfway_leave_nothing(self, model, cache_dir):
        limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
        program = f"import sys; sys.dont_write_bytecode = True; {limit}{RUN}"
        assert printed_json(python(program, model))[0] == SUMS
        assert not [*cache_dir.rglob("*.partial"), *Store.open().keys("weights")]

    @pytest.mark.skipif(os.name != "posix", reason="needs a user database")
    @pytest.mark.parametrize("named", ["", "~/cache"])
    def test_user_has_no_home(self, model, monkeypatch, named):
        monkeypatch.setenv("PREHEAT_CACHE_DIR", named)
        for name in ("HOME", "XDG_CACHE_HOME"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
        monkeypatch.chdir(model.parent)
        assert_runs(InferenceSession(model))
        assert Store.open().capacity == 0
        assert [*model.parent.iterdir()] == [model]

    def test_folder_is_a_file(self, model, monkeypatch):
        monkeypatch.setenv("PREHEAT_CACHE_DIR", str(model))
        assert_runs(InferenceSession(model))

    @pytest.mark.parametrize("size", [0, 30_000, 250_000])
    def test_it_stays_within_its_capacity(self, tmp_path, monkeypatch, size):
        monkeypatch.setenv("PREHEAT_CACHE_SIZE", str(size))
        for seed in range(2):
            assert_runs(InferenceSession(save_model(tmp_path / "m.onnx", seed)), seed=seed)
            assert sum(entry.size for entry in Store.open().entries()) <= size

    def test_turning_it_off_neither_uses_nor_evicts_what_it_holds(self, model, monkeypatch, builds):
        with no_threads():
            assert_runs(InferenceSession(model))
            held = set(Store.open().entries())
            monkeypatch.setenv("PREHEAT_CACHE_SIZE", "0")
            assert_runs(InferenceSession(model))
            assert (set(Store.open().entries()), len(builds)) == (held, 2)

    @pytest.mark.skipif(os.name != "posix", reason="open files cannot be deleted")
    @pytest.mark.parametrize("name", ["", "not/made/yet"])
    def test_late_writes_do_not_bring_a_deleted_folder_back(self, model, monkeypatch, name):
        (temporary := model.with_name("temporary")).mkdir()
        monkeypatch.setenv("PREHEAT_CACHE_DIR", str(temporary / name))
        with no_threads():
            assert_runs(session := InferenceSession(model))
            shutil.rmtree(temporary)
            session.warm_up(feeds_for(axis=1))
            del session
            background.finish_writes()
        assert not temporary.exists()

    @pytest.mark.integration
    def test_process_killed_while_writing(self, model, cache_dir):
        die = "import os, pathlib; pathlib.Path.replace = lambda *_: os._exit(9)"
        with python(die + RUN, model) as process:
            assert process.wait() == 9
        assert list(cache_dir.rglob("*.partial"))
        assert_runs(InferenceSession(model))

    @pytest.mark.integration
    def test_eight_processes_share_it(self, model):
        processes = [python(RUN, model) for _ in range(8)]
        assert [printed_json(process)[0] for process in processes] == [SUMS] * 8
        store = Store.open()
        for kind, key in ((x.kind, x.path.stem) for x in store.entries()):
            if kind == "models":
                assert hashing.Hashing(store.unchecked(kind, key)).result() == key
            else:
                assert store.holds(kind, key)


@pytest.mark.parametrize("external", [False, True])
def test_original_weights_are_not_copied_into_memory(tmp_path, external, monkeypatch):
    monkeypatch.setattr(hashing, "BLOCK_BYTES", 1 << 16)  # Each thread holds a block.
    layers = 40
    nodes = "  ".join(f"x{n + 1} = MatMul(x{n}, w{n})" for n in range(layers))
    text = f"f (float[n, {WIDTH}] x0) => (float[n, {WIDTH}] x{layers}) {{ {nodes} }}"
    proto = onnx.load_from_string(parse_model(text, {f"w{n}": weight(n) for n in range(layers)}))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=external)
    tracemalloc.start()
    try:
        parsed = OnnxFile(tmp_path / "m.onnx", Store.open()).parsed()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < layers * weight(0).nbytes * 0.7
    np.testing.assert_array_equal(parsed.initializers["w7"], weight(7))
