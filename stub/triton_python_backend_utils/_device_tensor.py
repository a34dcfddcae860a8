"""The tensor that a model sees when the values are on a GPU.

It keeps the rules of the CPU's: an input stays where it is until the model asks
for its memory, and one that somebody else holds is then copied.
"""

from __future__ import annotations

from typing import Any, NoReturn

from pb_runtime.arena.block import Array
from pb_runtime.errors import InferenceError
from pb_runtime.wire import device, device_array, dlpack, dtypes
from pb_runtime.wire import tensor as wire
from pb_runtime.wire.device_array import Span
from triton_python_backend_utils._errors import TritonModelException
from triton_python_backend_utils._tensor import Tensor


class DeviceTensor(Tensor):
    __slots__ = ("_layout", "_origin", "_span")

    def __init__(self, name: str, source: wire.WireTensor | Span | DeviceTensor) -> None:
        self._name = name
        self._array = self._strings = None
        self._wire = source if isinstance(source, wire.WireTensor) else None
        # A string says why the values could not be kept.
        self._span: Span | str | None = source if isinstance(source, Span) else None
        self._origin: DeviceTensor | None = None  # the tensor that this one renames
        if isinstance(source, DeviceTensor):
            self._origin = source._origin or source
            self._layout: tuple[str, tuple[int, ...]] = source._layout
        else:
            self._layout = (source.dtype, source.shape)

    @classmethod
    def _wrap(cls, name: str, source: Any) -> DeviceTensor | None:
        """None if `source` is not on a GPU."""
        if isinstance(source, Tensor):
            return cls(name, source) if isinstance(source, DeviceTensor) else None
        try:
            span = device_array.describe(source)
            if span is not None and span.strides:
                span = span.packed()
        except (BufferError, InferenceError, RuntimeError, TypeError) as error:
            raise TritonModelException(f"DLPack tensor is not supported: {error}") from None
        return None if span is None else cls(name, span)

    def _memory(self, private: bool = True) -> Span:
        """Raises InferenceError."""
        if self._origin is not None:
            return self._origin._memory(private)
        if (tensor := self._wire) is not None:
            if tensor.shared and not private:
                return device.view(tensor, writable=False, enlist=True)
            self._span = device.view(tensor, copy=bool(tensor.shared), enlist=True)
            self._wire = None
        if not isinstance(self._span, Span):
            raise InferenceError(f"tensor '{self._name}' could not be kept: {self._span}")
        return self._span

    def _keep(self) -> None:
        try:
            if self._wire is not None:
                self._memory()
        except InferenceError as error:
            self._span, self._wire = error.message, None

    def _to_numpy(self) -> Array:
        try:
            return self._memory(private=False).to_numpy()
        except InferenceError as error:
            raise TritonModelException(error.message) from None

    def as_numpy(self, copy: bool = True) -> NoReturn:
        raise TritonModelException(
            "Tensor is stored in GPU and cannot be converted to NumPy. Use to_dlpack(), copy it"
            ' with pb_utils.to_numpy(), or leave FORCE_CPU_ONLY_INPUT_TENSORS at "yes".'
        )

    def shape(self) -> list[int]:
        return list(self._layout[1])

    def triton_dtype(self) -> int:
        return dtypes.NAMES.index(self._layout[0])

    def is_cpu(self) -> bool:
        return False

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(
        self,
        stream: Any = None,
        *,
        max_version: Any = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """With `copy=False` none is ever made, and the model must not write to the memory.

        We leave no work pending, so there is nothing for `stream` to wait for.
        """
        try:
            return device_array.export(self._memory(copy is None), dl_device, copy)
        except InferenceError as error:
            raise TritonModelException(error.message) from None

    def __dlpack_device__(self) -> tuple[int, int]:
        tensor = (self._origin or self)._wire
        try:
            slab = None if tensor is None else tensor.slab()
            return dlpack.CUDA, self._memory().device if slab is None else slab.device
        except InferenceError as error:
            raise TritonModelException(error.message) from None

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"tensor '{self._name}' is on a GPU, and cannot be pickled")
