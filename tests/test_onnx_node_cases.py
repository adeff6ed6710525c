"""ONNX's own conformance cases, for every operator that is supported."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from preheat import errors
from preheat.compiler.frontend.onnx.operators import LOWERINGS
from preheat.dtypes import DType
from tests.support.models import CPU, run

EXPANDED_FROM_THEIR_BODY = ["BlackmanWindow", "HammingWindow", "HannWindow", "SwiGLU"]
SUPPORTED = sorted(filter(onnx.defs.has, [*LOWERINGS, *EXPANDED_FROM_THEIR_BODY]))

REFUSED = {
    "training_dropout(?!_zero_ratio)": "random numbers",
    "batchnorm.*training_mode": "training",
    "maxpool_with_argmax": "the indices of maxima",
    "resize.*(cubic|antialias|tf_crop_and_resize)": "cubic, antialiased and cropping resizes",
}
"""Cases that must raise `NotImplemented`, with what they need."""

DISPUTED = {
    "resize_downsample_scales_linear_align_corners": (
        "The case aligns to the unrounded output length. ONNX Runtime, and we, use the real one."
    ),
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "The case counts cells that overhang the padding. ONNX Runtime, and we, do not."
    ),
    "logsoftmax_small_log_probability.*expanded": (
        "The spelled-out log(sum(exp(x))) cannot reach the precision that the case expects."
    ),
    "attention_4d_causal_fp16_expanded": (
        "The case rounds to float16 after every step. We round once, and differ in the last bits."
    ),
}
"""Cases that are not run, with the reason."""


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases() if has_plain_types(case.model.graph)]


def has_plain_types(graph):
    codes = {value.type.tensor_type.elem_type for value in [*graph.input, *graph.output]}
    return codes <= {dtype.value for dtype in DType}


def as_array(data):
    return (
        onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.array(data)
    )


def is_among(case, patterns):
    return any(re.search(pattern, case.name) for pattern in patterns)


def check(case):
    model = case.model.SerializeToString()
    ((inputs, outputs),) = case.data_sets
    names = [value.name for value in case.model.graph.input]
    feeds = dict(zip(names, map(as_array, inputs), strict=True))
    if is_among(case, REFUSED):
        with pytest.raises(errors.NotImplemented):
            run(model, feeds, CPU)
        return
    for got, want in zip(run(model, feeds, CPU), map(as_array, outputs), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if DType.of(want).is_float:
            # As in ONNX's own runner: bfloat16 is coarser than the cases' usual tolerance.
            rtol = max(case.rtol, 2**-6) if DType.of(want) is DType.BFLOAT16 else case.rtol
            np.testing.assert_allclose(got.astype(float), want.astype(float), rtol, case.atol)
        else:
            np.testing.assert_array_equal(got, want)


def check_all(cases):
    faults = []
    for case in cases:
        try:
            if not is_among(case, DISPUTED):
                check(case)
        except Exception as fault:  # noqa: BLE001 - every failing case is reported
            faults.append(f"{case.name}: {fault!r:.400}")
    assert cases
    assert not faults, "\n".join(faults)


def operators_in(case):
    return [f"{node.domain}{node.op_type}" for node in case.model.graph.node]


@pytest.mark.parametrize("op_type", SUPPORTED)
def test_operator(cases, op_type):
    check_all([case for case in cases if operators_in(case) == [op_type]])


def test_functions_spelled_out_in_supported_operators(cases):
    spelled_out = [case for case in cases if len(operators_in(case)) > 1]
    check_all([case for case in spelled_out if set(operators_in(case)) <= set(SUPPORTED)])
