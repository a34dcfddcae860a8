"""The part of CuPy that the ONNX backend uses, on the simulator. Its copies are pending kernels."""

import math
from types import SimpleNamespace

import numpy as np

from pb_runtime.gpu import driver

xp, Array = driver.current().framework, driver.current().torch.Tensor
runtime = xp._runtime
from_dlpack = xp.wrap


class Device:
    def __init__(self, id):
        self.id = id

    def use(self):
        runtime.setDevice(self.id)

    def synchronize(self):
        driver.current().synchronize(self.id)


cuda = SimpleNamespace(Device=Device)


def asarray(source):
    if isinstance(source, np.ndarray):
        return xp.array(source, runtime.getDevice())
    if isinstance(source, Array):
        return source if source.device == runtime.getDevice() else _copy(source)
    interface = source.__cuda_array_interface__
    if 0 in interface["shape"]:
        return asarray(np.empty(interface["shape"], interface["typestr"]))
    return xp.wrap_interface(source)


def concatenate(arrays):
    joined = asarray(np.concatenate([np.zeros(array.shape, array.dtype) for array in arrays]))
    return _fill(joined, arrays)


def _copy(array):
    return _fill(asarray(np.zeros(array.shape, array.dtype)), [array])


def _fill(target, arrays):
    parts = [(array.address, math.prod(array.shape) * array.dtype.itemsize) for array in arrays]
    start = target.address
    runtime.launch(start, lambda: runtime.write(start, b"".join(runtime.read(*p) for p in parts)))
    return target


Array.copy = _copy
Array.reshape = lambda array, shape: array._like(array._shadow().reshape(shape))
