"""Requests' tensors as PyTorch's, and back. Strings stay in NumPy arrays until the call.

An input is read where it lies. PyTorch has no read-only tensors, so one that somebody else holds
is copied first, unless the model is known not to write in place.
"""

from __future__ import annotations

import importlib.util
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pb_stub.backends.batches import ArrayLibrary
from triton_python_backend_utils import Tensor

_DLPACK_CPU = (1, 0)
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TORCH_TYPES = {f"TYPE_{name.upper()}": getattr(torch, name) for name in ("bool", *_INTEGERS)} | {
    "TYPE_FP16": torch.float16,
    "TYPE_BF16": torch.bfloat16,
    "TYPE_FP32": torch.float32,
    "TYPE_FP64": torch.float64,
}
DATA_TYPES = {dtype: name for name, dtype in TORCH_TYPES.items()}


class TorchArrays(ArrayLibrary):
    def __init__(self, device: torch.device, may_write: bool) -> None:
        self._device = device
        self._may_write = may_write
        # The runtime moves GPU memory with CuPy. Without it, outputs leave by way of the CPU.
        self._sends_from_gpu = importlib.util.find_spec("cupy") is not None
        warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)

    def read(self, tensor: Tensor) -> Any:
        if not tensor.is_cpu():
            return self._read_from_gpu(tensor)
        # The move to a GPU is a copy already.
        array = tensor.as_numpy(copy=self._may_write and self._device.type == "cpu")
        return _decode(tensor.name(), array) if array.dtype == object else self.from_numpy(array)

    def _read_from_gpu(self, tensor: Tensor) -> torch.Tensor:
        if self._device.type == "cpu":  # this PyTorch may have no CUDA to copy it with
            capsule = tensor.__dlpack__(dl_device=_DLPACK_CPU, copy=True)
        else:
            capsule = tensor.__dlpack__(copy=None if self._may_write else False)
        return torch.from_dlpack(capsule).to(self._device)

    def from_numpy(self, array: NDArray[Any]) -> torch.Tensor:
        if array.dtype.kind == "V":  # BF16, which PyTorch does not take from NumPy
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(self._device)
        return torch.from_numpy(array).to(self._device)

    def concatenate(self, arrays: Sequence[Any]) -> Any:
        is_text = isinstance(arrays[0], np.ndarray)
        return np.concatenate(arrays) if is_text else torch.cat(list(arrays))

    def write(self, name: str, array: Any) -> Tensor:
        if isinstance(array, np.ndarray):
            return Tensor(name, array)
        tensor = torch.atleast_1d(array.detach())
        if not self._sends_from_gpu:
            tensor = tensor.cpu()
        if tensor.is_cpu and tensor.dtype != torch.bfloat16:
            return Tensor(name, tensor.numpy(force=True))
        return Tensor.from_dlpack(name, tensor.contiguous())


def to_argument(array: Any) -> Any:
    return array.tolist() if isinstance(array, np.ndarray) else array


def _decode(name: str, strings: NDArray[Any]) -> NDArray[Any]:
    try:
        return np.vectorize(bytes.decode, otypes=[object])(strings)  # type: ignore[no-any-return]
    except UnicodeDecodeError as error:
        raise ValueError(f"input '{name}' must be UTF-8, to become a str: {error}") from None
