"""DFT and STFT, and the phase of their results."""

import numpy as np

from tests.support.models import assert_close, noise, reference, run
from tests.support.operators import Case, assert_matches_onnx_runtime, each_case, f32, i64, on

# As PyTorch's exporters write it.
ATAN2 = """slope = Div(im, re)  angle = Atan(slope)  up = Add(angle, pi)  down = Sub(angle, pi)
    above = Greater(im, zero)  turned = Where(above, up, down)
    left = Less(re, zero)  y = Where(left, turned, angle)"""
ATAN2_CONSTANTS = {"zero": f32(0), "pi": f32(np.pi)}

RARE = [
    on((2, 12, 3, 2), "y = DFT(x, n, axis)", n=i64(22), axis=i64(1)),
    on((2, 13, 1), "y = DFT<onesided=1>(x)"),
    on((2, 16, 2), "y = DFT<inverse=1>(x)", 17),
    on((2, 40, 1), "y = STFT(x, step, w)", step=i64(7), w=noise(16)),
]


@each_case(rare=RARE)
def test_operator_matches_onnx_runtime(provider, case, symbolic):
    assert_matches_onnx_runtime(case, provider, symbolic)


def test_an_exported_atan2_is_zero_at_the_origin_and_otherwise_as_written(provider):
    im, re = (x.ravel() for x in np.meshgrid(*[f32([-2, -0.0, 0, 3, np.inf, np.nan])] * 2))
    case = Case(ATAN2, {"im": im, "re": re}, ATAN2_CONSTANTS, outputs="float[] y, float[] angle")
    y, angle = reference(case.model(True), case.feeds())
    want = np.where((im == 0) & (re == 0), f32(0), y)
    assert_close(run(case.model(True), case.feeds(), provider), [want, angle])


def test_the_phase_of_a_spectrum_is_finite_and_pi_for_a_negative_mean(provider):
    nodes = f"""s = STFT(x, step, window)
        re = Gather<axis=3>(s, first)  im = Gather<axis=3>(s, second)  {ATAN2}"""
    constants = {"step": 5, "window": f32(np.hanning(21)[:20]), "first": 0, "second": 1}
    signal = f32([[0], [-0.03], [0.03]]).repeat(100, 1)[..., None]
    case = on(signal, nodes, **constants, **ATAN2_CONSTANTS)
    (phase,) = run(case.model(False), case.feeds(), provider)
    assert np.isfinite(phase).all()
    assert not phase[0].any()
    assert_close(phase[1:, :, 0], f32([[np.pi], [0]]).repeat(17, 1))
