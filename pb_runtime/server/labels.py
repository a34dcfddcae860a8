"""The labels of an output's classes: the lines of its `label_filename`.

An ensemble's output that names no file has the labels of the step that makes it.
"""

from __future__ import annotations

from pb_runtime.errors import InferenceError
from pb_runtime.server.core import Core
from pb_runtime.snapshots import ModelInfo


def labels_of(core: Core, model: ModelInfo, output: str) -> list[bytes]:
    labels = model.labels.get(output)
    if isinstance(labels, str):
        raise InferenceError(f"cannot read the labels of output '{output}': {labels}")
    if labels is not None:
        return labels
    for step in model.config.get("ensemble_scheduling", {}).get("step", ()):
        for own_name, name in step["output_map"].items():
            if name == output:
                maker = core.model(step["model_name"], step["model_version"])
                return labels_of(core, maker, own_name)
    return []
