"""A client's CUDA allocation, opened by its IPC handle.

CUDA does not let an opened handle be exported again, so a stub never sees the
region: inputs are copied into a slab, and outputs out of one, on the device.
"""

from __future__ import annotations

import weakref
from contextlib import suppress
from typing import Any

from pb_runtime.arena.source import BlockSource
from pb_runtime.errors import InferenceError
from pb_runtime.gpu import driver
from pb_runtime.gpu.driver import IPC_HANDLE_SIZE, Driver
from pb_runtime.gpu.errors import DeviceError
from pb_runtime.server.plan import Input
from pb_runtime.server.refusals import invalid
from pb_runtime.tensors import from_device
from pb_runtime.wire import device
from pb_runtime.wire.device_array import Span
from pb_runtime.wire.tensor import WireTensor


class CudaRegion:
    kind = "cuda"

    def __init__(self, name: str, handle: bytes, device_id: int, byte_size: int) -> None:
        cuda = driver.current()
        self._device, self.byte_size = device_id, byte_size
        phrase = f"failed to register CUDA shared memory region: '{name}'"
        if not cuda.count():
            raise invalid(f"{phrase}, GPUs not supported: the server can see none")
        if not 0 <= device_id < cuda.count():
            raise invalid(f"{phrase}, there is no GPU {device_id}; the server has {cuda.count()}")
        if len(handle) != IPC_HANDLE_SIZE:
            raise invalid(f"{phrase}, its handle has {len(handle)} bytes, not {IPC_HANDLE_SIZE}")
        try:
            self._address = cuda.open(device_id, handle)
        except DeviceError as error:
            raise invalid(f"{phrase}, {error.message}") from None
        close = weakref.finalize(self, _close, cuda, device_id, self._address)
        try:
            size = cuda.extent(device_id, self._address)
            if byte_size > size:
                raise invalid(f"its allocation has {size} bytes, too few for {byte_size}")
        except InferenceError as error:
            close()  # now, since the client frees the memory as soon as it hears
            raise invalid(f"{phrase}, {error.message}") from None

    def status(self) -> dict[str, Any]:
        return {"device_id": self._device, "byte_size": self.byte_size}

    def read(self, arena: BlockSource, spec: Input, offset: int) -> WireTensor:
        raw = Span(self._address + offset, self._device, (spec.nbytes,), "UINT8", self)
        tensor = from_device(arena, spec.name, raw, cpu_only=spec.dtype == "BYTES")
        tensor.dtype, tensor.shape = spec.dtype, spec.shape
        return tensor

    def write(self, tensor: WireTensor, offset: int) -> None:
        device.write(tensor, self._address + offset, self._device)


def _close(cuda: Driver, device_id: int, address: int) -> None:
    with suppress(DeviceError):  # a copy whose wait failed may still be running
        cuda.synchronize(device_id)
    with suppress(DeviceError):
        cuda.close(device_id, address)
