"""Whether an ensemble's maps fit the models of its steps, checked when it loads.

A model that declares no inputs, or no outputs, accepts any name on that side.
Messages start with Triton's phrases.
"""

from __future__ import annotations

from collections.abc import Callable

from pb_runtime.errors import Code, InferenceError
from pb_runtime.models.model import Model
from pb_runtime.repository import Config
from pb_runtime.scheduling.ensemble_plan import steps_of


def check_links(config: Config, find: Callable[[str, int], Model]) -> None:
    name = config["name"]
    # Each tensor's type, and the model that first declared it.
    types = {t["name"]: (t["data_type"], name) for t in (*config["input"], *config["output"])}
    for step in steps_of(config):
        model = find(step.model_name, step.model_version)
        for side, links in (("input", step.inputs), ("output", step.outputs)):
            declared = {t["name"]: t["data_type"] for t in model.config[side]}
            for own_name, tensor in links.items() if declared else ():
                if own_name not in declared:
                    raise _invalid(
                        name,
                        f"ensemble tensor {tensor} is mapping to non-existing {side} {own_name}"
                        f" in model {model.name}, which has {list(declared)}",
                    )
                expected, source = types.setdefault(tensor, (declared[own_name], model.name))
                if declared[own_name] != expected:
                    raise _invalid(
                        name,
                        f"inconsistent data type: {expected} is inferred from model {source} while"
                        f" {declared[own_name]} is inferred from model {model.name},"
                        f" for ensemble tensor {tensor}",
                    )
        for required in model.config["input"]:
            if not required.get("optional") and required["name"] not in step.inputs:
                raise _invalid(
                    name,
                    f"input {required['name']} in model {model.name} is not mapped to any"
                    " ensemble tensors; add it to the step's input_map",
                )


def _invalid(ensemble: str, problem: str) -> InferenceError:
    return InferenceError(f"in ensemble {ensemble}, {problem}", Code.INVALID_ARG)
