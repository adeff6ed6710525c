"""As much of Windows, macOS and Arm as can be checked on Linux. `.ci/windows` does more."""

import contextlib
import ctypes
import mmap
import os
import platform
import re
import struct
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil  # noqa: F401 - it picks its own calls for each system, as it is imported
import pytest

import preheat
from preheat import jit
from preheat.cli import main
from preheat.compiler import pipeline
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.jit import compile_object
from preheat.plan import CPU_TARGETS
from preheat.runtime.cpu import host, pool
from tests.support.layers import LAYERS
from tests.support.models import assert_close, reference

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the real thing is at hand")

WINDOWS = replace(CPU_TARGETS["sse"], triple=host.loadable("x86_64-pc-windows-msvc"))
MACOS = replace(CPU_TARGETS["neon-dot"], triple=host.loadable("arm64-apple-darwin24.1.0"))
SHT_RELA, R_X86_64_64, AT_HWCAP = 4, 1, 16
POSIX_ONLY = {
    os: "O_TMPFILE fork geteuid getuid pread preadv register_at_fork sched_getaffinity sysconf",
    mmap: "MADV_DONTNEED MADV_HUGEPAGE MAP_PRIVATE MAP_SHARED PROT_READ",
}


def objects_for(target):
    layers = (LAYERS[name] for name in ("dense", "attention"))
    plans = (pipeline.plan_by_rule(lower(read_model(x.model()), None), target) for x in layers)
    kernels = (step.launches[-1].kernel for plan in plans for step in plan.steps)
    return [pool.pool_object(target), *(compile_object(x.source, target) for x in kernels)]


def test_macos_gets_mach_o_whatever_its_release():
    assert MACOS.triple == "arm64-apple-darwin"
    assert {image[:4] for image in objects_for(MACOS)} == {b"\xcf\xfa\xed\xfe"}


def test_windows_gets_elf_that_asks_nothing_of_a_c_runtime():
    for image in objects_for(WINDOWS):
        assert image.startswith(b"\x7fELF")
        assert not re.search(rb"_fltused|\.eh_frame|\.pdata|__security", image)


def relocation_types(image):
    """Those of a 64-bit ELF object."""
    (table,), (count,) = struct.unpack_from("<Q", image, 40), struct.unpack_from("<H", image, 60)
    for number in range(count):
        kind, start, size = struct.unpack_from("<4xI16xQQ", image, table + 64 * number)
        if kind == SHT_RELA:
            yield from (x for (x,) in struct.iter_unpack("<8xI12x", image[start : start + size]))


@pytest.mark.parametrize("name", ["sse", "avx2", "avx512-vnni"])
def test_sections_for_windows_may_lie_any_distance_apart(name):
    images = objects_for(replace(CPU_TARGETS[name], triple=WINDOWS.triple))
    assert {kind for image in images for kind in relocation_types(image)} == {R_X86_64_64}


@pytest.mark.parametrize(
    ("system", "triple", "hwcap", "best"),
    [
        ("linux", "aarch64-unknown-linux-gnu", 0x10119FFF, "neon-dot"),  # Neoverse N1
        ("linux", "aarch64-unknown-linux-gnu", 0x8FF, "neon"),  # Cortex-A53
        ("darwin", "arm64-apple-darwin24.1.0", None, "neon-dot"),
    ],
)
def test_arm_uses_its_dot_product_where_it_has_one(monkeypatch, system, triple, hwcap, best):
    libc = SimpleNamespace(getauxval=lambda entry: {AT_HWCAP: hwcap}[entry.value])
    monkeypatch.setattr(ctypes, "CDLL", lambda _: libc)
    monkeypatch.setattr(host, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(host.llvm, "get_process_triple", lambda: triple)
    assert next(iter(host.runnable_targets.__wrapped__())) == best


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
def test_code_for_windows_takes_its_calling_convention():
    callee = "define i64 @f(i64 %a, i64 %b) { %c = sub i64 %a, %b  ret i64 %c }"
    caller = "define i64 @g(ptr %f) { %c = call win64cc i64 %f(i64 9, i64 2)  ret i64 %c }"
    linker = jit.Linker()
    (f,) = linker.load(compile_object(callee, WINDOWS), ["f"])
    (g,) = linker.load(compile_object(caller, host.host_target()), ["g"])
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(g)(f) == 7


def refusing_open_files(function):
    """Windows neither deletes, renames nor replaces a file that is open."""

    def call(*paths, **options):
        for descriptor in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if str(descriptor.readlink()) in map(str, paths):
                    raise PermissionError(13, "The file is being used by another process")
        return function(*paths, **options)

    return call


def test_sessions_and_bundles_need_no_posix(monkeypatch, tmp_path, models_on_disk):
    model, (feeds, *_) = LAYERS["dense"].model(), LAYERS["dense"].calls()
    expected = reference(model, feeds)
    (path := tmp_path / "model.onnx").write_bytes(model)
    np.savez(call := tmp_path / "call.npz", **feeds)
    monkeypatch.setattr("tempfile._os", SimpleNamespace(**vars(os)))  # It has a way on Windows.
    for module, names in POSIX_ONLY.items():
        for name in names.split():
            monkeypatch.delattr(module, name, raising=False)
    monkeypatch.setattr("preheat.runtime.memory.sys", SimpleNamespace(platform="win32"))
    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(os, name, refusing_open_files(getattr(os, name)))

    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["build", str(path), "--inputs", str(call), "--target", host.host_target().name])
    sessions = [preheat.InferenceSession(x) for x in (path, path, path.with_suffix(".preheat"))]
    path.unlink()  # No session holds the user's model open.
    for session in sessions:
        assert_close(session.run(None, feeds), expected)
