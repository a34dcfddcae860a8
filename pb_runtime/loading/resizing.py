"""The part of a config that can change while a model's instances go on running."""

from __future__ import annotations

from pb_runtime.loading.pool_plan import SIZE_PARAMETERS
from pb_runtime.repository import Config


def essence(config: Config) -> Config:
    """The rest. A group's name goes too, since writing down the default group renames it."""
    groups = [group | {"count": 0, "name": ""} for group in config["instance_group"]]
    parameters = {k: v for k, v in config["parameters"].items() if k not in SIZE_PARAMETERS}
    return config | {"version_policy": {}, "instance_group": groups, "parameters": parameters}


def resized(served: Config, new: Config) -> Config:
    """A config that has been completed, with that part of a new one."""
    sizes = {key: value for key, value in new["parameters"].items() if key in SIZE_PARAMETERS}
    changed = {key: new[key] for key in ("version_policy", "instance_group")}
    return served | changed | {"parameters": essence(served)["parameters"] | sizes}
