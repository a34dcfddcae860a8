"""The driver for real GPUs. This is the only file that imports CuPy, and it does so on first use.

Memory comes from plain cudaMalloc and never from CuPy's pool, because an IPC
handle names a whole allocation. What CuPy does not wrap, or what must work
without it, goes to libcuda by ctypes.
"""

from __future__ import annotations

import ctypes
import math
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

from pb_runtime.errors import Code
from pb_runtime.gpu.elsewhere import try_opening, visible_uuids
from pb_runtime.gpu.errors import NO_IPC, DeviceError

_MEMORY_TYPE, _DEVICE_ORDINAL = 2, 9  # each is a CUpointer_attribute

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
        self._keys: list[int] = []
        self._contexts: dict[int, ctypes.c_void_p] = {}

    @cached_property
    def cupy(self) -> Any:
        try:
            import cupy
        except ImportError as error:
            raise DeviceError(
                f"device tensors need CuPy, which {sys.executable} cannot import ({error});"
                " install pb-runtime[gpu] for CUDA 12, or pb-runtime[gpu-cuda13]",
                Code.UNSUPPORTED,
            ) from None
        return cupy

    @property
    def torch(self) -> Any:
        """PyTorch, if something else has imported it."""
        return sys.modules.get("torch")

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
                    try:
                        self._count = 0 if self.libcuda() is None else len(visible_uuids())
                    except DeviceError:
                        self._count = 0
        return self._count

    def fault(self) -> str | None:
        # The model's framework may be the only user of CUDA here, so ask the library that it
        # loaded. On a thread with no context the answer is an error too, but not a sticky one.
        if self._fault is None and (libcuda := self.libcuda(os.RTLD_NOLOAD)) is not None:
            self._fault = STICKY.get(libcuda.cuStreamQuery(None))
        return self._fault

    def keys(self) -> list[int]:
        if not self._keys:
            with self._calling("list the GPUs") as runtime:
                uuids = list(map(self._uuid, range(runtime.getDeviceCount())))
            keys = [int.from_bytes(uuid[:4], "big") for uuid in uuids]
            if len(set(keys)) < len(keys):
                raise DeviceError(
                    "the UUIDs of two GPUs start with the same eight digits, so they cannot be"
                    " told apart; hide one of them with CUDA_VISIBLE_DEVICES",
                    Code.UNSUPPORTED,
                )
            self._keys = keys
        return self._keys

    @contextmanager
    def exporting(self, array: object, device: int) -> Iterator[None]:
        # PyTorch exports only from its current device. While that one has no context, PyTorch
        # keeps its number to itself, and does not see which context we have made current.
        is_torch = isinstance(array, getattr(self.torch, "Tensor", ()))
        with self.torch.cuda.device(device) if is_torch else nullcontext(), self.on(device):
            yield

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
        with self._calling(f"name GPU {device}"):
            uuid = self._uuid(device)
        if (status := self._open_elsewhere(uuid, handle)) in NO_IPC:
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
        # We cannot select a context before we know the GPU, and libcuda's own call needs none.
        kind, device = ctypes.c_uint(), ctypes.c_int()
        asked = (ctypes.c_int * 2)(_MEMORY_TYPE, _DEVICE_ORDINAL)
        answers = (ctypes.c_void_p * 2)(ctypes.addressof(kind), ctypes.addressof(device))
        with self._calling(f"find the GPU that holds {address:#x}"):
            pointer = ctypes.c_uint64(address)
            self._check(self._started.cuPointerGetAttributes(2, asked, answers, pointer))
        if not kind.value:
            raise DeviceError(f"no GPU holds the address {address:#x}", Code.INVALID_ARG)
        return device.value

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
        if device == 0:
            # CuPy binds a context once for each thread, and has just taken ours for that. Any
            # runtime call binds one, or the caller's next kernel on this GPU would have none.
            with self._calling("give this thread its context") as runtime:
                runtime.memGetInfo()

    def synchronize(self, device: int) -> None:
        with self.on(device), self._calling(f"finish the work on GPU {device}") as runtime:
            runtime.deviceSynchronize()

    def _primary_context(self, device: int) -> ctypes.c_void_p:
        """The one that CuPy and the frameworks use. We keep it for the life of the process."""
        if device not in self._contexts:
            found, context = self._find(device), ctypes.c_void_p()
            self._check(self._started.cuDevicePrimaryCtxRetain(ctypes.pointer(context), found))
            self._contexts[device] = context
        return self._contexts[device]

    def _uuid(self, device: int) -> bytes:
        """A MIG instance's own. The first version of the call gives its card's."""
        uuid = ctypes.create_string_buffer(16)
        self._check(self._started.cuDeviceGetUuid_v2(uuid, self._find(device)))
        return uuid.raw

    def _find(self, device: int) -> ctypes.c_int:
        """Its CUdevice."""
        found = ctypes.c_int()
        self._check(self._started.cuDeviceGet(ctypes.pointer(found), device))
        return found

    def _open_elsewhere(self, uuid: bytes, handle: bytes) -> int:
        return try_opening(uuid, handle)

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
