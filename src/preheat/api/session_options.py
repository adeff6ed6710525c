"""`SessionOptions` and its enumerations."""

from __future__ import annotations

import enum
import numbers
from dataclasses import dataclass, field

from preheat.errors import InvalidArgument


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, kw_only=True)
class SessionOptions:
    """The settings that tune ONNX Runtime's interpreter, with its defaults.

    Only `intra_op_num_threads` matters to a compiled model; the rest are kept but change nothing.
    Settings that promise more, such as a profile, are left out: setting one is an `AttributeError`.
    """

    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    use_per_session_threads: bool = True
    use_deterministic_compute: bool = False
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"SessionOptions has no configuration entry {key!r}.")
        return self._entries[key]


def thread_count(options: SessionOptions) -> int:
    """0 stands for automatic, which is also how ONNX Runtime reads a negative count."""
    threads: object = options.intra_op_num_threads
    if not isinstance(threads, numbers.Integral):
        raise InvalidArgument(f"`intra_op_num_threads` must be an integer, not {threads!r}.")
    return max(0, int(threads))
