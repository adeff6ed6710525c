"""Small models as scikit-learn's, LightGBM's and XGBoost's converters write them."""

from importlib import import_module

import numpy as np
import pytest
from onnx import TensorProto, helper

from corpus.reference import worst_error
from corpus.samples import SENTENCES
from corpus.tabular import table
from tests.support.models import CPU, plan_for, reference, run

pytestmark = [pytest.mark.corpus, pytest.mark.filterwarnings("ignore")]
skl2onnx = pytest.importorskip("skl2onnx", reason="needs corpus/requirements.txt")

FEATURES, SCORES = table(200, 6, missing=0)
UNSEEN = {"X": table(37, 6, missing=0)[0]}
TARGETS = {
    "number": SCORES,
    "two": (SCORES > 0).astype(np.int64),
    "three": np.digitize(SCORES, [-1, 1]),
    "names": np.array(["low", "middle", "high"])[np.digitize(SCORES, [-1, 1])],
    "nothing": None,
}


def estimator(name, **settings):
    module, _, kind = name.rpartition(".")
    made = getattr(import_module(module), kind)(**settings)
    return made.set_params(random_state=0) if "random_state" in made.get_params() else made


def assert_as_onnx_runtime(converted, feeds):
    model = converted.SerializeToString()
    assert worst_error(run(model, feeds, CPU), reference(model, feeds)) < 1e-5


@pytest.mark.parametrize(
    ("name", "settings", "target"),
    [
        ("linear_model.LogisticRegression", {}, "names"),
        ("svm.SVC", {}, "two"),
        ("svm.SVR", {}, "number"),
        ("neighbors.KNeighborsClassifier", {"weights": "distance"}, "three"),
        ("naive_bayes.GaussianNB", {}, "names"),
        ("neural_network.MLPClassifier", {"max_iter": 5}, "two"),
        ("decomposition.PCA", {"n_components": 3, "whiten": True}, "nothing"),
        ("cluster.KMeans", {"n_clusters": 4}, "nothing"),
        ("preprocessing.RobustScaler", {}, "nothing"),
        ("tree.DecisionTreeClassifier", {}, "two"),
        ("ensemble.RandomForestClassifier", {"n_estimators": 10}, "two"),
        ("ensemble.ExtraTreesClassifier", {"n_estimators": 10}, "names"),
        ("ensemble.GradientBoostingClassifier", {"n_estimators": 5}, "two"),
        ("ensemble.GradientBoostingClassifier", {"n_estimators": 5}, "three"),
        ("ensemble.AdaBoostRegressor", {"n_estimators": 3}, "number"),
        ("ensemble.IsolationForest", {"n_estimators": 3}, "nothing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_scikit_learn(name, settings, target):
    model = estimator(f"sklearn.{name}", **settings).fit(FEATURES, TARGETS[target])
    converted = skl2onnx.to_onnx(model, FEATURES[:1], target_opset={"": 20, "ai.onnx.ml": 3})
    assert_as_onnx_runtime(converted, UNSEEN)


def test_neighbours_by_the_distance_operator():
    model = estimator("sklearn.neighbors.KNeighborsRegressor", weights="distance")
    model.fit(FEATURES, SCORES)
    converted = skl2onnx.to_onnx(model, FEATURES[:1], options={"optim": "cdist"})
    assert "CDist" in {node.op_type for node in converted.graph.node}
    assert_as_onnx_runtime(converted, UNSEEN)


def test_a_text_classifier():
    words = estimator("sklearn.feature_extraction.text.TfidfVectorizer", ngram_range=(1, 2))
    steps = [("words", words), ("classes", estimator("sklearn.linear_model.LogisticRegression"))]
    model = estimator("sklearn.pipeline.Pipeline", steps=steps).fit(SENTENCES[:6], [0, 1] * 3)
    texts = np.array(SENTENCES, object)[:, None]
    declared = [("X", skl2onnx.common.data_types.StringTensorType([None, 1]))]
    converted = skl2onnx.to_onnx(
        model, None, initial_types=declared, options={id(words): {"locale": "C"}}
    )
    assert_as_onnx_runtime(converted, {"X": texts})


@pytest.mark.parametrize("target", ["two", "three"])
@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_boosting_with_missing_values_and_categories(library, target):
    tools = pytest.importorskip("onnxmltools")
    features = table(200, 6, missing=0.1)[0]
    features[:, 0] = np.digitize(SCORES, np.linspace(-2, 2, 12)) * 5 % 13
    if library == "lightgbm":
        settings = {"verbose": -1, "min_data_per_group": 2, "cat_smooth": 1}
        model = estimator("lightgbm.LGBMClassifier", n_estimators=5, n_jobs=1, **settings)
        model.fit(features, TARGETS[target], categorical_feature=[0])
    else:
        model = estimator("xgboost.XGBClassifier", n_estimators=5, n_jobs=1)
        model.fit(features, TARGETS[target])
    declared = [("X", tools.convert.common.data_types.FloatTensorType([None, 6]))]
    converted = getattr(tools, f"convert_{library}")(model, initial_types=declared)
    assert_as_onnx_runtime(converted, {"X": features})


def test_an_isolation_forests_trees_share_their_kernels():
    """Its converter writes a node and two tables for each tree."""
    model = estimator("sklearn.ensemble.IsolationForest", n_estimators=24).fit(FEATURES)
    converted = skl2onnx.to_onnx(model, FEATURES[:1], target_opset={"": 20, "ai.onnx.ml": 3})
    assert len(plan_for(converted.SerializeToString()).kernels) < 12


def test_small_whole_keys_give_the_default_outside_their_table():
    attributes = {"keys_int64s": [3, 0, 7], "values_floats": [0.5, 1.5, 2.5], "default_float": 9.0}
    node = helper.make_node("LabelEncoder", ["X"], ["y"], domain="ai.onnx.ml", **attributes)
    x = helper.make_tensor_value_info("X", TensorProto.INT64, [None])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [None])
    opsets = [helper.make_opsetid("ai.onnx.ml", 3)]
    graph = helper.make_graph([node], "encoder", [x], [y])
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    assert_as_onnx_runtime(model, {"X": np.array([-(2**63), *range(-17, 18), 2**32, 2**63 - 1])})
