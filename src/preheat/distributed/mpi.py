"""Starting MPI."""

from __future__ import annotations

import faulthandler
import importlib
import os
import sys
from typing import Any

from preheat.errors import EPFail

_MODULE = "mpi4py.MPI"
_LAUNCHERS_SIZES = "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"
_STANDARD_ERROR = 2


def start_mpi(seconds: float) -> Any:
    """Gives mpi4py's `MPI`, whose import starts it."""
    ranks = max(int(os.environ.get(name, "1")) for name in _LAUNCHERS_SIZES)
    try:
        if ranks > 1 and _MODULE not in sys.modules:
            _wait_for_every_rank_to_start_mpi(seconds)
        mpi = importlib.import_module(_MODULE)
    except (ImportError, RuntimeError) as error:
        raise EPFail(
            f"MPI cannot be loaded ({error}). Install preheat with its [distributed] extra."
        ) from None
    if ranks > 1 and mpi.COMM_WORLD.Get_size() == 1:
        raise EPFail(
            f"mpiexec started {ranks} ranks, but this one is alone: that mpiexec is not part of "
            f"{mpi.get_vendor()[0]}, which mpi4py loaded. Use the one that came with it."
        )
    return mpi


def _wait_for_every_rank_to_start_mpi(seconds: float) -> None:
    """MPICH would wait for ever for a rank that has already exited, and with the GIL held.

    So no Python can raise. The process ends with a traceback, in which this name is the cause.
    """
    faulthandler.dump_traceback_later(seconds, file=_STANDARD_ERROR, exit=True)
    try:
        importlib.import_module(_MODULE)
    finally:
        faulthandler.cancel_dump_traceback_later()
