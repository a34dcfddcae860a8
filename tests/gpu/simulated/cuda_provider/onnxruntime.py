"""The real onnxruntime, with GPU providers that compute on the CPU.

Bound device memory is read without waiting for anybody's kernels, as a stream of its own would
read it. Each session's providers and each bound run go to the file `PB_TEST_ONNX_LOG`.
"""

import json
import os
import sys

import numpy as np

from pb_runtime.gpu import driver

sys.path.remove(os.path.dirname(__file__))
del sys.modules["onnxruntime"]
import onnxruntime as real  # noqa: E402

CUDA, TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"
Session = real.InferenceSession
preloads = []


def note(**facts):
    with open(os.environ["PB_TEST_ONNX_LOG"], "a") as file:
        print(json.dumps(facts), file=file)


class InferenceSession(Session):
    def __init__(self, path, options, providers, **more):
        self._given = dict(providers[:-1])
        tensorrt = os.environ.get("PB_TEST_TENSORRT")
        if TENSORRT in self._given and tensorrt == "raises":
            raise RuntimeError("Please install TensorRT libraries")
        if tensorrt == "does not start":
            self._given.pop(TENSORRT, None)
        if self._given and not preloads:
            raise RuntimeError("libcublasLt.so.13: cannot open shared object file")
        if "nonsense" in self._given.get(CUDA, {}):
            raise RuntimeError('Unknown provider option: "nonsense"')
        super().__init__(path, options, providers[-1:], **more)
        note(providers=self._given)

    def get_providers(self):
        return [*self._given, *super().get_providers()]

    def io_binding(self):
        return Binding(super().io_binding(), int(self._given[CUDA]["device_id"]))

    def run_with_iobinding(self, binding, options):
        note(bound=binding.shapes)
        super().run_with_iobinding(binding.real, options)


class Binding:
    def __init__(self, real, gpu):
        self.real, self._gpu, self.shapes = real, gpu, {}
        self.bind_cpu_input = real.bind_cpu_input
        self.synchronize_outputs = real.synchronize_outputs

    def bind_input(self, name, kind, gpu, dtype, shape, address):
        assert (kind, gpu, driver.current().device_of(address)) == ("cuda", self._gpu, self._gpu)
        assert address % 256 == 0
        array = np.empty(shape, dtype)
        driver.current().copy(gpu, array.ctypes.data, address, array.nbytes)
        self.shapes[name] = list(shape)
        self.real.bind_input(name, "cpu", 0, dtype, shape, array.ctypes.data)
        vars(self).setdefault("arrays", []).append(array)

    def bind_output(self, name, kind, gpu):
        assert (kind, gpu) == ("cuda", self._gpu)
        self.real.bind_output(name)

    def get_outputs(self):
        return [Value(value, self._gpu) for value in self.real.get_outputs()]


class Value:
    def __init__(self, value, gpu):
        array = value.numpy()
        self._memory, self._is_empty = driver.Allocation(gpu, array.nbytes), not array.size
        if array.size:
            driver.current().copy(gpu, self._memory.address, array.ctypes.data, array.nbytes)
            driver.current().synchronize(gpu)
        self.shape, self.data_type = value.shape, value.data_type

    def device_name(self):
        return "cuda"

    def data_ptr(self):
        return 0 if self._is_empty else self._memory.address


available = [CUDA] if os.environ.get("PB_TEST_TENSORRT") == "absent" else [TENSORRT, CUDA]
real.InferenceSession = InferenceSession
real.get_available_providers = lambda: [*available, "CPUExecutionProvider"]
real.preload_dlls = lambda: preloads.append(True)
