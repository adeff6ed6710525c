"""Machine code by kernel, so that models and variants build each kernel once between them."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, TypeAlias

from preheat.cache.digests import digest, own_digest
from preheat.cache.store import Store
from preheat.plan import Binary, GpuTarget, Kernel, Target

Build: TypeAlias = Callable[[list[Kernel]], Mapping[Kernel, Any]]


def stored_kernels(
    store: Store | None, kernels: Sequence[Kernel], target: Target, build: Build
) -> dict[Kernel, Any]:
    """Each kernel's `Binary` or object file. `build` gets those not stored, and may omit some."""
    if store is None:
        return dict(build(list(kernels)))
    context = digest(own_digest(), _toolchain(target))
    keys = {kernel: digest(context, repr(kernel), kernel.source) for kernel in kernels}
    found = {
        kernel: _decode(data) if isinstance(target, GpuTarget) else data
        for kernel, key in keys.items()
        if (data := store.get("kernels", key)) is not None
    }
    if missing := [kernel for kernel in keys if kernel not in found]:
        for kernel, code in build(missing).items():
            found[kernel] = code
            store.put("kernels", keys[kernel], _encode(code) if isinstance(code, Binary) else code)
    return found


def _toolchain(target: Target) -> str:
    if not isinstance(target, GpuTarget):
        import llvmlite

        return f"{target!r} {llvmlite.__version__}"
    from importlib import metadata

    return f"{target!r} {[found.version for found in metadata.distributions(name='triton')]}"


def _encode(binary: Binary) -> bytes:
    fields = asdict(binary)
    return b"\n".join([json.dumps(fields | {"image": None}).encode(), binary.image])


def _decode(data: bytes) -> Binary:
    fields, _, image = data.partition(b"\n")
    return Binary(**json.loads(fields) | {"image": image})
