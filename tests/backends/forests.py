"""A small table, and forests that XGBoost, LightGBM and scikit-learn learn from it.

Each trainer returns the file's type, its bytes, and the library's own answers.
"""

from pathlib import Path

import lightgbm
import numpy as np
import treelite
import xgboost
from packaging.version import Version

LEGACY = Path(__file__).with_name("legacy_xgboost")

_random = np.random.default_rng(0)
ROWS = _random.normal(size=(300, 4)).astype(np.float32)
ROWS[:, 3] = _random.integers(0, 6, len(ROWS))  # a category, whose order means nothing
VALUE = ROWS[:, 0] + ROWS[:, 1] * ROWS[:, 2] + ROWS[:, 3] % 2 * 2
VALUES = np.column_stack([VALUE, VALUE * ROWS[:, 0]])
TWO, THREE = np.digitize(VALUE, [1]), np.digitize(VALUE, [0, 2])
ROWS[_random.random(ROWS.shape) < 0.1] = np.nan
ROWS[_random.random(ROWS.shape) < 0.1] = 0


def by_xgboost(labels, model_type="xgboost_json", **settings):
    table = xgboost.DMatrix(ROWS, labels, feature_types=list("qqqc"), enable_categorical=True)
    booster = xgboost.train({"nthread": 1, "max_cat_to_onehot": 1} | settings, table, 5)
    saved = booster.save_raw("json" if model_type == "xgboost_json" else "ubj")
    return model_type, bytes(saved), booster.predict(table)


def by_lightgbm(labels, **settings):
    table = lightgbm.Dataset(ROWS, labels, categorical_feature=[3])
    booster = lightgbm.train({"verbose": -1, "num_threads": 1} | settings, table, 5)
    return "lightgbm", booster.model_to_string().encode(), booster.predict(ROWS, num_threads=1)


def by_sklearn(estimator, labels, method="predict"):
    saved = treelite.sklearn.import_model(estimator.fit(ROWS, labels)).serialize_bytes()
    rows = ROWS
    if Version(treelite.__version__) < Version("4.8") and hasattr(estimator, "estimators_"):
        rows = np.nan_to_num(ROWS, nan=-1e30)  # its importer sends every missing value left
    return "treelite_checkpoint", saved, getattr(estimator, method)(rows)


def config_text(text="", **parameters):
    entries = (
        f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'
        for key, value in parameters.items()
    )
    return f'backend: "fil" {text} {" ".join(entries)}'


def tensors(features=4, width=1):
    return f"""
        input {{ name: "input__0" data_type: TYPE_FP32 dims: {features} }}
        output {{ name: "output__0" data_type: TYPE_FP32 dims: {width} }}"""
