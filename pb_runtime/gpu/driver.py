"""What the runtime asks of a GPU, and which driver answers.

A *device* is an ordinal, which means something only in one process. Between
processes a GPU is known by its *key*, the first four bytes of its UUID. CUDA_VISIBLE_DEVICES
cannot change that, and each MIG instance has its own, though it shares its card's PCI address.
"""

from __future__ import annotations

import functools
import os
from contextlib import AbstractContextManager, suppress
from typing import Protocol

from pb_runtime.gpu.errors import DeviceError

# The tests name a file here whose `Driver` stands in for CUDA, in the host and in its stubs.
STAND_IN = "_PB_DEVICE_DRIVER"

IPC_HANDLE_SIZE = 64


class Driver(Protocol):
    """A call that fails raises DeviceError. Each leaves its thread's context as it was."""

    def count(self) -> int:
        """The number of GPUs. This needs no CuPy, and does not start CUDA in this process."""

    def fault(self) -> str | None:
        """The error after which CUDA is of no use to this process, if there has been one."""

    def keys(self) -> list[int]:
        """Each device's."""

    def exporting(self, array: object, device: int) -> AbstractContextManager[None]:
        """Make `device` the current one for a while, also in the eyes of the array's library."""

    def malloc(self, device: int, size: int) -> int: ...

    def free(self, device: int, address: int) -> None: ...

    def export(self, device: int, address: int) -> bytes:
        """The IPC handle of what `malloc` returned."""

    def probe(self, device: int, handle: bytes) -> None:
        """Have a new process open our handle, and raise if CUDA says that it has no IPC."""

    def open(self, device: int, handle: bytes) -> int:
        """Map another process's allocation. It must be closed before that process frees it."""

    def close(self, device: int, address: int) -> None: ...

    def extent(self, device: int, address: int) -> int:
        """How many bytes lie between `address` and the end of its allocation."""

    def device_of(self, address: int) -> int:
        """The thread needs no context for this, and gets none."""

    def copy(self, device: int, target: int, source: int, size: int) -> None:
        """Start a copy. Either address may be the CPU's. It waits for no other stream."""

    def gather(
        self,
        device: int,
        target: int,
        source: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        item_size: int,
    ) -> None:
        """Start a copy of a strided array, in C order, within one device."""

    def synchronize(self, device: int) -> None:
        """Wait for all that this process has started on the device, on every stream."""


def current() -> Driver:
    return _load(os.environ.get(STAND_IN, ""))


@functools.cache
def _load(stand_in: str) -> Driver:
    if stand_in:
        import runpy

        driver: Driver = runpy.run_path(stand_in)["Driver"]()
        return driver
    from pb_runtime.gpu.cuda import Cuda

    return Cuda()


class Allocation:
    """One cudaMalloc, freed when the last reference goes. That takes no lock of ours."""

    address = 0

    def __init__(self, device: int, size: int) -> None:
        self.device = device
        self._driver = current()
        self._pid = os.getpid()
        self.address = self._driver.malloc(device, max(size, 1))

    def __del__(self) -> None:
        if self.address and self._pid == os.getpid():  # CUDA does not survive a fork
            # cudaFree may wait for the kernels that still use the memory, but need not.
            with suppress(DeviceError):
                self._driver.synchronize(self.device)
            with suppress(DeviceError):
                self._driver.free(self.device, self.address)
