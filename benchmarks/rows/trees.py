"""A boosted model on the `fil` backend. It is skipped without XGBoost and Treelite."""

import math
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import Round, duration, interleave, metered, row, times_at_most
from pb_runtime import Runtime

CONFIG = """
backend: "fil"
parameters { key: "model_type" value { string_value: "xgboost_ubj" } }
parameters { key: "is_classifier" value { string_value: "false" } }
instance_group { kind: KIND_CPU }
"""


@row(
    "trees",
    "1,000 rows through an XGBoost model of 500 trees",
    "a direct Treelite call",
    times_at_most(1.2),
    lambda seconds: "" if math.isnan(seconds) else duration(seconds),
)
def trees():
    try:
        import treelite
        import xgboost
    except ImportError:
        return math.nan, None
    rows = np.random.default_rng(0).normal(size=(1000, 32)).astype(np.float32)
    table = xgboost.DMatrix(rows, np.sin(rows).sum(axis=1))
    booster = xgboost.train({"max_depth": 6, "eta": 0.02}, table, 500)
    expected = booster.predict(table)
    with tempfile.TemporaryDirectory() as root:
        file = Path(root, "forest/1/xgboost.ubj")
        file.parent.mkdir(parents=True)
        booster.save_model(file)
        Path(root, "forest/config.pbtxt").write_text(CONFIG)
        direct, inputs = treelite.frontend.load_xgboost_model(file), {"input__0": rows}
        # Both sides use every core: that is Treelite's default, and a lone instance's share.
        with Runtime(root) as runtime:
            return interleave(
                _predicting(lambda: runtime.infer("forest", inputs)["output__0"], expected),
                _predicting(lambda: treelite.gtil.predict(direct, rows), expected),
            )


def _predicting(call, expected: np.ndarray) -> Round:
    def run() -> list[float]:
        np.testing.assert_allclose(call().ravel(), expected, atol=1e-4)
        with metered() as seconds:
            for _ in range(10):
                started = time.perf_counter()
                call()
                seconds.append(time.perf_counter() - started)
        return seconds

    return run
