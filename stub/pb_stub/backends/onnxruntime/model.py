"""Runs an ONNX graph."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

import triton_python_backend_utils as pb_utils
from pb_stub.backends import graph
from pb_stub.backends.batches import ArrayLibrary, BatchRunner
from pb_stub.backends.onnxruntime import session
from pb_stub.backends.settings import is_complete
from triton_python_backend_utils import InferenceRequest, InferenceResponse, TritonError

Arrays = dict[str, NDArray[Any]]


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(model_config: pb_utils.ModelConfig) -> pb_utils.ModelConfig:
        config = model_config.as_dict()
        if not is_complete(config):
            ports = session.graph_of(session.inspect(config))
            graph.complete(config, ports, session.default_batch_size(config))
        return model_config

    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        on_gpu = args["model_instance_kind"] == "GPU"
        gpu = int(args["model_instance_device_id"]) if on_gpu else None
        self._session = session.start(config, gpu)
        self._run_options = session.run_options(config)
        ports = session.graph_of(self._session)
        graph.check(config, ports)
        arrays = _OnnxArrays(graph.scalar_inputs(config, ports))
        self._runner = BatchRunner(config, self._forward, arrays, describe=_describe)

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse | None]:
        return self._runner.execute(requests)

    def _forward(self, inputs: Arrays, wanted: list[str]) -> Arrays:
        if not wanted:  # to onnxruntime, no names means every output
            return {}
        return dict(zip(wanted, self._session.run(wanted, inputs, self._run_options), strict=True))


class _OnnxArrays(ArrayLibrary):
    def __init__(self, scalars: set[str]) -> None:
        self._scalars = scalars

    def read(self, tensor: pb_utils.Tensor) -> NDArray[Any]:
        name, array = tensor.name(), tensor.as_numpy(copy=False)
        if array.dtype == object:
            array = _decode(name, array)
        return array.reshape(()) if name in self._scalars else array


def _decode(name: str, strings: NDArray[Any]) -> NDArray[Any]:
    """onnxruntime would take the repr() of bytes for their text."""
    try:
        return np.array([each.decode() for each in strings.flat], object).reshape(strings.shape)
    except UnicodeDecodeError as error:
        raise ValueError(f"input '{name}' must be UTF-8, as ONNX strings are: {error}") from None


def _describe(error: Exception) -> TritonError:
    callers_fault = isinstance(error, ValueError) or type(error).__name__ == "InvalidArgument"
    code = TritonError.INVALID_ARG if callers_fault else TritonError.INTERNAL
    return TritonError(f"onnx runtime error: {error}", code)
