"""A loaded forest, and the answer that its config asks for: classes, probabilities or values.

Treelite gives scores of the shape [rows, targets, classes]. A regressor has one "class", and so
has a boosted binary classifier, whose score is the probability of class 1.
"""

from __future__ import annotations

import math
import os
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

import triton_python_backend_utils as pb_utils
from pb_stub.backends import loading
from pb_stub.backends.fil import formats
from pb_stub.backends.settings import Config, bad_parameter, number, switch, text

_DEFAULT_THRESHOLD = 0.5
_LEAST_SHARED_WALKS = 10_000  # rows times trees: waking threads costs more than fewer walks do
_LIGHTGBM_ZERO = 1e-35  # LightGBM takes anything this small for zero


class Forest:
    def __init__(self, config: Config) -> None:
        is_classifier = _is_classifier(config)
        self._gives_probabilities = bool(switch(config, "predict_proba"))
        self._gives_classes = is_classifier and not self._gives_probabilities
        self._threshold = _threshold(config) if self._gives_classes else None
        is_unlimited = text(config, "cpu_nthread") == "-1"
        self._most_threads = None if is_unlimited else number(config, "cpu_nthread")

        self._treelite = loading.import_extra("treelite", backend="fil", extra="trees")
        self._trees, self._zero_is_missing = formats.load(self._treelite, config)
        self.features: int = self._trees.num_feature
        classes = self._trees.get_header_accessor().get_field("num_class")
        self._targets, self._classes = len(classes), int(max(classes))

    def widths(self) -> list[int]:
        """How many values a row's answer may have. The first is the usual one."""
        if self._gives_classes:
            return [self._targets]
        usual = self._targets * self._classes
        is_binary = self._gives_probabilities and self._targets == 1 and self._classes <= 2
        return [usual, 2 if usual == 1 else 1] if is_binary else [usual]

    def describe_answer(self) -> str:
        if self._gives_classes:
            return "a class for each target, as predict_proba is not true"
        if self._gives_probabilities:
            return "a probability for each class, as predict_proba is true"
        return "each of its scores, as is_classifier is false"

    def predict(self, rows: NDArray[Any], width: int) -> NDArray[np.float32]:
        """`width` is one of `widths()`."""
        if self._zero_is_missing is not None:
            is_zero = self._zero_is_missing & (np.abs(rows) <= _LIGHTGBM_ZERO)
            rows = np.where(is_zero, np.nan, rows)
        scores = self._treelite.gtil.predict(self._trees, rows, nthread=self._threads(len(rows)))
        if self._gives_classes:
            scores = self._choose_classes(scores)
        elif width != self._targets * self._classes:
            positive = scores[:, :, -1]
            scores = positive if width == 1 else np.hstack([1 - positive, positive])
        return np.asarray(scores, np.float32)

    def _choose_classes(self, scores: NDArray[Any]) -> Any:
        if self._classes == 1:
            threshold = _DEFAULT_THRESHOLD if self._threshold is None else self._threshold
            return scores[:, :, 0] > threshold
        if self._classes == 2 and self._threshold is not None:
            return scores[:, :, 1] > self._threshold
        return scores.argmax(axis=2)

    def _threads(self, rows: int) -> int:
        """Treelite refuses more threads than OpenMP offers, and takes -1 for just that many.

        The offer is read at each call, because it grows when a preloaded model is forked.
        """
        if rows == 1 or rows * self._trees.num_tree < _LEAST_SHARED_WALKS:
            return 1
        if not self._most_threads:
            return -1
        cores = len(os.sched_getaffinity(0))
        share = int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or cores)
        return self._most_threads if self._most_threads < min(cores, share) else -1


def _is_classifier(config: Config) -> bool:
    for key in ("output_class", "is_classifier"):  # as in Triton, the older name wins
        if (value := switch(config, key)) is not None:
            return value
    raise pb_utils.TritonModelException(
        'the fil backend needs the parameter is_classifier: "true" for a classifier,'
        ' or "false" for a regressor'
    )


def _threshold(config: Config) -> float | None:
    if (given := text(config, "threshold")) is None:
        return None
    with suppress(ValueError):
        if math.isfinite(threshold := float(given)):
            return threshold
    raise bad_parameter(config, "threshold", "a number, such as 0.5")
