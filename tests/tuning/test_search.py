"""The parts of the tuner that need no device: the search, the check and the size classes."""

import itertools
import math
import random

import numpy as np
import pytest

from preheat import dims
from preheat.compiler.codegen.template import SizeClasses
from preheat.compiler.tuning.expected import POISON, Expected
from preheat.compiler.tuning.search import Rejected, search
from preheat.compiler.tuning.selection import overlay
from preheat.dtypes import DType
from tests.support.models import noise


class Table:
    def __init__(self, seconds, wrong=(), jitter=lambda: 1):
        self.seconds, self.wrong, self.jitter, self.timed = seconds, wrong, jitter, set()

    def check(self, candidate):
        if candidate in self.wrong:
            raise Rejected(f"{candidate} is wrong")

    def time(self, candidate):
        self.timed.add(candidate)
        return self.seconds[candidate] * self.jitter()

    def search(self, **options):
        return search(self, self.seconds, favourite="rule", safe="safe", **options)


def test_the_fastest_right_candidate_wins_and_a_wrong_one_is_not_timed():
    table = Table({"rule": 5, "safe": 9, "wrong": 1, "good": 4, "better": 3}, wrong=["wrong"])
    outcome = table.search()
    assert (outcome.winner, outcome.rejected) == ("better", {"wrong": "wrong is wrong"})
    assert "wrong" not in table.timed


@pytest.mark.parametrize("wrong", [["rule", "other"], ["rule", "other", "safe"]])
def test_the_safe_default_is_kept_when_nothing_passes(wrong):
    assert Table({"rule": 1, "other": 1, "safe": 9}, wrong).search().winner == "safe"


def test_a_slight_gain_does_not_displace_the_rule():
    assert Table({"rule": 100, "safe": 200, "other": 98}).search().winner == "rule"


def test_noise_seldom_displaces_the_rule():
    source = random.Random(0)
    table = Table(dict.fromkeys(["rule", "safe", *range(40)], 1), (), lambda: source.gauss(1, 0.05))
    assert sum(table.search().winner != "rule" for _ in range(200)) <= 14


def test_a_search_that_runs_out_of_time_keeps_the_best_so_far():
    asked = itertools.count()
    table = Table({"rule": 5, "safe": 9, "good": 4, "best": 1})
    outcome = table.search(has_time=lambda: next(asked) < 1)
    assert (outcome.winner, outcome.complete) == ("good", False)


def in_a_slot(array):
    return np.concatenate([array.view(np.uint8), np.full(64, POISON, np.uint8)])


def fault(want, got, *precisions):
    return Expected(in_a_slot(want), None, DType.of(want), set(precisions)).fault_in(in_a_slot(got))


@pytest.mark.parametrize(
    ("dtype", "passes", "fails"),
    [
        (DType.FLOAT64, 1e-12, 1e-8),
        (DType.FLOAT32, 1e-5, 2e-3),
        (DType.FLOAT16, 2e-3, 5e-2),
        (DType.BFLOAT16, 1e-2, 2e-1),
    ],
    ids=str,
)
def test_tolerance_fits_the_type(dtype, passes, fails):
    want = noise(300_000, dtype=np.float64)
    assert fault(*(x.astype(dtype.numpy) for x in (want, want * (1 + passes)))) is None
    want[-1] = 1
    got = want.copy()
    got[-1] += fails
    assert "where the safe default gives 1" in fault(*(x.astype(dtype.numpy) for x in (want, got)))


def test_tolerance_follows_the_coarsest_type_on_the_way():
    assert fault(noise(9), noise(9) * np.float32(1.002)) is not None
    assert fault(noise(9), noise(9) * np.float32(1.002), DType.FLOAT16) is None


@pytest.mark.parametrize(
    ("want", "got", "is_right"),
    [
        (np.float32([1, np.nan, np.inf, 0]), np.float32([1, -np.nan, np.inf, -0.0]), True),
        (np.float32([1, 2]), np.float32([1, np.nan]), False),
        (np.float32([1, np.nan]), np.float32([1, 2]), False),
        (np.float32([1, np.inf]), np.float32([1, 3e38]), False),
        (np.float32([-3e38, 1, 1, 1]), np.float32([-3e38, 1, 1, 2]), False),
        (np.int64([2**60, 1]), np.int64([2**60 + 1, 1]), False),
        (np.array([True, False]), np.array([True, True]), False),
    ],
)
def test_special_values(want, got, is_right):
    assert (fault(want, got) is None) == is_right


def test_a_missing_write_shows_even_where_nan_is_right():
    expected = Expected(in_a_slot(np.float32([1, np.nan])), None, DType.FLOAT32, set())
    assert "unwritten" in expected.fault_in(
        np.append(in_a_slot(np.float32([1])), [POISON] * 4).astype("u1")
    )
    assert "writes where" in expected.fault_in(in_a_slot(np.float32([1, np.nan, 0]))[:-4])


def test_zeros_and_nan_prove_nothing():
    output = in_a_slot(np.float32([0, np.nan]))
    assert not Expected(output, None, DType.FLOAT32, set()).is_informative


@pytest.mark.parametrize(
    ("tuned", "choices", "limits"),
    [
        ({100: "a"}, ["few", "a", "many"], [50, 200]),
        ({1: "a"}, ["a", "few", "many"], [2, 64]),
        ({1000: "many"}, ["few", "many"], [64]),
        ({400: "a", 900: "b"}, ["few", "many", "a", "b", "many"], [64, 200, 600, 1800]),
    ],
)
def test_a_result_serves_the_sizes_near_it(tuned, choices, limits):
    rows = dims.Symbol("rows").expr
    classes = overlay(SizeClasses(("few", "many"), rows, (64,)), rows, tuned)
    assert (list(classes.choices), list(classes.limits)) == (choices, limits)
    assert classes.choice_for(math.inf) == "many"


def test_a_fixed_size_needs_only_its_own_result():
    assert overlay(SizeClasses(("rule",)), 100, {100: "a", 7: "b"}).choices == ("a",)
