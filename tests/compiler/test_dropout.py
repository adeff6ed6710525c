"""Dropout's masks have the rate that is asked for, and no pattern."""

import numpy as np
import pytest

from preheat.compiler import ir
from preheat.compiler.ir import dropout, oracle
from preheat.compiler.ir.dropout import threshold
from preheat.dtypes import DType

SHAPE = (4, 256, 256)
SEED = ir.Value(ir.Input("seed"), (), DType.INT64, ())
SEEDS = [0, 1, 2, 3, 1 << 32, -1]


def by_factors(shape, seed, rate):
    matrices, rows, columns = dropout.factors(shape, seed)
    return matrices * rows * columns >= threshold(rate)


def drawn(make, rate):
    graph = ir.Graph((make(SHAPE, SEED, rate),))
    return np.array([oracle.run(graph, {"seed": np.array(seed)}, {})[0] for seed in SEEDS])


@pytest.mark.parametrize("rate", [0.1, 0.5])
@pytest.mark.parametrize("make", [ir.kept, by_factors])
def test_masks_are_like_independent_draws(make, rate):
    """Every statistic is scaled to be a standard normal variable."""
    noise = (drawn(make, rate) - (1 - rate)) / np.sqrt(rate * (1 - rate))
    root = np.sqrt(noise[0].size)
    flat = noise.reshape(len(SEEDS), -1)
    assert abs(flat.sum(1) / root).max() < 4
    assert abs(np.triu(flat @ flat.T, 1) / root).max() < 4
    for axis in (2, 3):
        assert (noise.sum(axis) / np.sqrt(SHAPE[-1])).std() == pytest.approx(1, abs=0.04)
    power = abs(np.fft.rfftn(noise[0])) ** 2
    by_distance = np.fft.irfftn(power).reshape(-1)[1:] / root
    assert abs(by_distance).max() < 6


def test_rates_of_none_and_all():
    assert drawn(ir.kept, 0).all()
    assert not drawn(ir.kept, 1).any()


def test_a_mask_depends_on_offsets_and_not_on_the_shape():
    graph = ir.Graph((ir.kept((6, 35), SEED, 0.5), ir.kept((2, 15, 7), SEED, 0.5)))
    one, other = oracle.run(graph, {"seed": np.array(5)}, {})
    np.testing.assert_array_equal(one.reshape(-1), other.reshape(-1))
