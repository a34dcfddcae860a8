"""Tensors whose blocks lie in slabs, and their conversion from and to device arrays."""

from __future__ import annotations

import numpy as np

from pb_runtime.arena.block import Block
from pb_runtime.arena.slab import DeviceLease, Slab, find_lease
from pb_runtime.errors import Code, InferenceError
from pb_runtime.gpu import driver
from pb_runtime.wire.device_array import Span, private
from pb_runtime.wire.structs import MEMORY_GPU
from pb_runtime.wire.tables import Memory
from pb_runtime.wire.tensor import MAX_RANK, WireTensor


def address_of(block: Block) -> int:
    """Where a block of either kind starts in this process."""
    segment = block.segment
    if isinstance(segment, Slab):
        return segment.address() + block.offset
    return np.frombuffer(segment.memory, np.uint8).ctypes.data + block.offset


def span_of(tensor: WireTensor) -> Span:
    """A device tensor's bytes, as the source of a copy. A staged slab's are the CPU's."""
    slab, block = tensor.slab(), tensor.data
    assert slab is not None and isinstance(block, Block)
    return Span(address_of(block) + tensor.start, slab.device, tensor.shape, tensor.dtype, block)


def view(
    tensor: WireTensor, copy: bool = False, writable: bool = True, enlist: bool = False
) -> Span:
    """A device tensor's values on its GPU. With `enlist`, `in_place` recognises them."""
    span, slab, block = span_of(tensor), tensor.slab(), tensor.data
    assert slab is not None and isinstance(block, Block)
    if copy or slab.staging:
        return span.clone()
    lease = DeviceLease(block, span.address - tensor.start, writable)
    if enlist:
        lease.enlist()
    return Span(span.address, span.device, span.shape, span.dtype, lease)


def empty(tensor: WireTensor) -> Span:
    """Memory for `runtime.empty`, given a tensor with a new block."""
    slab = tensor.slab()
    assert slab is not None
    if slab.staging:
        return private(tensor.shape, tensor.dtype, slab.device)
    return view(tensor, enlist=True)


def write(tensor: WireTensor, target: int, device: int) -> None:
    """Copy a tensor, wherever it lies, to an address on a GPU."""
    if not tensor.nbytes:
        return
    raw = None if tensor.slab() else np.frombuffer(tensor.buffer(), np.uint8)
    source = span_of(tensor).address if raw is None else raw.ctypes.data
    driver.current().copy(device, target, source, tensor.nbytes)
    driver.current().synchronize(device)


def prepare(name: str, span: Span) -> WireTensor:
    """Describe `span` as a tensor that has no data yet."""
    if len(span.shape) > MAX_RANK:
        message = f"tensor '{name}' has {len(span.shape)} dimensions; the most is {MAX_RANK}"
        raise InferenceError(message, Code.INVALID_ARG)
    return WireTensor(name, span.dtype, span.shape, span.nbytes, b"")


def in_place(name: str, span: Span) -> tuple[WireTensor, DeviceLease] | None:
    """The tensor of an array that already lies in a slab, and the lease that it lies in."""
    lease = None if span.strides else find_lease(span.address, span.nbytes)
    if lease is None:
        return None
    tensor = prepare(name, span)
    tensor.data, tensor.start = lease.block, span.address - lease.address
    return tensor, lease


def memory_of(span: Span) -> Memory:
    return MEMORY_GPU, driver.current().keys()[span.device]
