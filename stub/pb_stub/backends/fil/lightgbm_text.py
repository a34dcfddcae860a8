"""LightGBM's text format, and its `zero_as_missing`, which Treelite misses.

Treelite knows only NaN as missing. So such splits are rewritten to look for NaN, and their zeros
are to become NaN.
"""

from __future__ import annotations

import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pb_stub.backends.fil import lightgbm_checks

# The bits of a split's `decision_type`.
_CATEGORICAL, _ZERO_IS_MISSING, _NAN_IS_MISSING = 1, 4, 8
_FEATURES = re.compile(rb"^split_feature=(.*)", re.MULTILINE)
_DECISIONS = re.compile(rb"^decision_type=(.*)", re.MULTILINE)


def load(treelite: Any, path: Path) -> tuple[Any, NDArray[np.bool_] | None]:
    """Treelite's model, and the features in which a zero counts as missing, if there are any."""
    source = path.read_bytes()
    lightgbm_checks.check(source)
    if b"\nis_linear=1" in source:  # before 4.8, Treelite would drop the leaves' slopes
        raise ValueError("it was trained with linear_tree, which Treelite cannot follow")
    model = treelite.frontend.load_lightgbm_model(path)
    features = _numbers(b" ".join(_FEATURES.findall(source)))
    decisions = _numbers(b" ".join(_DECISIONS.findall(source)))
    if not (by_zero := _looks_for(_ZERO_IS_MISSING, decisions)).any():
        return model, None

    zero_is_missing = np.isin(np.arange(model.num_feature), features[by_zero])
    if zero_is_missing[features[_looks_for(_NAN_IS_MISSING, decisions)]].any():
        raise ValueError("only some of its trees use zero_as_missing, which Treelite cannot follow")
    with tempfile.NamedTemporaryFile() as rewritten:  # Treelite reads this format only from a file
        rewritten.write(_DECISIONS.sub(_look_for_nan, source))
        rewritten.flush()
        return treelite.frontend.load_lightgbm_model(rewritten.name), zero_is_missing


def _numbers(line: bytes) -> NDArray[np.int32]:
    return np.array(line.split(), np.int32)


def _looks_for(missing: int, decisions: NDArray[np.int32]) -> Any:
    return decisions & (missing | _CATEGORICAL) == missing


def _look_for_nan(line: re.Match[bytes]) -> bytes:
    decisions = _numbers(line[1])
    decisions[_looks_for(_ZERO_IS_MISSING, decisions)] ^= _ZERO_IS_MISSING | _NAN_IS_MISSING
    return b"decision_type=" + " ".join(map(str, decisions)).encode()
