"""The host's ways into and out of the arena. They may block, so none runs under the lock."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pb_runtime.arena.block import Array, Block
from pb_runtime.arena.source import BlockSource
from pb_runtime.errors import Code, InferenceError
from pb_runtime.gpu import driver
from pb_runtime.wire import device, dtypes
from pb_runtime.wire.device_array import DeviceArray, Span, transfer
from pb_runtime.wire.tensor import INLINE_LIMIT, WireTensor, fill, in_place, prepare


def from_array(arena: BlockSource, name: str, array: Array) -> WireTensor:
    """By handle if the array is from this arena's `empty`, and otherwise a copy."""
    found = in_place(name, array)
    if found and found[1].block.may_alias and found[1].block.returns is arena.returns:
        return found[0]
    tensor, values = prepare(name, array)
    if values is not None:
        fill(tensor, arena.allocate(tensor.nbytes), values)
    return tensor


def from_bytes(
    arena: BlockSource, name: str, dtype: str, shape: tuple[int, ...], data: bytes | memoryview
) -> WireTensor:
    """`data` is the tensor's raw content, and the caller has checked its size."""
    if len(data) <= INLINE_LIMIT:
        return WireTensor(name, dtype, shape, len(data), bytes(data))
    tensor = WireTensor(name, dtype, shape, len(data), b"")
    fill(tensor, arena.allocate(len(data)), np.frombuffer(data, np.uint8))
    return tensor


def from_device(arena: BlockSource, name: str, span: Span, cpu_only: bool) -> WireTensor:
    """By handle if the array is from this arena's `empty`, and otherwise a copy.

    Either way, the work that the caller has started on the device ends first.
    """
    tensor = device.prepare(name, span)
    if cpu_only and tensor.nbytes <= INLINE_LIMIT:
        tensor.data = span.to_numpy().tobytes()
        return tensor
    found = None if cpu_only else device.in_place(name, span)
    if found and found[1].block.returns is arena.devices.returns:
        driver.current().synchronize(span.device)
        return found[0]
    size = tensor.nbytes
    block = arena.allocate(size) if cpu_only else arena.devices.allocate(size, span.device)
    transfer([(span, device.address_of(block))])
    tensor.data = block
    return tensor


def empty_on_device(
    arena: BlockSource, shape: tuple[int, ...], dtype: np.dtype[Any], ordinal: int
) -> DeviceArray:
    count = driver.current().count()
    if not 0 <= ordinal < count:
        message = f"there is no GPU {ordinal}; this process can see {count}"
        raise InferenceError(message, Code.INVALID_ARG)
    size, type_name = math.prod(shape) * dtype.itemsize, dtypes.from_numpy(dtype)
    assert type_name is not None
    block = arena.devices.allocate(size, ordinal)
    block.may_alias = True
    return DeviceArray(device.empty(WireTensor("", type_name, shape, size, block)))


def any_on_device(tensors: list[WireTensor]) -> bool:
    return any(tensor.slab() is not None for tensor in tensors)


def move_to_cpu(arena: BlockSource, tensors: list[WireTensor]) -> None:
    """Give each tensor that is on a GPU the same values on the CPU."""
    for tensor in tensors:
        if isinstance(tensor.data, bytes) or (slab := tensor.slab()) is None:
            continue
        moved: bytes | Block
        if tensor.nbytes <= INLINE_LIMIT:
            moved = bytes(tensor.buffer())
        else:
            moved = arena.allocate(tensor.nbytes)
            target = moved.view(np.dtype(np.uint8), (tensor.nbytes,))
            slab.read(tensor.data.offset + tensor.start, target)
        tensor.data, tensor.start = moved, 0


def move_to_device(arena: BlockSource, tensors: list[WireTensor], ordinal: int) -> None:
    """Put each tensor on that GPU. Strings stay, since DLPack could not give them to a model."""
    for tensor in tensors:
        slab = tensor.slab()
        if tensor.dtype != "BYTES" and (slab is None or slab.device != ordinal):
            block = arena.devices.allocate(tensor.nbytes, ordinal)
            device.write(tensor, device.address_of(block), ordinal)
            tensor.data, tensor.start = block, 0


def zeros(arena: BlockSource, name: str, dtype: str, shape: tuple[int, ...]) -> WireTensor:
    """Zeros, or empty strings."""
    item_size = dtypes.ITEM_SIZE.get(dtype, 4)
    return from_bytes(arena, name, dtype, shape, bytes(math.prod(shape) * item_size))
