"""What a config says of requests of unequal lengths: `batch_input` and `batch_output`.

Both follow from the shapes that one input, their source, has in the requests of a batch.
The host has checked the config, so every kind and name here is a known one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import triton_python_backend_utils as pb_utils
from pb_stub.backends.settings import Config, inner_dims

Shapes = list[tuple[int, ...]]


def element_counts(shapes: Shapes) -> list[int]:
    return [math.prod(shape) for shape in shapes]


def _item_shapes(shapes: Shapes) -> NDArray[Any]:
    return np.repeat([shape[1:] for shape in shapes], [shape[0] for shape in shapes], axis=0)


_KINDS: dict[str, Callable[[Shapes], ArrayLike]] = {
    "BATCH_ELEMENT_COUNT": element_counts,
    "BATCH_ACCUMULATED_ELEMENT_COUNT": lambda shapes: np.cumsum(element_counts(shapes)),
    "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": (
        lambda shapes: np.cumsum([0, *element_counts(shapes)])
    ),
    "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE": lambda shapes: np.zeros(max(element_counts(shapes))),
    "BATCH_ITEM_SHAPE": _item_shapes,
    "BATCH_ITEM_SHAPE_FLATTEN": lambda shapes: _item_shapes(shapes).ravel(),
}


@dataclass(frozen=True)
class BatchInput:
    """An extra input, which tells the model where the requests of its batch begin and end."""

    kind: str
    data_type: str
    source: str

    def values(self, shapes: Shapes) -> NDArray[Any]:
        dtype = pb_utils.triton_string_to_numpy(self.data_type)
        return np.asarray(_KINDS[self.kind](shapes), dtype)


@dataclass(frozen=True)
class BatchOutput:
    """An output that the model gives flat, to be cut into one piece for each request."""

    dims: tuple[int, ...]  # the batch dimension included
    source: str

    def shape(self, source: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(source[axis] if size == -1 else size for axis, size in enumerate(self.dims))


def flat_inputs(config: Config) -> set[str]:
    return {entry["name"] for entry in config["input"] if entry.get("allow_ragged_batch")}


def batch_inputs(config: Config) -> dict[str, BatchInput]:
    """By name, in the config's order."""
    return {
        name: BatchInput(entry["kind"], entry["data_type"], entry["source_input"][0])
        for entry in config["batch_input"]
        for name in entry["target_name"]
    }


def batch_outputs(config: Config) -> dict[str, BatchOutput]:
    batch = (-1,) if config["max_batch_size"] else ()
    dims = {entry["name"]: (*batch, *inner_dims(entry)) for entry in config["output"]}
    return {
        name: BatchOutput(dims[name], entry["source_input"][0])
        for entry in config["batch_output"]
        for name in entry["target_name"]
    }
