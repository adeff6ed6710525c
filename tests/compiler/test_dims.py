"""The size algebra, against plain integers at every point of a small domain."""

import gc
import itertools
import math
import operator
import os
import threading
import weakref
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from preheat import dims
from preheat.dims import Assumptions, Condition, Index, Refined, Symbol, at_least, equal, interning

EXAMPLES = settings(derandomize=True, database=None, deadline=None, max_examples=300)

A, B, N = Symbol("a").expr, Symbol("b", 2, 5).expr, Symbol("n", 1).expr
VARIABLES = {"a": A, "b": B, "n": N, "i": Index("i", N).expr, "j": Index("j", 4).expr}
POINTS = [
    {"a": a, "b": b, "n": n, "i": i, "j": j}
    for a, b, n, j in itertools.product([0, 1, 2, 7, 30], [2, 3, 5], [1, 2, 3, 11], range(4))
    for i in {0, n // 2, n - 1}
]

RING = {"+": operator.add, "-": operator.sub, "*": operator.mul}
SYMBOLIC = RING | {"//": dims.floordiv, "%": dims.mod, "min": dims.minimum, "max": dims.maximum}
PLAIN = RING | {"//": operator.floordiv, "%": operator.mod, "min": min, "max": max}


def formulas(names, divisors):
    """Trees of `(operator, left, right)`. Every divisor is positive, as the algebra requires."""
    return st.recursive(
        st.sampled_from(names) | st.integers(-6, 12),
        lambda parts: (
            st.tuples(st.sampled_from(["+", "-", "*", "min", "max"]), parts, parts)
            | st.tuples(st.sampled_from(["//", "%"]), parts, divisors)
        ),
        max_leaves=7,
    )


DIVISORS = st.integers(1, 12) | st.sampled_from(
    ["n", "b", ("*", 4, "n"), ("*", "b", "n"), ("+", "a", "n"), ("+", "a", 1), ("-", "b", 1)]
)
UNBOUNDED_DIVISOR = "+", ("*", ("-", "a", 2), ("-", "a", 2)), 1
"""Positive, though its interval has no lower end."""
FORMULAS = formulas(list(VARIABLES), DIVISORS)


def work_out(tree, values, operators=PLAIN):
    if isinstance(tree, tuple):
        return operators[tree[0]](*(work_out(side, values, operators) for side in tree[1:]))
    return values.get(tree, tree)


def build(tree, variables=VARIABLES):
    return work_out(tree, variables, SYMBOLIC)


def at_every_point(dim):
    return [dims.evaluate(dim, point) for point in POINTS]


@EXAMPLES
@given(FORMULAS)
def test_simplifying_keeps_the_value(tree):
    assert at_every_point(build(tree)) == [work_out(tree, point) for point in POINTS]


@EXAMPLES
@given(FORMULAS, FORMULAS)
@example(("//", "i", UNBOUNDED_DIVISOR), ("%", "n", UNBOUNDED_DIVISOR))
def test_an_envelope_of_magnitudes_bounds_every_partial_sum(first, second):
    both = build(first), build(second)
    bound = dims.envelope(map(dims.magnitude, both))
    assert not dims.indices(bound)
    for dim in both:
        terms = [dims.polynomial([term]) for term in dims.terms(dim)]
        for point in POINTS[::7]:
            assert sum(abs(dims.evaluate(x, point)) for x in terms) <= dims.evaluate(bound, point)


@EXAMPLES
@given(FORMULAS)
def test_a_loops_counter_is_bounded_by_its_trip_count(tree):
    dim = build(tree, VARIABLES | {"i": Symbol("i").expr})
    bound = dims.envelope([dims.magnitude(dim, frozenset([("i", N)]))])
    assert "i" not in {x.name for x in dims.variables(bound)}
    for point in POINTS[::7]:
        assert abs(dims.evaluate(dim, point)) <= dims.evaluate(bound, point)


def test_an_envelope_stays_close_where_sizes_are_divided():
    side = dims.floordiv(A + 7, 8)
    bound = dims.envelope([8 * side * side * side * side])
    assert 8 * 64**4 <= dims.evaluate(bound, {"a": 512}) <= 2 * 8 * 64**4


@EXAMPLES
@given(FORMULAS)
def test_interval_and_content_hold_for_every_value(tree):
    dim = build(tree)
    (low, high), factor = dims.interval(dim), dims.content(dim)
    values = at_every_point(dim)
    assert low <= min(values) <= max(values) <= high
    assert math.gcd(factor, *values) == factor


@EXAMPLES
@given(FORMULAS)
def test_a_bound_that_is_passed_is_never_proved(tree):
    dim = build(tree)
    values = at_every_point(dim)
    assert not dims.proves_at_least(dim, min(values) + 1)
    assert not dims.proves_at_least(max(values) - 1, dim)


@EXAMPLES
@given(FORMULAS, st.sampled_from(["==", "!=", ">="]), FORMULAS)
def test_a_decided_condition_has_that_answer_everywhere(left, relation, right):
    condition = Condition(build(left), relation, build(right))
    answers = {condition.holds(point) for point in POINTS}
    assert condition.decide() is None or answers == {condition.decide()}
    assert all((~condition).holds(point) != condition.holds(point) for point in POINTS)


@pytest.mark.integration
@EXAMPLES
@given(FORMULAS, DIVISORS, DIVISORS)
def test_nested_division_keeps_the_value(tree, first, second):
    for inner, outer in itertools.product(["//", "%"], repeat=2):
        nested = (outer, (inner, tree, ("*", first, second)), first)
        assert at_every_point(build(nested)) == [work_out(nested, point) for point in POINTS]


@EXAMPLES
@given(FORMULAS, formulas(["a", "b", "n"], DIVISORS))
def test_substitution_commutes_with_evaluation(tree, size):
    size = ("max", size, 0)
    replaced = dims.substitute(build(tree), {dims.as_atom(A): build(size)})
    expected = [work_out(tree, point | {"a": work_out(size, point)}) for point in POINTS]
    assert at_every_point(replaced) == expected


@EXAMPLES
@given(st.lists(st.sampled_from([1, 2, 3, 4, N, B]), min_size=1, max_size=4), st.data())
def test_regrouping_axes_keeps_the_row_major_offset(shape, data):
    other = data.draw(st.permutations(shape))
    position = [dims.index(f"k{axis}", extent) for axis, extent in enumerate(shape)]
    moved = dims.unflatten(dims.flatten(position, shape), other)
    sizes = {"n": data.draw(st.integers(1, 3)), "b": data.draw(st.integers(2, 3))}
    before, after = (
        itertools.product(*(range(dims.evaluate(extent, sizes)) for extent in extents))
        for extents in (shape, other)
    )
    for place, expected in zip(before, after, strict=True):
        values = sizes | {f"k{axis}": k for axis, k in enumerate(place)}
        assert tuple(dims.evaluate(formula, values) for formula in moved) == expected


@pytest.mark.parametrize("shape", [(A, 12, 64), (3, N, 5), (A, N, B), (2, 3, 4, 5)])
def test_splitting_and_merging_axes_cancel(shape):
    offset = dims.index("k", dims.product(shape))
    assert dims.flatten(dims.unflatten(offset, shape), shape) == offset
    position = tuple(dims.index(f"k{axis}", extent) for axis, extent in enumerate(shape))
    assert dims.unflatten(dims.flatten(position, shape), shape) == position


def test_common_sizes_reach_one_form():
    assert dims.floordiv(768 * A * N + 768 * N * N, 64 * (A + N)) == 12 * N
    assert dims.floordiv(A - 1, 2) + 1 == dims.ceildiv(A, 2)
    assert dims.ceildiv(dims.ceildiv(A, 2), 2) == dims.ceildiv(A, 4)
    assert dims.minimum(B, 5) == B
    assert dims.mod(6 * A + 4, 3) == 1


PAIRS = [{"x": x, "y": y} for x, y in itertools.product(range(14), repeat=2)]
SIZE_FORMULAS = formulas(["x", "y"], st.integers(1, 5))
QUESTIONS = st.tuples(SIZE_FORMULAS, st.sampled_from(["==", "!=", ">="]), SIZE_FORMULAS)


def ask(assumptions, questions, method):
    """Put the questions as a lowering would, starting again after each refinement."""
    for _ in range(50):
        with suppress(Refined):
            sizes = assumptions.sizes
            return [
                method(assumptions, Condition(build(left, sizes), relation, build(right, sizes)))
                for left, relation, right in questions
            ]
    pytest.fail("the assumptions never settle")


def true_answers(questions, point):
    return [
        Condition(work_out(left, point), relation, work_out(right, point)).holds({})
        for left, relation, right in questions
    ]


@EXAMPLES
@given(st.sampled_from(PAIRS), st.lists(QUESTIONS, min_size=1, max_size=4), st.booleans())
def test_guards_admit_exactly_the_sizes_that_give_the_same_answers(hints, questions, guessed):
    assumptions = Assumptions(hints, guessed=guessed)
    answers = ask(assumptions, questions, Assumptions.require)
    assert guessed or assumptions.hints == hints
    assert all(guard.holds(assumptions.hints) for guard in assumptions.guards)
    for point in PAIRS:
        admitted = all(guard.holds(point) for guard in assumptions.guards)
        if admitted:
            assert true_answers(questions, point) == answers
            assert {n: dims.evaluate(size, point) for n, size in assumptions.sizes.items()} == point
        elif not guessed:
            assert true_answers(questions, point) != answers


def test_an_assumed_equality_merges_symbols():
    assumptions = Assumptions({"x": 3, "y": 4, "z": 7})
    x, y, z = assumptions.sizes.values()
    with pytest.raises(Refined):
        assumptions.assume(equal(z, x + y))
    assert assumptions.sizes["z"] == x + y


def test_an_assumed_bound_removes_a_minimum():
    assumptions = Assumptions({"x": 128})
    with pytest.raises(Refined):
        assumptions.assume(equal(dims.minimum(assumptions.sizes["x"], 512), assumptions.sizes["x"]))
    assert dims.minimum(assumptions.sizes["x"], 512) == assumptions.sizes["x"]


def test_only_guessed_hints_give_way():
    question = [("x", "==", 768)]
    assert ask(Assumptions({"x": 64}, guessed=True), question, Assumptions.require) == [True]
    assert ask(Assumptions({"x": 64}), question, Assumptions.require) == [False]


def test_guard_records_without_refining():
    assumptions = Assumptions({"x": 5})
    x = assumptions.sizes["x"]
    assert not assumptions.guard(at_least(x, 9))
    assert assumptions.guards == (at_least(8, x),)
    assert assumptions.sizes["x"] == x


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_neither_waits_for_a_thread_that_is_interning_nor_inherits_its_lock():
    held, forked = threading.Event(), threading.Event()

    def hold():
        with interning._lock:
            held.set()
            forked.wait(30)

    (thread := threading.Thread(target=hold)).start()
    held.wait()
    if not (child := os.fork()):
        os._exit(not interning._lock.acquire(blocking=False))
    was_holding = thread.is_alive()
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
    assert was_holding


def test_equal_formulas_are_one_object_and_unused_ones_are_freed():
    def formula():
        size = Symbol("unused", 1).expr
        return (Index("i", size * 2).expr + size) * size - 1

    first = formula()
    assert first is formula()
    assert dims.polynomial([((dims.as_atom(A),), 1)]) is A
    assert A + B - B is A
    symbol = weakref.ref(Symbol("unused", 1))
    del first
    for cached in (x for x in vars(dims.expr).values() if hasattr(x, "cache_clear")):
        cached.cache_clear()
    for _ in range(5):  # Each collection frees one level of nesting.
        gc.collect()
    assert symbol() is None
