"""What a backend needs before it can load a model: its library, and the model's file."""

from __future__ import annotations

import importlib
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils
from pb_stub.backends.settings import Config

_LFS_START = b"version https://git-lfs.github.com/spec/"
# The host sets this to the parameter that gave the model an environment of its own.
_ENVIRONMENT_SOURCE = "_PB_ENVIRONMENT_SOURCE"
_ADVICE = {
    "PB_REQUIREMENTS": "add {module} to the file that PB_REQUIREMENTS names",
    "EXECUTION_ENV_PATH": "add {module} to the environment that EXECUTION_ENV_PATH names",
}
_HOSTS_ADVICE = "run: pip install 'pb-runtime[{extra}]'"


def import_extra(module: str, *, backend: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        advice = _ADVICE.get(os.environ.get(_ENVIRONMENT_SOURCE, ""))
        needed = module if advice else f"the '{extra}' extra"
        raise pb_utils.TritonModelException(
            f"the {backend} backend needs {needed}, and {sys.executable} has no module"
            f" '{error.name}'; {(advice or _HOSTS_ADVICE).format(module=module, extra=extra)}"
        ) from None


def model_path(config: Config) -> Path:
    return Path(pb_utils.get_model_dir(), config["default_model_filename"])


def cannot_load(library: str, path: Path, cause: object) -> pb_utils.TritonModelException:
    message = f"{library} cannot load {path}: {cause}"
    if pointers := _lfs_pointers(path.parent):
        message += (
            f" (a Git LFS pointer stands in place of {', '.join(pointers)};"
            " run `git lfs pull` in its repository)"
        )
    return pb_utils.TritonModelException(message)


def _lfs_pointers(folder: Path) -> list[str]:
    """The whole folder is searched, because a model's weights may lie in other files."""
    names = []
    for file in sorted(filter(os.path.isfile, folder.rglob("*"))):
        with suppress(OSError), file.open("rb") as stream:
            if stream.read(len(_LFS_START)) == _LFS_START:
                names.append(str(file.relative_to(folder)))
    return names
