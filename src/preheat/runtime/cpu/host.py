"""Which instruction sets this processor runs."""

from __future__ import annotations

import ctypes
import functools
import sys
from dataclasses import replace

import llvmlite.binding as llvm

from preheat.errors import EPFail, InvalidArgument
from preheat.options import forced_target
from preheat.plan import CPU_TARGETS, CpuTarget

_X86_V2 = {"cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"}
_X86_V3 = _X86_V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"}
_X86_V4 = _X86_V3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}
_NEEDED_FEATURES = {"x86-64-v3": _X86_V3, "x86-64-v4": _X86_V4}
"""What LLVM may use for a processor name, beyond the base of its architecture."""
_ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA = 158, 0x1023, 18
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20


def host_target() -> CpuTarget:
    """The best target that runs here, or the one that `PREHEAT_TARGET` names."""
    targets = runnable_targets()
    name = forced_target(gpu=False) or next(iter(targets))
    if name not in targets:
        fault = "this processor cannot run" if name in CPU_TARGETS else "is not a CPU target"
        raise InvalidArgument(
            f"PREHEAT_TARGET is {name!r}, which {fault}. Choose one of {', '.join(targets)}."
        )
    return targets[name]


@functools.cache
def runnable_targets() -> dict[str, CpuTarget]:
    """By name, best first."""
    triple, features = loadable(llvm.get_process_triple()), _host_features()
    targets = {
        name: replace(target, triple=triple)
        for name, target in CPU_TARGETS.items()
        if architecture(target.triple) == architecture(triple)
        and features.issuperset(_needed_features(target))
        and (not target.has_tile_registers or _claim_tile_registers())
    }
    if not targets:
        raise EPFail(f"preheat compiles for x86-64 and AArch64, and this machine is {triple}.")
    return targets


def host_name() -> str:
    """The microarchitecture, such as `znver4`."""
    return str(llvm.get_host_cpu_name())


def architecture(triple: str) -> str:
    return triple.partition("-")[0].replace("arm64", "aarch64")


def loadable(triple: str) -> str:
    """The triple to compile for, so that the code can be loaded into a process of this one."""
    if "-windows" in triple:
        # Windows' calling convention in ELF: with COFF, calls must land within 2 GiB.
        return f"{triple}-elf"
    # The release of macOS changes nothing, and would make stored code look foreign.
    return triple.rstrip("0123456789.") if "-darwin" in triple else triple


def _needed_features(target: CpuTarget) -> set[str]:
    added = {feature[1:] for feature in target.features.split(",") if feature.startswith("+")}
    return _NEEDED_FEATURES.get(target.cpu, set()) | added - {"neon"}  # Every AArch64 has it.


def _claim_tile_registers() -> bool:
    """Linux lets a process use AMX only once it has asked. All its threads then may."""
    if sys.platform != "linux":
        return False
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA))
    return bool(ctypes.CDLL(None).syscall(*request) == 0)


def _host_features() -> set[str]:
    if architecture(llvm.get_process_triple()) == "aarch64":
        return {"dotprod"} if _has_arm_dot_product() else set()
    try:  # LLVM leaves out those whose registers the operating system does not save.
        return {name for name, present in llvm.get_host_cpu_features().items() if present}
    except RuntimeError:  # LLVM cannot tell on every system. The base targets need nothing.
        return set()


def _has_arm_dot_product() -> bool:
    """Whether SDOT runs here. LLVM never reports it, so the operating system is asked."""
    if sys.platform == "linux":
        getauxval = ctypes.CDLL(None).getauxval
        getauxval.restype = ctypes.c_ulong
        return bool(getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)
    # macOS runs on no Arm processor older than the M1, which has it.
    return sys.platform == "darwin"
