"""The kernel cache: machine code keyed by source and toolchain, shared by models and variants."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from preheat.cache.digests import digest, own_digest
from preheat.cache.encoding import encode, recall
from preheat.cache.store import Store
from preheat.errors import Fail
from preheat.plan import Binary, GpuTarget, Kernel, Target

Build: TypeAlias = Callable[[list[Kernel]], Mapping[Kernel, Any]]
BuildEach: TypeAlias = Callable[[list[Kernel]], Generator[tuple[Kernel, Any], None, None]]

_PACKAGE = Path(__file__).parents[1]
_BUILDERS = (
    "cache/encoding.py",
    "compiler/codegen/triton/builder.py",
    "compiler/codegen/triton/worker.py",
    "dtypes.py",
    "jit.py",
    "plan/gpus.py",
    "plan/kernels.py",
    "plan/target.py",
)
"""All of our code between a kernel's source and its stored bytes. Kernels outlive other changes."""


def build_all(kernels: Sequence[Kernel], build_each: BuildEach) -> dict[Kernel, Any]:
    """Starts the slowest first. Raises `Fail` at the first kernel that cannot be built."""
    slowest_first = sorted(kernels, key=lambda kernel: -kernel.warps * len(kernel.source))
    built = {}
    with contextlib.closing(build_each(slowest_first)) as results:
        for kernel, code in results:
            if isinstance(code, Fail):
                raise code
            built[kernel] = code
    return built


def stored_kernels(
    store: Store | None, kernels: Sequence[Kernel], target: Target, build: Build
) -> dict[Kernel, Any]:
    """Each kernel's `Binary` or object file. `build` gets those that are not stored."""
    return dict(each_stored_kernel(store, kernels, target, lambda x: (y for y in build(x).items())))


def each_stored_kernel(
    store: Store | None, kernels: Sequence[Kernel], target: Target, build_each: BuildEach
) -> Generator[tuple[Kernel, Any], None, None]:
    """Like `stored_kernels`, but yields each when it is ready. Errors are not stored."""
    if store is None:
        yield from build_each(list(kernels))
        return
    context = digest(_builders_digest(), _toolchain(target))
    missing = {}
    for kernel in dict.fromkeys(kernels):
        key = digest(context, repr(kernel), kernel.source)
        if (code := recall(store, "kernels", key)) is None:
            missing[kernel] = key
        else:
            yield kernel, code
    if missing:
        with contextlib.closing(build_each(list(missing))) as built:
            for kernel, code in built:
                if isinstance(code, Binary | bytes):
                    store.put("kernels", missing[kernel], encode(code))
                yield kernel, code


@functools.cache
def _builders_digest() -> str:
    try:
        return digest(*((_PACKAGE / name).read_bytes() for name in _BUILDERS))
    except (FileNotFoundError, NotADirectoryError):  # A frozen or zipped application.
        return own_digest()


def _toolchain(target: Target) -> str:
    if not isinstance(target, GpuTarget):
        import llvmlite

        return f"{target!r} {llvmlite.__version__}"
    from importlib import metadata

    found = (x for name in ("triton", "triton-windows") for x in metadata.distributions(name=name))
    return f"{target!r} {[distribution.version for distribution in found]}"
