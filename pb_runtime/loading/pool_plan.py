"""What a config says about a model's instances: their number, places, start and threads."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pb_runtime.arena.budget import usable_cores
from pb_runtime.errors import Code, InferenceError
from pb_runtime.models.model import Model
from pb_runtime.options import count_option, preload_option, seconds_option
from pb_runtime.repository import Config

SIZE_PARAMETERS = ("PB_MIN_INSTANCES", "PB_MAX_INSTANCES", "PB_IDLE_SECONDS")
_IDLE_SECONDS = 60.0
# A user who has set one of these has chosen, and the others are left alone too.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_OTHER_THREAD_VARIABLES = ("BLIS_NUM_THREADS", "RAYON_NUM_THREADS", "PB_THREADS")

Place = tuple[int, int, int]  # an instance group, an index within it, and a device


@dataclass(frozen=True)
class Threads:
    count: int  # that an instance's pools have
    is_chosen: bool  # by PB_THREADS
    variables: dict[str, str]  # that make it so
    openblas: int = 0  # a count that the user has given to OpenBLAS alone

    def for_template(self) -> dict[str, str]:
        """OpenBLAS stops its threads for a fork, and most other pools cannot."""
        own = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
        own["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that is_available() does not start CUDA
        return self.variables | {"OPENBLAS_NUM_THREADS": str(self.openblas or self.count)} | own


@dataclass(frozen=True)
class PoolPlan:
    config: Config
    least: int
    most: int
    idle_seconds: float
    preload: str  # "initialize", "import" or ""
    threads: Threads

    def places(self) -> Iterator[Place]:
        """The config's own first. Those beyond its count go to its groups in turn."""
        return itertools.islice(_places(self.config), self.most)

    def name_of(self, place: Place) -> str:
        return f"{self.config['instance_group'][place[0]]['name']}_{place[1]}"

    def arguments(self, model: Model, place: Place) -> dict[str, str]:
        """Of `initialize`."""
        group = self.config["instance_group"][place[0]]
        return {
            "model_config": json.dumps(self.config),
            "model_instance_kind": group["kind"].removeprefix("KIND_"),
            "model_instance_name": self.name_of(place),
            "model_instance_device_id": str(place[2]),
            "model_repository": str(model.directory),
            "model_version": str(model.version),
            "model_name": model.name,
        }


def plan_pool(config: Config, environment: Mapping[str, str | None]) -> PoolPlan:
    """`config` has its defaults. `environment` is what the model's own adds to the host's."""
    count = sum(group["count"] * len(group["gpus"] or [0]) for group in config["instance_group"])
    most = count_option(config, "PB_MAX_INSTANCES", 0)
    least = count_option(config, "PB_MIN_INSTANCES", min(count, most or count), may_be_zero=True)
    most = most or max(count, least)
    if least > most:
        message = f"PB_MIN_INSTANCES is {least}, which is more than PB_MAX_INSTANCES, {most}"
        raise InferenceError(message, Code.INVALID_ARG)
    preload = preload_option(config)
    idle_seconds = seconds_option(config, "PB_IDLE_SECONDS") or _IDLE_SECONDS
    threads = _threads(config, most, {**os.environ, **environment})
    return PoolPlan(config, least, most, idle_seconds, preload, threads)


def _places(config: Config) -> Iterator[Place]:
    groups = list(enumerate(config["instance_group"]))
    own = ((number, index) for number, group in groups for index in range(group["count"]))
    more = ((n, group["count"] + turn) for turn in itertools.count() for n, group in groups)
    for number, index in itertools.chain(own, more):
        for device in groups[number][1]["gpus"] or [0]:
            yield number, index, device


def _threads(config: Config, instances: int, environment: Mapping[str, str | None]) -> Threads:
    chosen = count_option(config, "PB_THREADS", 0)
    given = {name: value for name in _THREAD_VARIABLES if (value := environment.get(name))}
    if not chosen and (given or instances == 1):
        counts = {name: int(value) for name, value in given.items() if value.isdecimal()}
        count = counts.get("OMP_NUM_THREADS") or usable_cores()
        return Threads(count, False, {}, counts.get("OPENBLAS_NUM_THREADS", 0))
    count = chosen or max(usable_cores() // instances, 1)
    others = (name for name in _OTHER_THREAD_VARIABLES if chosen or not environment.get(name))
    return Threads(count, bool(chosen), dict.fromkeys((*_THREAD_VARIABLES, *others), str(count)))
