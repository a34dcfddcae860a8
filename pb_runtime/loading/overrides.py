"""A model whose files come with the request to load it, and not from the repository."""

from __future__ import annotations

import posixpath
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from pb_runtime.errors import Code, InferenceError
from pb_runtime.repository import ModelSource

_PREFIX = "file:"


def unpack(name: str, files: Mapping[str, bytes]) -> ModelSource:
    """Write `files`, keyed "file:<version>/<path>", in a temporary folder that `remove` deletes."""
    if name in ("", ".", "..") or "/" in name or "\0" in name:
        raise InferenceError(f"{name!r} cannot be a model's name", Code.INVALID_ARG)
    source = ModelSource(name, Path(tempfile.mkdtemp(prefix="pb-model-")) / name, None, None)
    try:
        for key, content in files.items():
            # As in Triton, a leading slash stands for the model's folder.
            path = PurePosixPath(posixpath.normpath(key.removeprefix(_PREFIX).lstrip("/")))
            if not key.startswith(_PREFIX) or not path.parts or ".." in path.parts:
                raise ValueError(f'its name must be "{_PREFIX}" and a path inside the model')
            (source.directory / path).parent.mkdir(parents=True, exist_ok=True)
            (source.directory / path).write_bytes(content)
    except (OSError, TypeError, ValueError) as error:
        remove(source)
        raise InferenceError(f"cannot use the file {key!r}: {error}", Code.INVALID_ARG) from None
    return source


def remove(source: ModelSource) -> None:
    shutil.rmtree(source.directory.parent, ignore_errors=True)
