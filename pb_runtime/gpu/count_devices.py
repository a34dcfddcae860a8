"""A script that prints how many GPUs CUDA can see.

It has a process of its own, because one that has called cuInit cannot use CUDA after a fork.
"""

import ctypes

if __name__ == "__main__":
    cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    failed = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    print(0 if failed else count.value)
