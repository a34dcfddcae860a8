"""What a version's model file may be called, which for some backends depends on the config."""

import os
from pathlib import Path

from .config import DEFAULT_FILES, Config, parameter
from .discovery import SCRIPT_FILE

EXPORTED_FILE = "model.pt2"
TORCH_PLATFORM_FILES = {
    "pytorch_libtorch": DEFAULT_FILES["pytorch"],
    "libtorch": DEFAULT_FILES["pytorch"],
    "torch_aoti": EXPORTED_FILE,
}
_FOREST_FILES = {
    "xgboost": "xgboost.model",
    "xgboost_json": "xgboost.json",
    "xgboost_ubj": "xgboost.ubj",
    "lightgbm": "model.txt",
    "treelite_checkpoint": "checkpoint.tl",
}


def file_name(config: Config, folder: Path) -> str:
    """The first of the possible names that `folder` holds, or else the first of all."""
    names = _possible_names(config)
    return next((name for name in names if os.path.lexists(folder / name)), names[0])


def _possible_names(config: Config) -> list[str]:
    backend, named = config["backend"], config["default_model_filename"]
    if backend == "pytorch" and config["runtime"] == SCRIPT_FILE:
        # As in Triton, this runtime goes on looking where the named file is absent.
        return [name for name in (named, SCRIPT_FILE, DEFAULT_FILES[backend]) if name]
    if named:
        return [named]
    if backend == "pytorch":
        by_platform = TORCH_PLATFORM_FILES.get(config["platform"])
        return (
            [by_platform] if by_platform else [DEFAULT_FILES[backend], EXPORTED_FILE, SCRIPT_FILE]
        )
    if backend == "fil":
        # The backend itself refuses a type that it does not know.
        by_type = _FOREST_FILES.get(parameter(config, "model_type") or "xgboost")
        return [by_type] if by_type else list(_FOREST_FILES.values())
    return [DEFAULT_FILES.get(backend, SCRIPT_FILE)]
