"""Random operators draw from the right distribution, and never repeat themselves by accident."""

import numpy as np
import pytest

from tests.support.models import CPU, open_session, parse_model, run

COUNT = 8192
NOISE = 5 / COUNT**0.5
"""Five standard errors of the mean of a variable whose deviation is 1."""


def draw(nodes, provider, outputs="float[] y", **constants):
    return run(parse_model(f"g () => ({outputs}) {{ {nodes} }}", constants, 22), {}, provider)


def test_uniform_numbers_fill_their_range_evenly(provider):
    (y,) = draw(f"y = RandomUniform<shape=[{COUNT}], low=-1.0, high=3.0, seed=1.0>()", provider)
    assert -1 <= y.min() < y.max() < 3
    np.testing.assert_allclose(np.sort(y), np.linspace(-1, 3, COUNT), atol=2 * NOISE)
    assert abs(np.corrcoef(y[1:], y[:-1])[0, 1]) < NOISE


def test_normal_numbers_have_the_right_moments(provider):
    nodes = f"y = RandomNormal<shape=[{COUNT}], mean=2.0, scale=3.0, dtype=11, seed=1.0>()"
    normal = (draw(nodes, provider, "double[] y")[0] - 2) / 3
    for power, moment, deviation in [(1, 0, 1), (2, 1, 2**0.5), (4, 3, 96**0.5)]:
        assert abs(np.mean(normal**power) - moment) < deviation * NOISE


def test_bernoulli_is_one_as_often_as_it_is_told(provider):
    chances = np.float32([[0], [0.2], [1]]).repeat(COUNT, 1)
    (y,) = draw("y = Bernoulli<seed=1.0>(p)", provider, p=chances)
    assert y.mean(1).tolist() == [0, pytest.approx(0.2, abs=NOISE / 2), 1]


def test_multinomial_follows_its_logits(provider):
    logits = np.float32([[np.log(1), -np.inf, np.log(3)]]) + 50
    nodes = f"y = Multinomial<sample_size={COUNT}, seed=1.0>(x)"
    shares = np.bincount(draw(nodes, provider, "int32[] y", x=logits)[0][0]) / COUNT
    assert shares.tolist() == [
        pytest.approx(0.25, abs=NOISE / 2),
        0,
        pytest.approx(0.75, abs=NOISE),
    ]


def test_dropout_scales_what_its_mask_keeps(provider):
    constants = {"x": np.ones(COUNT, np.float32), "r": np.float32(0.75), "t": np.True_}
    y, z = draw("y, z = Dropout<seed=1>(x, r, t)", provider, "float[] y, bool[] z", **constants)
    np.testing.assert_array_equal(y, 4 * z)
    assert z.mean() == pytest.approx(0.25, abs=NOISE / 2)


@pytest.mark.parametrize("seeded", [True, False])
def test_calls_differ_and_only_a_seed_makes_sessions_agree(provider, seeded):
    node = f"RandomUniformLike<{'seed=7.0' if seeded else 'low=0.0'}>(x)"
    model = parse_model(f"g (float[n] x) => (float[n] y) {{ y = {node} }}")
    first, second = (
        [session.run(None, {"x": np.zeros(8, np.float32)})[0].tobytes() for _ in range(4)]
        for session in (open_session(model, provider), open_session(model, provider))
    )
    assert len({*first}) == 4
    assert (first == second) == seeded


def test_nodes_and_iterations_of_a_loop_draw_apart(provider):
    nodes = """a = RandomUniform<shape=[1, 8]>()  b = RandomUniform<shape=[1, 8]>()
        c = Loop<body = iteration (int64 i, bool go) => (bool on, float[8] row) {
            on = Identity(go)  row = RandomUniform<shape=[8], seed=1.0>()
        }>(three, "")
        y = Concat<axis=0>(a, b, c)"""
    (y,) = draw(nodes, provider, three=np.int64(3))
    assert len(np.unique(y, axis=0)) == 5


def test_a_branch_on_a_draw_sees_the_number_that_the_rest_sees():
    model = parse_model(
        """g () => (float y, float z) {
            r = RandomUniform<shape=[1]>()  low = Less(r, half)  z = Identity(r)
            y = If<then_branch = a () => (float t) { t = Identity(r) },
                   else_branch = b () => (float e) { e = Neg(r) }>(low)
        }""",
        {"half": np.float32(0.5)},
    )
    session = open_session(model, CPU)
    for _ in range(8):
        y, z = session.run(None, {})
        assert y == (z if z < 0.5 else -z)


def test_a_size_may_be_random():
    nodes = "r = RandomUniform<shape=[1], low=3.0, high=6.0>()  n = Cast<to=7>(r)"
    assert len(draw(f"{nodes}  y = ConstantOfShape(n)", CPU)[0]) in (3, 4, 5)


@pytest.mark.parametrize("then", ["Identity(r)", "Unique<sorted=0>(r)"], ids=["plan", "segments"])
def test_a_seeded_series_goes_on_across_variants(provider, builds, then):
    model = parse_model(f"""g (float[1, 1] x, int64[1] axes) => (float[8] y, float[?, ?] z) {{
        z = ReduceSum(x, axes)  r = RandomUniform<shape=[8], seed=7.0>()  y = {then}
    }}""")

    def series(*axes):
        session, x = open_session(model, provider), np.ones((1, 1), np.float32)
        return [session.run(["y"], {"x": x, "axes": [axis]})[0].tobytes() for axis in axes]

    switching = series(0, 1, 0, 1)
    assert len(builds) >= 2
    assert len({*switching}) == 4
    assert switching == series(0, 0, 0, 0)
