"""The model of `pb-runtime doctor`. Only a stub imports it, so this folder is no package."""

from __future__ import annotations

import json
from typing import Any

import triton_python_backend_utils as pb_utils


def execute(requests: list[Any]) -> list[Any]:
    return [pb_utils.InferenceResponse([_answer(request)]) for request in requests]


def _answer(request: Any) -> Any:
    """Its input, by handle or as a copy. For the copy, this process must reach the bytes."""
    [tensor] = request.inputs()
    if not json.loads(request.parameters())["copy"]:
        return pb_utils.Tensor.from_dlpack("Y", tensor)
    if tensor.is_cpu():
        return pb_utils.Tensor("Y", tensor.as_numpy().copy())
    return pb_utils.Tensor.from_dlpack("Y", tensor.__dlpack__(copy=True))
