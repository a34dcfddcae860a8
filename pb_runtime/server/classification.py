"""The classification extension: an output's largest values, as "value:index:label" strings."""

from __future__ import annotations

import math

import numpy as np

from pb_runtime.server.refusals import invalid
from pb_runtime.server.values import numbers_of
from pb_runtime.snapshots import ModelInfo
from pb_runtime.wire import strings
from pb_runtime.wire.tensor import WireTensor


def classify(model: ModelInfo, tensor: WireTensor, count: int, labels: list[bytes]) -> WireTensor:
    if tensor.dtype in ("BYTES", "BOOL"):
        raise invalid(
            f"class result not available for output due to unsupported type '{tensor.dtype}':"
            f" '{tensor.name}' holds no scores"
        )
    batch = tensor.shape[:1] if model.max_batch_size else ()
    rows = numbers_of(tensor).reshape(math.prod(batch), math.prod(tensor.shape[len(batch) :]))
    is_float = rows.dtype.kind == "f"
    # Inverting the bits reverses the order of integers without overflow.
    best = np.argsort(-rows if is_float else ~rows, axis=1, kind="stable")[:, :count]
    classes = [
        (f"{row[index]:f}:{index}" if is_float else f"{row[index]}:{index}").encode()
        + (b":" + labels[index] if index < len(labels) and labels[index] else b"")
        for row, indices in zip(rows, best.tolist(), strict=True)
        for index in indices
    ]
    data = strings.serialize(np.array(classes, object))
    return WireTensor(tensor.name, "BYTES", (*batch, best.shape[1]), len(data), data)
