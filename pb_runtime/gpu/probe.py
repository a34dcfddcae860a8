"""A script that opens an IPC handle as a stub would, and prints CUDA's status.

A handle does not open in its exporter, so only another process can tell whether IPC works.
It reads a GPU's UUID and the handle, and prints nothing if it cannot get as far as trying.
"""

import ctypes
import sys

_LAZY_ENABLE_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


def _find(uuid: bytes) -> ctypes.c_int | None:
    count, device, found = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    cuda.cuDeviceGetCount(ctypes.byref(count))
    for ordinal in range(count.value):
        cuda.cuDeviceGet(ctypes.byref(device), ordinal)
        if not cuda.cuDeviceGetUuid_v2(found, device) and found.raw == uuid:
            return device
    return None


if __name__ == "__main__":
    uuid, raw = sys.stdin.buffer.read(16), sys.stdin.buffer.read()
    cuda = ctypes.CDLL("libcuda.so.1")
    context, address = ctypes.c_void_p(), ctypes.c_uint64()
    if not (
        cuda.cuInit(0)
        or (device := _find(uuid)) is None
        or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        or cuda.cuCtxPushCurrent_v2(context)
    ):
        handle = _Handle.from_buffer_copy(raw)
        status = cuda.cuIpcOpenMemHandle_v2(ctypes.byref(address), handle, _LAZY_ENABLE_PEER_ACCESS)
        if not status:
            cuda.cuIpcCloseMemHandle(address)
        print(status)
