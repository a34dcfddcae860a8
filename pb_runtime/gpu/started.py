"""Whether anything in this process has started CUDA. Asking does not start it."""

from __future__ import annotations

import ctypes
import os


def has_started_cuda() -> bool:
    try:
        libcuda = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    status: int = libcuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    return status == 0
