"""The tensor that a model sees.

One that arrived from the host stays in the arena, untouched, until the model
asks for its values. Until then it can be passed on by handle.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from pb_runtime.arena import copying
from pb_runtime.arena.block import Array, locate
from pb_runtime.errors import ArenaFull
from pb_runtime.wire import dtypes
from pb_runtime.wire import tensor as wire
from pb_runtime.wire.codec import read_tensor
from pb_runtime.wire.tables import Resolve, TensorEntry
from triton_python_backend_utils import _dlpack, _host
from triton_python_backend_utils._convert import Text, text
from triton_python_backend_utils._errors import TritonModelException

if TYPE_CHECKING:
    from triton_python_backend_utils._device_tensor import DeviceTensor

_new = object.__new__


class Tensor:
    """A named array. It aliases `array` until it is sent."""

    __slots__ = ("__weakref__", "_array", "_name", "_strings", "_wire")

    def __init__(self, name: Text, numpy_array: Array) -> None:
        array = numpy_array
        if not (
            type(array) is np.ndarray and array.flags.c_contiguous and type(name) is str and name
        ):
            name, array = _checked_name(name), _checked_array(array)
        self._name: str = name
        self._array: Array | None = array
        self._wire: wire.WireTensor | None = None
        self._strings: Array | None = None
        if array.dtype not in dtypes.PLAIN:
            dtype = dtypes.from_numpy(array.dtype)
            if dtype is None:
                raise TritonModelException(
                    f"NumPy dtype is not supported. Tensor '{name}' is {array.dtype}."
                )
            if dtype == "BYTES":
                # Triton takes strings at this point, so models refill one array in a loop.
                self._strings = array.copy()

    @staticmethod
    def _received(tensor: wire.WireTensor) -> Tensor:
        if type(tensor.data) is not bytes and tensor.slab() is not None:
            return _device_tensor()(tensor.name, tensor)
        self = _new(Tensor)
        self._name = tensor.name
        self._wire = tensor
        self._array = self._strings = None
        return self

    @staticmethod
    def _read(record: bytes, entry: TensorEntry, resolve: Resolve) -> Tensor:
        """A small tensor becomes an array at once: there is no copy to save by waiting."""
        if entry.plain is None:
            return Tensor._received(read_tensor(record, entry, resolve))
        self = _new(Tensor)
        self._name = entry.name
        self._array = np.ndarray(entry.shape, entry.plain, bytearray(record[entry.span]))
        self._wire = self._strings = None
        return self

    def _keep(self) -> None:
        """Stop depending on a block that somebody else holds."""
        if self._wire is not None and self._wire.dtype != "BYTES":
            self._array, self._wire = self._wire.to_array(copy=True), None

    def _to_numpy(self) -> Array:
        return self.as_numpy()

    def name(self) -> str:
        return self._name

    def as_numpy(self, copy: bool = True) -> Array:
        """The values, as a writable array that is private to this model.

        It is the same array each time, and a copy is made only if someone else holds
        the memory. With `copy=False` none is ever made, and the array is read-only.
        """
        tensor = self._wire
        if tensor is not None:
            if tensor.shared and not copy and tensor.dtype != "BYTES":
                return tensor.to_array(writable=False)
            self._array = _private_copy(tensor) if tensor.shared else tensor.to_array()
            self._wire = None
        array = self._array
        assert array is not None
        if not copy:
            array = array.view()
            array.flags.writeable = False
        return array

    def shape(self) -> list[int]:
        return list((self._wire or self.as_numpy()).shape)

    def triton_dtype(self) -> int:
        """The type's number, as `triton_to_numpy_type` takes it."""
        tensor = self._wire
        return dtypes.NAMES.index(
            tensor.dtype if tensor else dtypes.from_numpy(self.as_numpy().dtype)
        )

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        """A DLPack capsule over the memory of `as_numpy()`."""
        return _dlpack.export(self.as_numpy())

    @staticmethod
    def from_dlpack(name: Text, tensor: Any) -> Tensor:
        """Wrap a DLPack capsule, or an object with `__dlpack__`. Only a strided view is copied."""
        name = _checked_name(name)
        if not isinstance(tensor, np.ndarray):
            on_device = _device_tensor()._wrap(name, tensor)
            if on_device is not None:
                return on_device
        return Tensor(name, _dlpack.consume(tensor))

    def __dlpack__(
        self,
        stream: Any = None,
        *,
        max_version: Any = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """The capsule is of the unversioned kind, which every consumer takes."""
        if dl_device is not None and dl_device[0] != _dlpack.CPU[0]:
            raise BufferError(f"tensor '{self._name}' is on the CPU, and not on device {dl_device}")
        return _dlpack.export(self.as_numpy(), copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.CPU

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self._name, self.as_numpy())

    def __repr__(self) -> str:
        return f"Tensor({self._name!r}, {dtypes.NAMES[self.triton_dtype()]}, {self.shape()})"


@cache
def _device_tensor() -> type[DeviceTensor]:
    from triton_python_backend_utils._device_tensor import DeviceTensor  # a subclass of Tensor

    return DeviceTensor


def _private_copy(tensor: wire.WireTensor) -> Array:
    """A large one is made in the arena, whose pages are warm, and from where it can move on."""
    if tensor.nbytes >= copying.WORTH_A_THREAD and tensor.dtype != "BYTES":
        values = tensor.to_array(writable=False)
        with suppress(ArenaFull):
            array = _host.current().empty(values.shape, values.dtype)
            copying.copy(array, values)
            return array
    return tensor.to_array(copy=True)


def _checked_name(name: Text) -> str:
    if not (checked := text("a tensor's name", name)):
        raise TritonModelException("Tensor name cannot be an empty string.")
    return checked


def _checked_array(array: Array) -> Array:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"Tensor(name, array) takes a numpy.ndarray, not {type(array).__name__}")
    return np.asarray(array, order="C")


def to_numpy(tensor: Tensor) -> Array:
    """A tensor's values in the CPU's memory, wherever it lies. Triton has no such function.

    It is `as_numpy()` for a tensor on the CPU, and a new copy each time for one on a GPU.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"to_numpy() takes a pb_utils.Tensor, not {type(tensor).__name__}")
    return tensor._to_numpy()


def empty(shape: int | Sequence[int], dtype: DTypeLike = np.float64) -> Array:
    """An uninitialised array in the arena. Triton has no such function.

    Returned from `execute` with no other reference kept, it reaches the caller without a copy.
    A blocking `exec()` lends it to the callee, so leave it unchanged until that returns. After an
    error, a model that the callee had called may still read it.
    """
    array = _host.current().empty(*wire.check_empty(shape, dtype))
    if found := locate(array):
        found[0].is_lendable = True
    return array
