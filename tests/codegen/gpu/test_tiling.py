"""The rule that gives a GPU's matmuls their tiles."""

import itertools

import numpy as np
import pytest

from preheat import dims
from preheat.compiler.codegen.triton import tiling
from preheat.compiler.codegen.triton.template import SlicedK
from preheat.plan import GpuTarget

HOPPER = GpuTarget.named("sm_90")
BATCH = dims.Symbol("batch").expr


def classes(pixels, filters, depth, target=HOPPER):
    return tiling.choose(tiling.MatmulShape(1, pixels * BATCH, filters, depth, 2, True), target)


@pytest.mark.parametrize("pixels", [49, 784, 12544])
def test_no_class_is_for_less_than_one_image(pixels):
    assert all(limit >= pixels for limit in classes(pixels, 64, 576).limits)


def test_only_small_outputs_with_a_long_k_take_sliced_k():
    first, *_, last = classes(49, 512, 4608).choices
    assert isinstance(first, SlicedK)
    assert not isinstance(last, SlicedK)
    assert not any(isinstance(tile, SlicedK) for tile in classes(49, 512, 128).choices)


@pytest.mark.parametrize("seed", range(4))
def test_partition_is_the_best_there_is(seed):
    times = np.random.default_rng(seed).uniform(1, 3, (9, 4))

    def loss(tiles, cuts):
        runs = zip(tiles, np.split(np.log(times), cuts), strict=True)
        return sum(run[:, tile].sum() + tiling._WORTH_A_KERNEL for tile, run in runs)

    options = (itertools.combinations(range(1, 9), n) for n in range(tiling._MOST_CLASSES))
    least = min(
        loss([run.sum(0).argmin() for run in np.split(np.log(times), cuts)], cuts)
        for cuts in itertools.chain(*options)
    )
    assert loss(*tiling.best_partition(times)) == pytest.approx(least)
