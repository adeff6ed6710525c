"""LLVM: compiles IR to object files, and links those into this process."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import llvmlite.binding as llvm

from preheat.plan import CpuTarget

# llvmlite has a lock of its own, which a child would inherit for ever if a fork caught it held.
_LLVM = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_LLVM.acquire, after_in_parent=_LLVM.release, after_in_child=_LLVM.release
    )


def compile_object(ir_text: str, target: CpuTarget) -> bytes:
    """An object file for any target. The IR is taken as written, bar promoting its variables."""
    with _LLVM, llvm.create_context() as context, llvm.parse_assembly(ir_text, context) as module:
        machine = _machine(target)
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        with (
            llvm.create_pipeline_tuning_options(speed_level=2) as tuning,
            llvm.create_pass_builder(machine, tuning) as builder,
            llvm.create_new_module_pass_manager() as passes,
        ):
            passes.add_sroa_pass()
            passes.run(module, builder)
        return bytes(machine.emit_object(module))


class Linker:
    """Loads object files, each in a namespace of its own. Their code lives as long as it does."""

    def __init__(self) -> None:
        with _LLVM:
            _initialize_llvm()
            # llvmlite has no JITLink on Windows. See `_machine` for what RuntimeDyld then needs.
            self._jit = llvm.create_lljit_compiler(
                use_jit_link=sys.platform != "win32", suppress_errors=True
            )
        self._libraries: list[Any] = []
        finalizer = weakref.finalize(self, _unload, self._jit, self._libraries)
        finalizer.atexit = False  # A daemon thread may still be running the code.

    def load(self, image: bytes, exports: Iterable[str], imports: Iterable[str] = ()) -> list[int]:
        """The address of each export. The code may call libc, libm and Python's `imports`."""
        exports = list(exports)
        builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
        for name in imports:
            builder.import_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
        for name in exports:
            builder.export_symbol(name)
        with _LLVM:
            library = builder.link(self._jit, f"library{len(self._libraries)}")
            self._libraries.append(library)
        return [library[name] for name in exports]


def _unload(jit: Any, libraries: list[Any]) -> None:
    with _LLVM:
        for library in libraries:
            library.close()
        jit.close()


@functools.cache
def _machine(target: CpuTarget) -> Any:
    _initialize_llvm()
    # JITLink keeps an object's sections together, within the reach of 32-bit offsets. RuntimeDyld
    # may put them any distance apart, so code for Windows holds only absolute 64-bit addresses.
    reloc, code_model = ("static", "large") if target.is_windows else ("pic", "small")
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc=reloc, codemodel=code_model
    )


@functools.cache
def _initialize_llvm() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
