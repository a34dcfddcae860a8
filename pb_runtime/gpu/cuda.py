"""The driver for real GPUs. This is the only file that imports CuPy, and it does so on first use.

Memory comes from plain cudaMalloc and never from CuPy's pool, because an IPC
handle names a whole allocation. What CuPy does not wrap, or what must work
without it, goes to libcuda by ctypes.
"""

from __future__ import annotations

import ctypes
import math
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from pb_runtime.errors import Code
from pb_runtime.gpu.errors import NO_IPC, DeviceError

_SCRIPT_SECONDS = 60
_UNREGISTERED = 0  # a cudaMemoryType

# After one of these, every CUDA call fails until the process ends.
STICKY = {
    214: "cudaErrorECCUncorrectable",
    226: "cudaErrorContained",
    700: "cudaErrorIllegalAddress",
    702: "cudaErrorLaunchTimeout",
    710: "cudaErrorAssert",
    714: "cudaErrorHardwareStackError",
    715: "cudaErrorIllegalInstruction",
    716: "cudaErrorMisalignedAddress",
    717: "cudaErrorInvalidAddressSpace",
    718: "cudaErrorInvalidPc",
    719: "cudaErrorLaunchFailure",
    721: "cudaErrorTensorMemoryLeak",
    810: "cudaErrorMpsClientTerminated",
    911: "cudaErrorExternalDevice",
}


class Cuda:
    def __init__(self) -> None:
        self._fault: str | None = None
        self._count: int | None = None
        self._counting = threading.Lock()
        self._pci_addresses: list[int] = []
        self._contexts: dict[int, ctypes.c_void_p] = {}

    @cached_property
    def cupy(self) -> Any:
        try:
            import cupy
        except ImportError as error:
            raise DeviceError(
                f"device tensors need CuPy, which {sys.executable} cannot import ({error});"
                " install pb-runtime[gpu], or the CuPy package for your CUDA version",
                Code.UNSUPPORTED,
            ) from None
        return cupy

    def libcuda(self, mode: int = os.RTLD_LOCAL) -> Any:
        try:
            return ctypes.CDLL("libcuda.so.1", mode)
        except OSError:
            return None

    @cached_property
    def _started(self) -> Any:
        """libcuda, after cuInit. Use it within `_calling`."""
        if (libcuda := self.libcuda()) is None:
            raise OSError("libcuda.so.1, of NVIDIA's driver, does not load")
        self._check(libcuda.cuInit(0))
        return libcuda

    def count(self) -> int:
        if self._count is None:
            with self._counting:  # models load side by side
                if self._count is None:
                    self._count = 0 if self.libcuda() is None else _ask("count_devices.py")
        return self._count

    def fault(self) -> str | None:
        # The model's framework may be the only user of CUDA here, so ask the library that it
        # loaded. On a thread with no context the answer is an error too, but not a sticky one.
        if self._fault is None and (libcuda := self.libcuda(os.RTLD_NOLOAD)) is not None:
            self._fault = STICKY.get(libcuda.cuStreamQuery(None))
        return self._fault

    def pci_addresses(self) -> list[int]:
        if not self._pci_addresses:
            with self._calling("list the GPUs") as runtime:
                names = [runtime.deviceGetPCIBusId(i) for i in range(runtime.getDeviceCount())]
            self._pci_addresses = list(map(_pci_address, names))
        return self._pci_addresses

    @contextmanager
    def on(self, device: int) -> Iterator[None]:
        # Going back by cudaSetDevice would give a thread that had no context one on GPU 0,
        # at hundreds of MiB, and would not restore a context of the caller's own making.
        with self._calling(f"select GPU {device}"):
            self._check(self._started.cuCtxPushCurrent_v2(self._primary_context(device)))
        try:
            yield
        finally:
            self._started.cuCtxPopCurrent_v2(ctypes.pointer(ctypes.c_void_p()))

    def malloc(self, device: int, size: int) -> int:
        with self.on(device), self._calling(f"allocate {size:,} bytes on GPU {device}") as runtime:
            return int(runtime.malloc(size))

    def free(self, device: int, address: int) -> None:
        with self.on(device), self._calling(f"free memory on GPU {device}") as runtime:
            runtime.free(address)

    def export(self, device: int, address: int) -> bytes:
        with self.on(device), self._calling(f"share memory on GPU {device}") as runtime:
            return bytes(runtime.ipcGetMemHandle(address))

    def probe(self, device: int, handle: bytes) -> None:
        with self._calling(f"name GPU {device}") as runtime:
            bus_id = runtime.deviceGetPCIBusId(device)
        if (status := self._open_elsewhere(bus_id, handle)) in NO_IPC:
            message = f"another process cannot open an IPC handle on GPU {device}: {NO_IPC[status]}"
            raise DeviceError.of(status, message)

    def open(self, device: int, handle: bytes) -> int:
        with self.on(device), self._calling(f"open an IPC handle on GPU {device}") as runtime:
            return int(runtime.ipcOpenMemHandle(handle))

    def close(self, device: int, address: int) -> None:
        with self.on(device), self._calling(f"close an IPC handle on GPU {device}") as runtime:
            runtime.ipcCloseMemHandle(address)

    def extent(self, device: int, address: int) -> int:
        base, size = ctypes.c_uint64(), ctypes.c_size_t()
        results = ctypes.pointer(base), ctypes.pointer(size)
        with self.on(device), self._calling(f"measure an allocation on GPU {device}"):
            self._check(self._started.cuMemGetAddressRange_v2(*results, ctypes.c_uint64(address)))
        return base.value + size.value - address

    def device_of(self, address: int) -> int:
        with self._calling(f"find the GPU that holds {address:#x}") as runtime:
            attributes = runtime.pointerGetAttributes(address)
        if attributes.type == _UNREGISTERED:
            raise DeviceError(f"no GPU holds the address {address:#x}", Code.INVALID_ARG)
        return int(attributes.device)

    def copy(self, device: int, target: int, source: int, size: int) -> None:
        with self.on(device), self._calling(f"copy {size:,} bytes on GPU {device}") as runtime:
            runtime.memcpy(target, source, size, runtime.memcpyDefault)

    def gather(
        self,
        device: int,
        target: int,
        source: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        item_size: int,
    ) -> None:
        cupy, dtype = self.cupy, f"u{item_size}"
        reaches = [(dim - 1) * stride for dim, stride in zip(shape, strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        span, size = sum(map(abs, reaches)) + item_size, math.prod(shape) * item_size
        with self.on(device), self._calling(f"copy a strided array on GPU {device}"):
            scattered = cupy.cuda.UnownedMemory(source - before, span, None, device)
            packed = cupy.cuda.UnownedMemory(target, size, None, device)
            cupy.copyto(
                cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(packed, 0)),
                cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(scattered, before), strides),
            )

    def synchronize(self, device: int) -> None:
        with self.on(device), self._calling(f"finish the work on GPU {device}") as runtime:
            runtime.deviceSynchronize()

    def _primary_context(self, device: int) -> ctypes.c_void_p:
        """The one that CuPy and the frameworks use. We keep it for the life of the process."""
        if device not in self._contexts:
            found, context = ctypes.c_int(), ctypes.c_void_p()
            self._check(self._started.cuDeviceGet(ctypes.pointer(found), device))
            self._check(self._started.cuDevicePrimaryCtxRetain(ctypes.pointer(context), found))
            self._contexts[device] = context
        return self._contexts[device]

    def _open_elsewhere(self, bus_id: str, handle: bytes) -> int:
        return _ask("probe.py", f"{bus_id}\n".encode() + handle)

    def _check(self, status: int) -> None:
        """Raise for libcuda what CuPy would. Both APIs number their errors alike."""
        if status:
            runtime = self.cupy.cuda.runtime
            raise runtime.CUDARuntimeError(status)

    @contextmanager
    def _calling(self, purpose: str) -> Iterator[Any]:
        runtime = self.cupy.cuda.runtime
        try:
            yield runtime
        except Exception as cause:  # CUDARuntimeError, or whatever compiling a kernel raises
            # From Python 3.12 on, this frame and `cause` form a cycle that pins callers' blocks.
            cause.__traceback__ = None
            status = getattr(cause, "status", 0)
            self._fault = self._fault or STICKY.get(status)
            advice = "; CUDA cannot recover until this process restarts" * (status in STICKY)
            raise DeviceError.of(status, f"cannot {purpose}: {cause}{advice}") from None


def _ask(script: str, question: bytes = b"") -> int:
    """The number that one of this package's scripts prints, or else 0."""
    command = [sys.executable, "-I", "-S", os.path.join(os.path.dirname(__file__), script)]
    try:
        run = subprocess.run(command, input=question, capture_output=True, timeout=_SCRIPT_SECONDS)
        return int(run.stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return 0


def _pci_address(bus_id: str) -> int:
    """From CUDA's `domain:bus:device.function`, in hexadecimal."""
    domain, bus, slot, function = (int(part, 16) for part in re.split("[:.]", bus_id))
    return (domain & 0xFFFF) << 16 | bus << 8 | slot << 3 | function
