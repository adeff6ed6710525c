"""Random forests, written as any of the three operators."""

from dataclasses import dataclass, field

import numpy as np
from onnx import helper, numpy_helper

MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER"]
ORDERED = MODES[:4]
AWKWARD = np.array([-np.inf, -3e38, -2, -1, -1e-45, -0.0, 0, 1e-45, 0.1, 1, 2, 3, np.inf, np.nan])
FEATURES = 5


@dataclass(eq=False)
class Leaf:
    votes: dict


@dataclass(eq=False)
class Branch:
    mode: str
    feature: int
    threshold: float
    yes: object
    no: object
    missing_is_true: bool = False
    members: list = field(default_factory=list)


def grow(trees, depth, *, modes=ORDERED, pool=AWKWARD, targets=lambda tree, random: [0], least=-32):
    """Random trees with thresholds from `pool`. Weights are sixty-fourths, so sums are exact."""
    random = np.random.default_rng([trees, depth])

    def node(tree, levels):
        if levels == 0 or (levels < depth and random.random() < 0.15):
            return Leaf({n: random.integers(least, 33) / 64 for n in targets(tree, random)})
        members = random.choice(pool[~np.isnan(pool)], random.integers(1, 9))
        test = random.choice(modes), int(random.integers(FEATURES)), random.choice(pool)
        children = node(tree, levels - 1), node(tree, levels - 1)
        return Branch(*test, *children, random.random() < 0.5, list(members))

    return [node(tree, depth) for tree in range(trees)]


def rows_from(pool, count, dtype=np.float32, features=FEATURES):
    with np.errstate(all="ignore"):
        return {"x": np.random.default_rng(count).choice(pool, (count, features)).astype(dtype)}


def nodes_under(*roots):
    found = list(roots)
    places = {node: place for place, node in enumerate(found)}
    for node in found:
        for child in (node.yes, node.no) if isinstance(node, Branch) else ():
            if places.setdefault(child, len(found)) == len(found):
                found.append(child)
    return places


def by_ids(roots, voter, wide=False):
    """The attributes of the older operators. Ids are neither dense nor ascending."""
    nodes, votes = [], []
    for number, root in enumerate(roots):
        tree, places = 2 * (len(roots) - number), nodes_under(root)
        ids = {node: len(places) - 1 - place for node, place in places.items()}
        for node, own in ids.items():
            if isinstance(node, Leaf):
                nodes.append((tree, own, "LEAF", 0, 0.0, 0, 0, 0))
                votes += [(tree, own, *vote) for vote in node.votes.items()]
            else:
                test = f"BRANCH_{node.mode}", node.feature, float(node.threshold)
                nodes.append(
                    (tree, own, *test, ids[node.yes], ids[node.no], int(node.missing_is_true))
                )
    names = "treeids nodeids modes featureids values truenodeids falsenodeids"
    attributes = _columns("nodes", f"{names} missing_value_tracks_true", nodes)
    attributes |= _columns(voter, "treeids nodeids ids weights", votes)
    for name in ("nodes_values", f"{voter}_weights") if wide else ():
        attributes[f"{name}_as_tensor"] = np.array(attributes.pop(name), np.float64)
    return attributes


def by_position(roots, dtype=np.float32):
    """The attributes of TreeEnsemble."""
    everything = nodes_under(*roots)
    branches, leaves = ([x for x in everything if isinstance(x, kind)] for kind in (Branch, Leaf))
    place = {node: n for nodes in (branches, leaves) for n, node in enumerate(nodes)}
    rows = [
        (
            MODES.index(x.mode),
            x.feature,
            x.threshold,
            int(x.missing_is_true),
            *(n for child in (x.yes, x.no) for n in (place[child], int(isinstance(child, Leaf)))),
        )
        for x in branches
    ]
    names = "modes featureids splits missing_value_tracks_true"
    attributes = _columns("nodes", f"{names} truenodeids trueleafs falsenodeids falseleafs", rows)
    attributes |= _columns(
        "leaf", "targetids weights", [next(iter(x.votes.items())) for x in leaves]
    )
    if members := [n for x in branches if x.mode == "MEMBER" for n in (*x.members, np.nan)]:
        attributes["membership_values"] = members
    with np.errstate(over="ignore"):
        for name in attributes.keys() & {"nodes_splits", "leaf_weights", "membership_values"}:
            attributes[name] = np.array(attributes[name], dtype)
    attributes["nodes_modes"] = np.array(attributes["nodes_modes"], np.uint8)
    return attributes | {"tree_roots": [place[root] for root in roots]}


def regressor(roots, dtype=np.float32, shape=(None, FEATURES), **attributes):
    tables = by_ids(roots, "target", wide=dtype == np.float64)
    attributes = {"n_targets": 1, **tables, **attributes}
    return _model("TreeEnsembleRegressor", 3, attributes, dtype, shape, y=np.float32)


def classifier(roots, labels, dtype=np.float32, **attributes):
    attributes = {"classlabels_int64s": labels, **by_ids(roots, "class"), **attributes}
    outputs = {"label": np.int64, "y": np.float32}
    return _model("TreeEnsembleClassifier", 3, attributes, dtype, (None, FEATURES), **outputs)


def ensemble(roots, dtype=np.float32, **attributes):
    attributes = {"n_targets": 1, **by_position(roots, dtype), **attributes}
    return _model("TreeEnsemble", 5, attributes, dtype, (None, FEATURES), y=dtype)


def _columns(prefix, names, rows):
    columns = zip(names.split(), zip(*rows, strict=True), strict=True)
    return {f"{prefix}_{name}": list(column) for name, column in columns}


def _model(operator, opset, attributes, dtype, shape, **outputs):
    def declared(name, kind, shape=None):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(kind))
        return helper.make_tensor_value_info(name, code, shape)

    attributes = {
        name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for name, value in attributes.items()
    }
    node = helper.make_node(operator, ["x"], outputs, "trees", domain="ai.onnx.ml", **attributes)
    results = [declared(*output) for output in outputs.items()]
    graph = helper.make_graph([node], "forest", [declared("x", dtype, shape)], results)
    opsets = [helper.make_opsetid("ai.onnx.ml", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
