"""A script that prints the UUID of each GPU that CUDA can see, in the order of their ordinals.

NVML ignores CUDA_VISIBLE_DEVICES and has an order of its own, so only CUDA can say which GPUs
are ours. It is asked in another process, because one that has called cuInit cannot fork.
"""

import ctypes
import sys
import uuid


def _check(status: int) -> None:
    if status:
        name = ctypes.c_char_p()
        cuda.cuGetErrorName(status, ctypes.byref(name))
        sys.exit(name.value.decode() if name.value else f"CUDA error {status}")


if __name__ == "__main__":
    cuda, count, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    _check(cuda.cuInit(0))
    _check(cuda.cuDeviceGetCount(ctypes.byref(count)))
    for ordinal in range(count.value):
        found = ctypes.create_string_buffer(16)
        _check(cuda.cuDeviceGet(ctypes.byref(device), ordinal))
        _check(cuda.cuDeviceGetUuid_v2(found, device))  # a MIG instance's own, and not its card's
        print(uuid.UUID(bytes=found.raw))
