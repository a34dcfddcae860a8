"""The classification extension: an output's largest values, as "value:index:label" strings."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from pb_runtime.arena.block import Array
from pb_runtime.server.refusals import invalid
from pb_runtime.server.steps import MANY, copied, joined, pause
from pb_runtime.server.values import numbers_of, widened
from pb_runtime.snapshots import ModelInfo
from pb_runtime.wire import strings
from pb_runtime.wire.tensor import WireTensor

_SORTING_COST = 256  # for each value, in bytes that could be copied in that time
_MOST_CLASSES = 1024  # that are written in one step


async def classify(
    model: ModelInfo, tensor: WireTensor, count: int, labels: list[bytes]
) -> WireTensor:
    if tensor.dtype in ("BYTES", "BOOL"):
        raise invalid(
            f"class result not available for output due to unsupported type '{tensor.dtype}':"
            f" '{tensor.name}' holds no scores"
        )
    batch = tensor.shape[:1] if model.max_batch_size else ()
    rows = numbers_of(tensor).reshape(math.prod(batch), math.prod(tensor.shape[len(batch) :]))
    rank = partial(_best, rows, tensor.dtype, count)
    scores, best = await copied(rows.size * _SORTING_COST, rank)
    form = b"%f:%d" if scores.dtype.kind == "f" else b"%d:%d"
    parts = []
    for at in range(0, len(best), _MOST_CLASSES):
        if len(best) > MANY:
            await pause()
        some = slice(at, at + _MOST_CLASSES)
        classes = [
            form % (score, index)
            + (b":" + labels[index] if index < len(labels) and labels[index] else b"")
            for score, index in zip(scores[some].tolist(), best[some].tolist(), strict=True)
        ]
        parts.append(strings.serialize(np.array(classes, object)))
    data = await joined(parts)
    return WireTensor(tensor.name, "BYTES", (*batch, min(count, rows.shape[1])), len(data), data)


def _best(rows: Array, dtype: str, count: int) -> tuple[Array, Array]:
    """The largest values of each row in turn, and their indices."""
    rows = widened(rows, dtype)
    # Inverting the bits reverses the order of integers without overflow.
    best = np.argsort(-rows if rows.dtype.kind == "f" else ~rows, axis=1, kind="stable")[:, :count]
    return rows[np.arange(len(rows))[:, None], best].ravel(), best.ravel()
