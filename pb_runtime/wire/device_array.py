"""An array in a GPU's memory: ours for frameworks to wrap, or theirs for us to copy.

Work on a device is asynchronous, and on streams that we do not know. So a copy
waits for its source's whole device first, and for itself afterwards. An array
that we hand out is therefore ready on every stream.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from pb_runtime.arena.block import Array
from pb_runtime.gpu import driver
from pb_runtime.gpu.driver import Allocation
from pb_runtime.wire import dlpack, dtypes


@dataclass(frozen=True, eq=False)
class Span:
    """Where an array lies. `owner` keeps that memory valid."""

    address: int
    device: int
    shape: tuple[int, ...]
    dtype: str
    owner: object
    strides: tuple[int, ...] | None = None  # in bytes, unless it is in C order

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtypes.ITEM_SIZE[self.dtype]

    def clone(self) -> Span:
        """A copy in an allocation of its own. The source must have no work pending."""
        clone = private(self.shape, self.dtype, self.device)
        self.start_copy(clone.address)
        driver.current().synchronize(self.device)
        return clone

    def packed(self) -> Span:
        """A copy in C order, made once the work pending on the device has ended."""
        driver.current().synchronize(self.device)
        return self.clone()

    def start_copy(self, target: int) -> None:
        if not self.nbytes:
            return
        if self.strides is None:
            return driver.current().copy(self.device, target, self.address, self.nbytes)
        item_size = dtypes.ITEM_SIZE[self.dtype]
        driver.current().gather(
            self.device, target, self.address, self.shape, self.strides, item_size
        )

    def to_numpy(self) -> Array:
        array = np.empty(self.shape, dtypes.to_numpy(self.dtype))
        transfer([(self, array.ctypes.data)])
        return array


def private(shape: tuple[int, ...], dtype: str, device: int) -> Span:
    allocation = Allocation(device, math.prod(shape) * dtypes.ITEM_SIZE[dtype])
    return Span(allocation.address, device, shape, dtype, allocation)


def transfer(copies: Sequence[tuple[Span, int]]) -> None:
    """Copy each array to an address, the CPU's or a GPU's, and wait until all have arrived."""
    devices = {source.device for source, _ in copies}
    for device in devices:
        driver.current().synchronize(device)
    # A kernel gathers what is strided, and it can write only to its own device.
    packed = [(source.clone() if source.strides else source, at) for source, at in copies]
    for source, target in packed:
        source.start_copy(target)
    for device in devices:
        driver.current().synchronize(device)


class DeviceArray:
    """A writable array on a GPU, valid while it or anything that wraps it is referenced.

    Wrap it without a copy: `cupy.from_dlpack(array)`, or `torch.from_dlpack(array)`.
    """

    __slots__ = ("_span",)

    def __init__(self, span: Span) -> None:
        self._span = span

    @property
    def shape(self) -> tuple[int, ...]:
        return self._span.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtypes.to_numpy(self._span.dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        span = self._span
        return {
            "version": 3,
            "data": (span.address if span.nbytes else 0, False),
            "shape": span.shape,
            "typestr": "<V2" if span.dtype == "BF16" else self.dtype.str,
            "strides": None,
            "stream": None,
        }

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return export(self._span, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._span.device

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError(
            f"this array is on GPU {self._span.device}; copy it to the CPU with"
            " pb_runtime.to_numpy(array), or wrap it with CuPy's or PyTorch's from_dlpack"
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError("a device array cannot be pickled: its address is this process's alone")

    def __repr__(self) -> str:
        return f"DeviceArray({self._span.dtype}, {list(self.shape)}, device={self._span.device})"


def to_numpy(array: Array | DeviceArray) -> Array:
    """A result's array in the CPU's memory: itself if it is there, and a copy if it is on a GPU."""
    if isinstance(array, DeviceArray):
        return array._span.to_numpy()
    if not isinstance(array, np.ndarray):
        raise TypeError(f"to_numpy() takes one array of a result, not {type(array).__name__}")
    return array


def export(span: Span, to: tuple[int, int] | None = None, copy: bool | None = None) -> Any:
    """A DLPack capsule. It is the unversioned kind, which every consumer takes."""
    here = (dlpack.CUDA, span.device)
    if to is not None and tuple(to) != here:
        if to[0] != dlpack.CPU or copy is False:
            raise BufferError(f"the array is on GPU {span.device}, and not on device {tuple(to)}")
        array = span.to_numpy()
        return dlpack.export(array.ctypes.data, span.shape, span.dtype, (dlpack.CPU, 0), array)
    if copy:
        span = span.packed()
    return dlpack.export(span.address, span.shape, span.dtype, here, span.owner)


def describe(source: Any) -> Span | None:
    """Where a framework's array or a capsule lies, or None if that is not on a GPU.

    Raises TypeError for what no tensor can hold, and whatever the array's own methods raise.
    """
    if isinstance(source, DeviceArray):
        return source._span
    if hasattr(source, "__dlpack_device__"):
        kind, device = source.__dlpack_device__()
        if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            return None
        with driver.current().exporting(source, device):
            source = dlpack.capsule_of(source)
    elif (interface := getattr(source, "__cuda_array_interface__", None)) is not None:
        return _from_interface(interface, source)
    header = dlpack.header_of(source)
    if header is None or header.device_type not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        return None
    return _from_capsule(source, header)


def _from_capsule(capsule: Any, header: dlpack.Header) -> Span:
    array, dtype = dlpack.consume(capsule, header)
    address, shape, owner = array.ctypes.data, array.shape, array.base
    strides = None if array.flags.c_contiguous else array.strides
    del array  # a debugger that shows this frame's locals would read it
    device = header.device_id
    if header.device_type == dlpack.CUDA_MANAGED and math.prod(shape):
        device = driver.current().device_of(address)  # its device_id may be 0 wherever it is
    return Span(address, device, shape, _type_name(dtype), owner, strides)


def _from_interface(interface: dict[str, Any], owner: object) -> Span:
    if interface.get("mask") is not None:
        raise TypeError("it has a mask")
    address, dtype = interface["data"][0], np.dtype(interface["typestr"])
    shape = tuple(map(operator.index, interface["shape"]))
    if not math.prod(shape):
        return Span(0, 0, shape, _type_name(dtype), owner)
    strides = tuple(interface.get("strides") or ())
    in_order = all(
        shape[axis] == 1 or stride == math.prod(shape[axis + 1 :]) * dtype.itemsize
        for axis, stride in enumerate(strides)
    )
    device = driver.current().device_of(address)
    return Span(address, device, shape, _type_name(dtype), owner, None if in_order else strides)


def _type_name(dtype: np.dtype[Any]) -> str:
    name = dtypes.from_numpy(dtype)
    if name is None or name == "BYTES" or not dtype.isnative:
        raise TypeError(f"no Triton type holds {dtype} on a GPU")
    return name
