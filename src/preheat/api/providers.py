"""Execution providers: their names, and choosing the one that runs a session."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from preheat.api.cuda_options import read_cuda_options
from preheat.engine import Backend, CpuBackend, CudaBackend
from preheat.errors import EPFail, InvalidArgument
from preheat.options import CompileOptions

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"

Options: TypeAlias = Mapping[str, object]
Provider: TypeAlias = str | tuple[str, Options]

# Warnings point at the line that creates the session.
_CALLER = 3


def get_available_providers() -> list[str]:
    """The providers that can start on this machine, fastest first."""
    try:
        CudaBackend(0, CompileOptions()).check_compiler()
    except EPFail:
        return [CPU]
    return [CUDA, CPU]


def start_provider(
    providers: Sequence[Provider] | None, provider_options: Sequence[Options] | None, threads: int
) -> tuple[str, Backend]:
    """The first of `providers` that starts. With none listed that is the CPU."""
    requested = _options_by_name(providers or (), provider_options)
    for name in requested:
        if name not in (CUDA, CPU):
            message = f"Ignoring the provider {name!r}: preheat has {CUDA} and {CPU}."
            warnings.warn(message, stacklevel=_CALLER)
    if next((name for name in requested if name in (CUDA, CPU)), CPU) == CUDA:
        options = read_cuda_options(requested[CUDA])
        try:
            backend = CudaBackend(options.device_id, options.compile)
            backend.check_compiler()
            return CUDA, backend
        except EPFail as reason:
            if CPU not in requested:
                raise EPFail(f"{CUDA} cannot start. {reason}") from None
            message = f"{CUDA} cannot start, so the model runs on the CPU. {reason}"
            warnings.warn(message, stacklevel=_CALLER)
    return CPU, CpuBackend(threads)


def _options_by_name(
    providers: Sequence[Provider], provider_options: Sequence[Options] | None
) -> dict[str, Options]:
    if isinstance(providers, str):
        raise InvalidArgument(f"`providers` must be a list, such as [{providers!r}].")
    entries: Sequence[object] = providers
    if providers and provider_options:
        if len(providers) != len(provider_options):
            raise InvalidArgument("`provider_options` must have one entry for each provider.")
        entries = list(zip(providers, provider_options, strict=True))
    requested: dict[str, Options] = {}
    for entry in entries:
        match entry:
            case str(name):
                requested.setdefault(name, {})
            case (str(name), Mapping() as options):
                requested.setdefault(name, options)
            case _:
                raise InvalidArgument(
                    f"Cannot read the provider {entry!r}. Give its name, with a dict of options "
                    "either paired with it or in `provider_options`."
                )
    return requested
