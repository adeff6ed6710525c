"""`InferenceSession`."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from preheat.api.io_binding import IOBinding
from preheat.api.logs import VERBOSE
from preheat.api.opened import Session
from preheat.api.run_options import RunOptions, check_not_terminated, devices_to_shrink
from preheat.api.values import OrtValue, is_wrapped, unwrapped
from preheat.engine.feeds import unknown_names
from preheat.errors import InvalidArgument
from preheat.runtime import buffers
from preheat.runtime.buffers import Buffer, Layout, Request
from preheat.runtime.hooks import RunHooks

if TYPE_CHECKING:
    from preheat.api.async_runs import Callback

Result = TypeVar("Result")


class InferenceSession(Session):
    """An ONNX model, compiled for one device. Any number of threads may run it at once.

    Args:
        path_or_bytes: The model's file, or its contents.
        sess_options: Threads, overrides, logging and profiling.
        providers: Names, or (name, options) pairs, in order of preference. The default is the CPU.
        provider_options: The options for each of `providers`, if those are only names.
    """

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Compute the named outputs, or all of them, as NumPy arrays.

        A feed is a NumPy array, a list, an `OrtValue` or any tensor that supports DLPack.
        """
        if run_options is None and not self._is_watched:
            return self._run_arrays(output_names, input_feed)
        return self._watch(run_options, partial(self._run_arrays, output_names, input_feed))

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As `run`. The outputs are on the CPU, as in ONNX Runtime."""
        # Not `self.run`, which a subclass may have wrapped.
        outputs = InferenceSession.run(self, output_names, input_dict_ort_values, run_options)
        return list(map(OrtValue, outputs))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callback,
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Return at once. Another thread calls `callback(outputs, user_data, error_message)`."""
        from preheat.api import async_runs

        names = output_names[:] if output_names else None
        run = partial(InferenceSession.run, self, names, dict(input_feed), run_options)
        async_runs.submit(run, callback, user_data)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Return when the bound outputs are complete."""
        if iobinding._session is not self:
            raise ValueError("An IOBinding must be used with the session that made it.")
        if run_options is None and not self._is_watched:
            iobinding._run()
        else:
            self._watch(run_options, iobinding._run)

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        device = device_type, device_id, vendor_id
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, *device)

    def _run_arrays(self, names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        wanted = self._positions_of(names) if names else None
        try:
            outputs = self._engine.run(feeds)
        except InvalidArgument:
            # Looking for these beforehand would slow every call on plain arrays.
            if not any(map(is_wrapped, feeds.values())):
                raise
            outputs = None
        if outputs is None:
            outputs = self._run_wrapped(wanted, feeds)
        return [outputs[position] for position in wanted] if wanted else outputs

    def _positions_of(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str):
            raise TypeError(f"`output_names` must be a list, such as [{names!r}].")
        try:
            return [self._output_positions[name] for name in names]
        except KeyError as missing:
            raise unknown_names("output", missing.args, self._output_positions) from None

    def _run_wrapped(self, wanted: list[int] | None, feeds: Mapping[str, Any]) -> list[Any]:
        def allocate(position: int, layout: Layout) -> Buffer | None:
            return buffers.empty(layout, None) if not wanted or position in wanted else None

        return self._serve({name: unwrapped(feed) for name, feed in feeds.items()}, allocate)

    def _serve(
        self, feeds: Mapping[str, Any], allocate: Callable[[int, Layout], Buffer | None]
    ) -> list[Any]:
        return self._engine.run_into(feeds, Request(allocate))

    def _watch(self, given: object, call: Callable[[], Result]) -> Result:
        """Make a call that has options, or is logged or profiled."""
        options = RunOptions() if given is None else given
        if not isinstance(options, RunOptions):
            raise TypeError(f"`run_options` must be preheat.RunOptions, not {given!r}.")
        devices, profile = devices_to_shrink(options), self._profile
        log = self._log.with_settings(options.logid, options.log_severity_level)
        (check := partial(check_not_terminated, options))()
        start = time.perf_counter()
        try:
            with profile.recording(self._providers[0], check) if profile else RunHooks(check).on():
                result = call()
        finally:
            device = self._backend.device
            if ("cpu:0" if device.ordinal is None else f"gpu:{device.ordinal}") in devices:
                device.holders.shrink()
        if log.severity == VERBOSE:
            log.write(VERBOSE, f"A call took {(time.perf_counter() - start) * 1e3:.3f} ms.")
        return result
