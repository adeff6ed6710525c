"""Holds a back end to the unoptimised oracle, and to ONNX Runtime.

The oracle shares the lowerings and the simplifier, so it needs the second opinion.
"""

import copy
import traceback
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnxruntime
from onnx import TensorProto, helper
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

import preheat
from preheat.compiler.frontend.onnx import NeedsHost, lower, read_model
from preheat.compiler.pipeline import plan_by_rule
from preheat.runtime.cpu import host_target
from tests.support.isolated_cpu import run_guarded
from tests.support.models import CPU, CUDA, assert_close
from tests.support.oracle import run_parsed

ORACLE, PEER = "the oracle", "ONNX Runtime"
_REFUSALS = ort_errors.NotImplemented, ort_errors.InvalidGraph, ort_errors.Fail


class Verdict(NamedTuple):
    judges: frozenset = frozenset()
    """Those that agreed, on at least one call."""
    fault: str = ""
    """Its first line says what kind it is."""


def compare(case, open_session):
    model, judges = case.model.SerializeToString(), set()
    try:
        parsed = read_model(model)
        session, peer = open_session(model, case.use_tf32), _peer(case)
        for number, feeds in enumerate(case.calls):
            # On a GPU the second call replays a graph.
            results = [session.run(None, feeds) for _ in range(2 if number == 0 else 1)]
            for judge, want in _opinions(parsed, peer, feeds):
                for got in results:
                    if difference := _difference(got, want):
                        return Verdict(fault=f"differs from {judge}\nin call {number}:{difference}")
                judges.add(judge)
    except Exception as error:  # noqa: BLE001 - every one is a finding
        return Verdict(fault=f"raises {type(error).__name__}\n{traceback.format_exc(-4)}")
    return Verdict(frozenset(judges))


def session_on(provider, threads, model, use_tf32):
    options = preheat.SessionOptions()
    options.intra_op_num_threads = threads
    settings = {"use_tf32": int(use_tf32)} if provider == CUDA else {}
    return preheat.InferenceSession(model, options, providers=[(provider, settings)])


class Guarded:
    """A CPU session in which an access past the end of any buffer kills the process."""

    def __init__(self, model, _use_tf32):
        self._model, self._plan = model, None
        self._parsed, self._scripted = read_model(model), None

    def run(self, _outputs, feeds):
        if self._plan is None or self._plan.signature.bind(feeds) is None:
            try:
                self._plan = plan_by_rule(lower(self._parsed, feeds), host_target())
            except NeedsHost:
                self._scripted = self._scripted or session_on(CPU, 1, self._model, False)
                return self._scripted.run(None, feeds)
        return run_guarded(self._plan, [feeds])[0]


def _peer(case):
    """It lacks kernels for many types, and its Python API cannot pass bfloat16."""
    ends = (*case.model.graph.input, *case.model.graph.output)
    if any(x.type.tensor_type.elem_type == TensorProto.BFLOAT16 for x in ends):
        return None
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        return onnxruntime.InferenceSession(_with_wide_softmax(case.model), options, [CPU])
    except _REFUSALS:
        return None


def _with_wide_softmax(model):
    """In float32, ONNX Runtime's own sum of a long row errs by more than the tolerance."""
    wide = copy.deepcopy(model)
    del wide.graph.node[:]
    for node in map(copy.deepcopy, model.graph.node):
        nodes = [node]
        if node.op_type == "Softmax":
            (x,), (y,) = node.input, node.output
            node.input[0], node.output[0] = f"{y}_in", f"{y}_out"
            before = helper.make_node("Cast", [x], node.input, to=TensorProto.DOUBLE)
            nodes = [before, node, helper.make_node("CastLike", [*node.output, x], [y])]
        wide.graph.node.extend(nodes)
    return wide.SerializeToString()


def _opinions(parsed, peer, feeds):
    with suppress(NeedsHost):
        yield ORACLE, run_parsed(parsed, feeds)
    # ONNX Runtime refuses many empty tensors, and leaves the results of others unwritten.
    # Whether its extremes keep a NaN depends on where that lies.
    if peer and all(x.size and np.isfinite(x).all() for x in feeds.values()):
        with suppress(*_REFUSALS, ort_errors.RuntimeException, ort_errors.InvalidArgument):
            yield PEER, peer.run(None, feeds)


def _difference(got, want):
    for a, b in zip(got, want, strict=True):
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return f" {a.dtype}{list(a.shape)}, not {b.dtype}{list(b.shape)}"
        try:
            if not np.array_equal(a, b):
                assert_close([a], [b])
        except AssertionError as error:
            return str(error)[:1000]
    return ""
