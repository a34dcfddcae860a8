"""A smoke request's inputs: the user's values, and plain ones for whatever else is required.

What does not fit the model raises ValueError.
"""

from __future__ import annotations

import math

import numpy as np

from pb_runtime.arena.block import Array
from pb_runtime.cli.smoke.input_data import Content, InputStep
from pb_runtime.cli.smoke.plan import SmokePlan
from pb_runtime.server.nesting import contradicts
from pb_runtime.snapshots import ModelInfo, Shape
from pb_runtime.wire import dtypes


def make_inputs(model: ModelInfo, plan: SmokePlan, step: InputStep) -> dict[str, Array]:
    """The given inputs that this model takes, and a made-up one for each other that it needs."""
    declared = model.inputs
    inputs = {
        name: _shaped(model, name, content, plan.shapes.get(name))
        for name, content in step.inputs.items()
        if name in declared or not declared
    }
    inputs |= {
        name: array for name, array in plan.given.items() if name in declared or not declared
    }
    needed = [name for name, entry in declared.items() if not entry.optional or name in plan.shapes]
    if not needed and not inputs:
        needed = list(declared)
    batch_size = next((len(array) for array in inputs.values() if array.ndim), 1)
    for name in needed:
        if name not in inputs:
            shape = plan.shapes.get(name) or [1 if n == -1 else n for n in _dims(model, name)]
            batch = [batch_size] if model.max_batch_size else []
            inputs[name] = _make(declared[name].dtype, [*batch, *shape], seed=len(inputs))
    return inputs


def _dims(model: ModelInfo, name: str) -> Shape:
    return model.inputs[name].outer[bool(model.max_batch_size) :]


def _shaped(model: ModelInfo, name: str, content: Content, asked: Shape | None) -> Array:
    entry = model.inputs.get(name)
    array = content.to_array(entry.dtype if entry else None)
    shape = asked if content.shape is None else content.shape
    if shape is None:
        # Nested lists have a shape of their own, and flattening one could hide a transposition.
        shape = _dims(model, name) if entry and array.ndim < 2 else array.shape
        if entry and model.max_batch_size and 1 < array.ndim == len(entry.outer):
            return array
    if shape.count(-1) > 1:
        raise ValueError(
            f'{content.place}: the dims are {list(shape)}, so it needs a "shape", or --shape'
        )
    if array.size % -math.prod(shape) if -1 in shape else array.size != math.prod(shape):
        raise ValueError(
            f"{content.place}: {array.size} values do not fill the shape {list(shape)}"
        )
    nesting, array = array.shape, array.reshape(shape)
    if len(nesting) > 1 and contradicts(nesting, array.shape):
        raise ValueError(
            f"{content.place}: its lists are nested as {list(nesting)}, but the shape is"
            f" {list(array.shape)}"
        )
    return array[np.newaxis] if model.max_batch_size else array


def _make(dtype: str, shape: list[int], seed: int) -> Array:
    if dtype == "BYTES":
        return np.full(shape, b"smoke test", object)
    if dtype == "BF16":
        return np.full(shape, 0x3F80, np.uint16).view(dtypes.to_numpy(dtype))  # 1.0
    if dtype.startswith("FP"):
        return np.random.default_rng(seed).random(shape).astype(dtypes.to_numpy(dtype))
    # One serves as a count, a divisor and a token id, where zero or a random number would not.
    return np.ones(shape, dtypes.to_numpy(dtype))
