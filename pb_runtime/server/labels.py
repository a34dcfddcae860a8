"""The labels of an output's classes: the lines of its `label_filename`.

An ensemble's output that names no file has the labels of the step that makes it.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

from pb_runtime.errors import InferenceError
from pb_runtime.repository import text
from pb_runtime.server.core import Core
from pb_runtime.server.refusals import log
from pb_runtime.snapshots import ModelInfo

# Labels are kept with the model that owns the file, so an ensemble follows a reloaded step.
_read_files: WeakKeyDictionary[ModelInfo, dict[str, list[bytes]]] = WeakKeyDictionary()


def labels_of(core: Core, model: ModelInfo, output: str) -> list[bytes]:
    for entry in model.config["output"]:
        if entry["name"] == output and (file := entry.get("label_filename")):
            known = _read_files.setdefault(model, {})
            if file not in known:
                known[file] = _read(model, file, output)
            return known[file]
    for step in model.config.get("ensemble_scheduling", {}).get("step", ()):
        for own_name, name in step["output_map"].items():
            if name == output:
                maker = core.model(step["model_name"], step["model_version"])
                return labels_of(core, maker, own_name)
    return []


def _read(model: ModelInfo, file: str, output: str) -> list[bytes]:
    path = model.directory / file
    try:
        lines = text.decode(path.read_bytes(), str(path))
    except (OSError, InferenceError) as error:
        raise InferenceError(f"cannot read the labels of output '{output}': {error}") from None
    if line := text.undecoded_line(lines):
        log.warning("%s:%d is not UTF-8, so JSON cannot carry it; save it as UTF-8", path, line)
    return lines.encode(errors="surrogateescape").split(b"\n")
