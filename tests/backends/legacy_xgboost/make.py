"""Writes the two files beside it. Today's XGBoost cannot, so run it with `xgboost==1.5.2`."""

import json
from pathlib import Path

import numpy as np
import xgboost

folder, random = Path(__file__).parent, np.random.default_rng(0)
rows = random.normal(size=(200, 4)).astype(np.float32).round(2)
labels = rows[:, 0] + rows[:, 1] > 0
rows[random.random(rows.shape) < 0.1] = np.nan
settings = {"objective": "binary:logistic", "max_depth": 2, "base_score": 0.3}
booster = xgboost.train(settings, xgboost.DMatrix(rows, labels), 3)
booster.save_model(folder / "xgboost.model")
answers = booster.predict(xgboost.DMatrix(rows[:12]))
record = {"rows": rows[:12].astype(float).round(2).tolist(), "answers": answers.tolist()}
(folder / "answers.json").write_text(json.dumps(record) + "\n")
