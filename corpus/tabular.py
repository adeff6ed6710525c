"""Classical models, trained on seeded tables."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx

from corpus.layout import Array, Feeds

_BATCHES = (1, 10_000, 37)
_TRAINING_ROWS = 20_000


def table(rows: int, columns: int, missing: float = 0.03) -> tuple[Array, Array]:
    """Features with a share of NaN, and a noisy score by a rule that depends only on `columns`."""
    rule = np.random.default_rng(columns)
    first, second = rule.normal(size=(2, columns)) / np.sqrt(np.arange(1, columns + 1))
    rng = np.random.default_rng((rows, columns))
    features = rng.normal(size=(rows, columns))
    score = features @ first + np.tanh(features @ second) * features[:, 0] * 2
    score += rng.normal(size=rows)
    features[:, ::4] = features[:, ::4].round()  # Counts and codes, which tie with thresholds.
    features[rng.random(features.shape) < missing] = np.nan
    return features.astype(np.float32), score


def lightgbm(path: Path) -> list[Feeds]:
    from lightgbm import LGBMClassifier
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType

    features, score = table(_TRAINING_ROWS, 50)
    model = LGBMClassifier(n_estimators=500, num_leaves=63, random_state=0, n_jobs=1, verbose=-1)
    model.fit(features, (score > 0).astype(np.int64))
    inputs = [("input", FloatTensorType([None, 50]))]
    onnx.save(convert_lightgbm(model, initial_types=inputs, zipmap=False), path)
    return [{"input": table(rows, 50)[0]} for rows in _BATCHES]


def xgboost(path: Path) -> list[Feeds]:
    from onnxmltools import convert_xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType
    from xgboost import XGBRegressor

    model = XGBRegressor(n_estimators=500, max_depth=6, learning_rate=0.05, n_jobs=1)
    model.fit(*table(_TRAINING_ROWS, 30))
    inputs = [("input", FloatTensorType([None, 30]))]
    onnx.save(convert_xgboost(model, initial_types=inputs), path)
    return [{"input": table(rows, 30)[0]} for rows in _BATCHES]


def sklearn_pipeline(path: Path) -> list[Feeds]:
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import FloatTensorType, Int64TensorType, StringTensorType
    from sklearn.compose import make_column_transformer
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    columns, labels = _customers(_TRAINING_ROWS // 4)
    pipeline = make_pipeline(
        make_column_transformer(
            (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), [0, 1, 2]),
            (StandardScaler(), [3]),
            (OneHotEncoder(handle_unknown="ignore", sparse_output=False), [4, 5]),
        ),
        RandomForestClassifier(100, max_depth=10, random_state=0),
    ).fit(np.hstack([column.astype(object) for column in columns.values()]), labels)
    types = {"f": FloatTensorType, "i": Int64TensorType, "U": StringTensorType}
    declared = [(name, types[x.dtype.kind]([None, 1])) for name, x in columns.items()]
    onnx.save(convert_sklearn(pipeline, initial_types=declared), path)
    inputs = [_customers(rows)[0] for rows in _BATCHES]
    inputs[2]["city"][::5] = "Quito"  # Never seen in training.
    return inputs


def _customers(rows: int) -> tuple[Feeds, Array]:
    """An array for each column (floats with gaps, an integer and two strings), and a label."""
    features, score = table(rows, 6, missing=0.05)
    rng = np.random.default_rng(rows)
    plan = rng.choice(["free", "basic", "pro", "enterprise"], rows)
    city = rng.choice(["Lagos", "Oslo", "São Paulo", "東京", "Pune", "Lyon", ""], rows)
    visits = rng.poisson(6, rows).astype(np.int64)
    columns = {
        "age": 40 + 12 * features[:, 0],
        "income": np.exp(10 + features[:, 1] / 2),
        "tenure": np.abs(features[:, 2]) * 30,
        "visits": visits,
        "plan": plan,
        "city": city,
    }
    score += 2.0 * (plan == "pro") - 1.5 * (city == "Oslo") + 0.3 * visits
    tercile = np.digitize(score, np.quantile(score, (1 / 3, 2 / 3)))
    labels = np.array(["churn", "stay", "upgrade"])[tercile]
    return {name: column[:, None] for name, column in columns.items()}, labels
