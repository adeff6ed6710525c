"""What tree ensembles mean, by ONNX Runtime's results, and which ones are refused."""

import numpy as np
import pytest

from preheat import errors
from tests.support.forests import (
    AWKWARD,
    FEATURES,
    MODES,
    Branch,
    Leaf,
    classifier,
    ensemble,
    grow,
    regressor,
    rows_from,
)
from tests.support.models import CPU, assert_close, open_session, reference, run
from tests.support.oracle import run_oracle

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
AGGREGATES = ["AVERAGE", "SUM", "MIN", "MAX"]
ROWS = rows_from(AWKWARD, 150)
STUMP = [Branch("LEQ", 1, 0.0, Leaf({0: 1.0}), Leaf({0: 2.0}))]


def assert_as_onnx_runtime(model, feeds=ROWS, tolerance=None):
    assert_close(run_oracle(model, feeds), reference(model, feeds), tolerance)


def any_of(count):
    return lambda tree, random: [int(random.integers(count))]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("mode", MODES[:6])
def test_each_mode_on_ties_zeros_infinities_and_missing_values(mode, dtype):
    roots, feeds = grow(30, 2, modes=[mode]), rows_from(AWKWARD, 150, dtype)
    assert_as_onnx_runtime(ensemble(roots, dtype), feeds)
    assert_as_onnx_runtime(regressor(roots, dtype), feeds)


def test_sets_of_integers():
    roots = grow(30, 3, modes=["MEMBER", "EQ", "LEQ"], pool=np.array([0.0, 1, 2, 3, 40, 70]))
    assert_as_onnx_runtime(ensemble(roots), rows_from([0, 1, 2, 3, 4, 40, 70, np.nan], 150))


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.int64])
def test_other_inputs_meet_float32_thresholds_as_in_onnx_runtime(dtype):
    pool = np.array([-1, 0, 0.1, 1, 1.5, 2**24, 2**24 + 1, 2**24 + 2])
    roots = grow(9, 3, modes=MODES[:6], pool=pool, targets=lambda *_: range(3))
    assert_as_onnx_runtime(classifier(roots, [4, 5, 6], dtype), rows_from(pool, 99, dtype))


def test_float16_is_compared_exactly():
    pool = np.float16([-1, 0.1, 0.1001, 6e-8, np.nan]).astype(float)
    roots, feeds = grow(5, 3, modes=MODES[:6], pool=pool), rows_from(pool, 50, np.float16)
    (want,) = reference(ensemble(roots), {"x": feeds["x"].astype(np.float32)})
    assert_close(run(ensemble(roots, np.float16), feeds, CPU), [want.astype(np.float16)])


@pytest.mark.parametrize("size", [1, 2, 3, 6, 7, 8, 9, 100])
def test_sets_of_any_size(size):
    members = list(np.random.default_rng(0).permutation(size) * 1.5 - 3)
    roots = [
        Branch("MEMBER", n, 0.0, Leaf({0: 2.0**n}), Leaf({0: 0.0}), n == 1, members)
        for n in range(2)
    ]
    x = np.float32([*np.arange(-4, 2 * size, 0.5), np.nan])[:, None].repeat(FEATURES, 1)
    want = 3 * np.isin(x[:, :1], members) + 2 * np.isnan(x[:, :1])
    assert_close(run_oracle(ensemble(roots), {"x": x}), [want.astype(np.float32)])


@pytest.mark.parametrize("aggregate", AGGREGATES)
@pytest.mark.parametrize(
    ("count", "targets"),
    [(1, any_of(1)), (3, lambda tree, _: [tree % 3]), (7, any_of(6)), (2, lambda *_: [0, 1])],
    ids=["one", "a-tree-each", "a-leaf-each", "all"],
)
def test_aggregates(aggregate, count, targets):
    roots, bases = grow(7, 3, targets=targets), list(np.linspace(1, 2, count))
    settings = {"n_targets": count, "aggregate_function": aggregate}
    assert_as_onnx_runtime(regressor(roots, base_values=bases, **settings))
    settings["aggregate_function"] = AGGREGATES.index(aggregate)
    assert_as_onnx_runtime(ensemble(roots, **settings))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(transform, count):
    roots = grow(2, 3, targets=any_of(count), least=1)
    tolerance = 1e-4 if transform == "PROBIT" else None  # Its formula cancels near a half.
    labelled = classifier(roots, list(range(5, 5 + count)), post_transform=transform)
    assert_as_onnx_runtime(labelled, tolerance=tolerance)
    expected = reference(named := regressor(roots, n_targets=count, post_transform=transform), ROWS)
    # ONNX Runtime swaps the standard's numbers for SOFTMAX and LOGISTIC.
    numbered = ensemble(roots, n_targets=count, post_transform=TRANSFORMS.index(transform))
    for model in (named, numbered):
        assert_close(run_oracle(model, ROWS), expected, tolerance)


@pytest.mark.parametrize("transform", TRANSFORMS[:4])
@pytest.mark.parametrize("least", [1, -32], ids=["chances", "margins"])
@pytest.mark.parametrize("voted", [[0], [1], [0, 1]], ids=str)
def test_two_classes(voted, least, transform):
    roots = grow(2, 3, targets=lambda *_: voted, least=least)
    for bases in (None, [0.125], [0.125, -0.25]):
        model = classifier(roots, [5, 7], post_transform=transform, base_values=bases)
        assert_as_onnx_runtime(model)


def test_two_classes_whose_leaves_each_name_one():
    assert_as_onnx_runtime(classifier(grow(2, 3, targets=any_of(2)), [5, 7]))


@pytest.mark.parametrize("bases", [None, [0.25, 0.0, -0.25, 0.0]])
@pytest.mark.parametrize("targets", [any_of(4), lambda tree, _: [1 + tree]], ids=["leaf", "tree"])
def test_a_class_without_votes_can_win_only_by_its_base_value(targets, bases):
    assert_as_onnx_runtime(classifier(grow(2, 3, targets=targets), [9, 7, 5, 3], base_values=bases))


def test_votes_that_tie_go_to_the_first_class_in_any_order(provider):
    order = np.random.default_rng(0).permutation(300) % 3
    roots = [Leaf({n: (n == winner) / 300 for n in range(3)}) for winner in order]
    label, scores = run(classifier(roots, [4, 5, 6]), rows_from(AWKWARD, 1), provider)
    assert label == [4]
    assert len(np.unique(scores)) == 1


def test_shared_nodes_are_not_unfolded(provider):
    """LightGBM's converter shares them for categories. This ladder has 2**60 paths."""
    yes, no = Leaf({0: 1.0}), Leaf({0: 2.0})
    for rung in range(60):
        yes, no = (Branch(mode, rung % FEATURES, 0.5, yes, no) for mode in ("LEQ", "GT"))
    x = np.random.default_rng(0).random((20, FEATURES), np.float32)
    want = 1 + (x > 0.5).repeat(12, 1).sum(1, keepdims=True) % 2
    assert_close(run(regressor([yes]), {"x": x}, provider), [want.astype(np.float32)])


def test_a_very_deep_tree():
    node = Leaf({0: -1.0})
    for level in reversed(range(3000)):
        node = Branch("EQ", 0, level, Leaf({0: float(level)}), node)
    session = open_session(regressor([node]), CPU)
    x = np.float32([[0], [2999], [1500], [0.5]]).repeat(FEATURES, 1)
    assert session.run(None, {"x": x})[0].tolist() == [[0], [2999], [1500], [-1]]


def test_a_vector_is_one_row_and_unused_features_are_skipped(provider):
    roots = [Branch("LT", n, 0.0, Leaf({0: 1.0}), Leaf({0: 4.0 * n})) for n in (900, 17)]
    model, x = regressor(roots, shape=[None]), np.linspace(-1, 1, 999, dtype=np.float32)
    assert run(model, {"x": x}, provider)[0].tolist() == [[3601]]
    with pytest.raises(errors.InvalidArgument, match="test feature 900, but its input has only"):
        run(model, {"x": x[:900]}, provider)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"nodes_truenodeids": [2, 0, 0]}, "node 2 of tree 2 is its own child"),
        (
            {"nodes_modes": ["BRANCH_LT", "BRANCH_EQ", "LEAF"], "nodes_truenodeids": [1, 2, 0]},
            "a cycle leads to node . of tree 2",
        ),
        ({"nodes_falsenodeids": [7, 0, 0]}, "names node 7 of tree 2, which is absent"),
        ({"nodes_falsenodeids": [-1, 0, 0]}, "names node -1 of tree 2"),
        ({"nodes_nodeids": [2, 1, 1]}, "tree 2 has node 1 twice"),
        ({"nodes_treeids": [2, 2, 2**62]}, "nodes_treeids holds"),
        ({"nodes_featureids": [-1, 0, 0]}, "node 2 of tree 2 tests feature -1"),
        ({"nodes_featureids": [2**40, 0, 0]}, "its input has only 5"),
        ({"nodes_values": [0.0]}, "nodes_values has 1 entries, but needs 3"),
        ({"nodes_values_as_tensor": np.zeros(3)}, "both nodes_values and"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "mode is 'BRANCH', not one of"),
        ({"nodes_modes": None}, "no trees"),
        ({"target_ids": [0, 1]}, "target 1, but there are only 1"),
        ({"target_treeids": [2, 3]}, "target_nodeids names node 0 of tree 3"),
        ({"n_targets": 0}, "no targets"),
        ({"base_values": [1.0, 2.0]}, "base_values has 2 entries"),
        ({"aggregate_function": "MEDIAN"}, "'MEDIAN', not one of"),
    ],
)
def test_malformed_trees_are_refused(change, fault):
    with pytest.raises(errors.InvalidGraph, match=f"node 'trees' .*{fault}"):
        open_session(regressor(STUMP, **change), CPU)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"tree_roots": [1]}, "tree_roots holds 1"),
        ({"nodes_trueleafs": [0]}, "node 0 is its own child"),
        ({"nodes_falsenodeids": [2]}, "nodes_falsenodeids holds 2"),
        ({"nodes_modes": np.uint8([7])}, "nodes_modes holds 7"),
        ({"nodes_modes": np.uint8([6])}, "membership_values has 0 sets, but needs 1"),
        ({"leaf_targetids": [0, -1]}, "target -1"),
        ({"post_transform": 5}, "post_transform is 5"),
    ],
)
def test_malformed_ensembles_are_refused(change, fault):
    with pytest.raises(errors.InvalidGraph, match=fault):
        open_session(ensemble(STUMP, **change), CPU)


def test_a_count_of_targets_cannot_exhaust_memory():
    with pytest.raises(errors.NotImplemented, match=f"2 leaves with {2**40} targets"):
        open_session(ensemble(STUMP, n_targets=2**40), CPU)
