"""Running a graph on tensors that stay on the GPU, by onnxruntime's I/O binding.

CuPy joins and splits the arrays. It is imported with the first device tensor.
"""

from __future__ import annotations

import importlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from pb_stub.backends.batches import ArrayLibrary
from triton_python_backend_utils import Tensor

_ALIGNMENT = 256  # what cudaMalloc gives, and what TensorRT relies on
_NUMPY_NAMES = {"float": "float32", "double": "float64"}
# A bound run fails with a plain RuntimeError, so only its text shows that an input was refused.
_REFUSED_INPUT = re.compile("Got invalid dimensions|Invalid rank for input|Unexpected input data")


class BoundSession(ArrayLibrary):
    """An input is bound where it lies, so one on the CPU stays a NumPy array."""

    def __init__(self, session: Any, run_options: Any, gpu: int, scalars: set[str]) -> None:
        self._session = session
        self._run_options = run_options
        self._gpu = gpu
        self._scalars = scalars

    @property
    def _cupy(self) -> Any:
        """CuPy, with our GPU as this thread's current one."""
        cupy = importlib.import_module("cupy")
        cupy.cuda.Device(self._gpu).use()  # a `with` would end by making a context on GPU 0
        return cupy

    def read(self, tensor: Tensor) -> Any:
        if tensor.is_cpu():
            array = tensor.as_numpy(copy=False)
        else:  # `asarray` fetches what lies on another GPU
            array = self._cupy.asarray(self._cupy.from_dlpack(tensor, copy=False))
        return array.reshape(()) if tensor.name() in self._scalars else array

    def concatenate(self, arrays: Sequence[Any]) -> Any:
        if all(isinstance(array, np.ndarray) for array in arrays):
            return np.concatenate(arrays)
        return self._cupy.concatenate([self._cupy.asarray(array) for array in arrays])

    def write(self, name: str, array: Any) -> Tensor:
        return Tensor.from_dlpack(name, array if array.shape else array.reshape((1,)))

    def forward(self, inputs: dict[str, Any], wanted: list[str]) -> dict[str, Any]:
        if not wanted:
            return {}
        inputs = {name: _bindable(array) for name, array in inputs.items()}
        # onnxruntime has streams of its own, and binding an input may already copy it.
        self._cupy.cuda.Device(self._gpu).synchronize()
        binding = self._session.io_binding()
        for name, array in inputs.items():
            if isinstance(array, np.ndarray):
                binding.bind_cpu_input(name, array)
            else:
                binding.bind_input(name, "cuda", self._gpu, array.dtype, array.shape, _start(array))
        for name in wanted:
            binding.bind_output(name, "cuda", self._gpu)
        try:
            self._session.run_with_iobinding(binding, self._run_options)
        except RuntimeError as error:
            if _REFUSED_INPUT.search(str(error)):
                raise ValueError(str(error)) from None
            raise
        binding.synchronize_outputs()
        # The binding owns the values, and an output that is also an input is that input's memory.
        outputs = (self._to_array(value, (binding, inputs)) for value in binding.get_outputs())
        return dict(zip(wanted, outputs, strict=True))

    def _to_array(self, value: Any, owner: object) -> Any:
        on_gpu = value.device_name() == "cuda"
        return self._cupy.asarray(_BoundOutput(value, owner) if on_gpu else value.numpy())


class _BoundOutput:
    """An OrtValue on a GPU, for CuPy to wrap. Older builds of onnxruntime have no DLPack."""

    def __init__(self, value: Any, owner: object) -> None:
        self._owners = value, owner
        name = value.data_type().removeprefix("tensor(").removesuffix(")")
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (value.data_ptr(), False),
            "shape": tuple(value.shape()),
            "typestr": np.dtype(_NUMPY_NAMES.get(name, name)).str,
        }


def _bindable(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array
    if 0 in array.shape:  # it has no address, and older builds insist on one
        return np.empty(array.shape, array.dtype)
    return array.copy() if _start(array) % _ALIGNMENT else array


def _start(array: Any) -> int:
    return int(array.__cuda_array_interface__["data"][0])
