"""Runs an ONNX graph. On a GPU, a request that has a device input gets device outputs."""

from __future__ import annotations

import json
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

import triton_python_backend_utils as pb_utils
from pb_stub.backends import graph
from pb_stub.backends.batches import ArrayLibrary, BatchRunner
from pb_stub.backends.onnxruntime import session
from pb_stub.backends.onnxruntime.binding import BoundSession
from pb_stub.backends.settings import is_complete, text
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
        scalars = graph.scalar_inputs(config, ports)
        self._runner = BatchRunner(config, self._forward, _OnnxArrays(scalars), describe=_describe)
        self._bound_runner = None
        if gpu is not None and session.can_bind(self._session) and find_spec("cupy"):
            bound = BoundSession(self._session, self._run_options, gpu, scalars)
            self._bound_runner = BatchRunner(config, bound.forward, bound, describe=_describe)
        forces_cpu = text(config, "FORCE_CPU_ONLY_INPUT_TENSORS") or ""
        self._binds_every_request = forces_cpu.lower() in ("no", "false", "0")

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse | None]:
        if self._bound_runner is None:
            return self._runner.execute(requests)
        # The two kinds run apart, so that where an answer lies does not depend on its neighbours.
        kinds = [self._binds_every_request or _has_device_input(each) for each in requests]
        answers = {
            kind: iter(
                runner.execute([r for r, k in zip(requests, kinds, strict=True) if k is kind])
            )
            for kind, runner in ((False, self._runner), (True, self._bound_runner))
        }
        return [next(answers[kind]) for kind in kinds]

    def _forward(self, inputs: Arrays, wanted: list[str]) -> Arrays:
        if not wanted:  # to onnxruntime, no names means every output
            return {}
        return dict(zip(wanted, self._session.run(wanted, inputs, self._run_options), strict=True))


class _OnnxArrays(ArrayLibrary):
    def __init__(self, scalars: set[str]) -> None:
        self._scalars = scalars

    def read(self, tensor: pb_utils.Tensor) -> NDArray[Any]:
        name = tensor.name()
        array = tensor.as_numpy(copy=False) if tensor.is_cpu() else pb_utils.to_numpy(tensor)
        if array.dtype == object:
            array = _decode(name, array)
        return array.reshape(()) if name in self._scalars else array


def _has_device_input(request: InferenceRequest) -> bool:
    return not all(tensor.is_cpu() for tensor in request.inputs())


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
