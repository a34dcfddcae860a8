"""Reading a tree model's file, in the format that `model_type` names."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pb_stub.backends import loading
from pb_stub.backends.fil import checkpoint_checks, integrity, lightgbm_text
from pb_stub.backends.settings import Config, bad_parameter, switch, text

# How a file of each type starts. XGBoost's legacy binary has no signature before version 1.0,
# but names its booster after a header of fixed size.
_STARTS = {
    "xgboost": rb".{136,200}\x00(gbtree|dart)",
    "xgboost_json": rb'\s*\{\s*"',
    "xgboost_ubj": rb"\{[LlIiU$#]",
    "lightgbm": rb"tree\r?\n",
    "treelite_checkpoint": rb"[\x03-\x09]\x00\x00\x00",
}
# Files that are often mistaken for a saved model.
_LOOKALIKES = {
    rb"\x80[\x02-\x05]": (
        "it is a pickle; write the model with save_model(), or as a Treelite checkpoint"
    ),
    rb'\s*(\[\s*\{\s*"nodeid"|booster\[0\]|\{\s*"name":\s*"tree")': (
        "it comes from dump_model(); write the model with save_model()"
    ),
}
_START_BYTES = 256
_SOURCE_LOCATION = re.compile(r"^\[[\d:]+\] \S+: ")  # how Treelite starts an error


def load(treelite: Any, config: Config) -> tuple[Any, NDArray[np.bool_] | None]:
    """Treelite's model, and the features in which a zero counts as missing, if there are any."""
    model_type = text(config, "model_type") or "xgboost"
    if model_type not in _STARTS:
        raise bad_parameter(config, "model_type", f"one of {', '.join(_STARTS)}")
    allow_unknown_field = bool(switch(config, "xgboost_allow_unknown_field"))
    path, zero_is_missing = loading.model_path(config), None
    try:
        found = _type_of(path, model_type)
        if found == "lightgbm":
            model, zero_is_missing = lightgbm_text.load(treelite, path)
        elif found == "treelite_checkpoint":
            model = _load_checkpoint(treelite, path)
        elif found == "xgboost":
            model = treelite.frontend.load_xgboost_model_legacy_binary(path)
        else:
            model = _load_xgboost(treelite, path, found, allow_unknown_field)
        integrity.check(model)
    except (OSError, ValueError, treelite.TreeliteError) as error:
        cause = _SOURCE_LOCATION.sub("", str(error))
        raise loading.cannot_load("the fil backend", path, cause) from None
    return model, zero_is_missing


def _type_of(path: Path, model_type: str) -> str:
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    for pattern, advice in _LOOKALIKES.items():
        if re.match(pattern, start):
            raise ValueError(advice)
    fitting = [name for name, pattern in _STARTS.items() if re.match(pattern, start, re.DOTALL)]
    if model_type in fitting:
        return model_type
    if not fitting:
        fact = f"it starts with {start[:16]!r}" if start else "it is empty"
        raise ValueError(f"model_type is '{model_type}', but this is no such model: {fact}")
    # Since version 2.1, XGBoost saves UBJSON under the name that used to mean its legacy binary.
    if model_type == "xgboost" and fitting[0].startswith("xgboost"):
        return fitting[0]
    raise ValueError(f"model_type is '{model_type}', but the file looks like '{fitting[0]}'")


def _load_xgboost(treelite: Any, path: Path, found: str, allow_unknown_field: bool) -> Any:
    try:
        return treelite.frontend.load_xgboost_model(
            path,
            format_choice="json" if found == "xgboost_json" else "ubjson",
            allow_unknown_field=allow_unknown_field,
        )
    except treelite.TreeliteError as error:
        if b"gblinear" in path.read_bytes():
            raise ValueError("its booster is gblinear, which has no trees") from None
        # Treelite logs the exact cause, and raises only that it has stopped.
        raise ValueError(
            f"{str(error).strip()} (the file is damaged, or has a field that needs a newer"
            " Treelite or the parameter xgboost_allow_unknown_field)"
        ) from None


def _load_checkpoint(treelite: Any, path: Path) -> Any:
    """Treelite notices that the data ends too soon only when it reads from memory."""
    checkpoint_checks.check(data := path.read_bytes())
    try:
        return treelite.Model.deserialize_bytes(data)
    except treelite.TreeliteError as error:
        raise ValueError(
            f"{error} (the checkpoint is cut short or damaged, or is not one for Treelite"
            f" {treelite.__version__})"
        ) from None
