"""The driver of every process in these tests: the product's own, with calls that can fail.

Under it is the simulator, or with PB_TEST_GPU=real, CuPy. Tests and models find
their arrays in its `framework`.
"""

import fcntl
import gc
import json
import os
import runpy
import threading
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from pb_runtime.gpu.cuda import Cuda

simulator = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("simulator.py"))))


planning = threading.RLock()


@contextmanager
def fault_plan():
    """The `fault` file, as a dict to change. A finalizer run meanwhile would wait for its lock."""
    with planning, ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        file = stack.enter_context(open(os.environ["PB_TEST_GPU_STATE"] + "/fault", "rb+", 0))
        fcntl.flock(file, fcntl.LOCK_EX)
        plan = json.loads(file.read())
        try:
            yield plan
        finally:
            os.pwrite(file.fileno(), json.dumps(plan).encode().ljust(256), 0)


def planned_status(name, side=None):
    """What the `fault` file has this call fail with, or 0. All processes share its countdown."""
    with fault_plan() as plan:
        side = side or ("host" if plan.get("host") == os.getpid() else "stub")
        if plan and plan["call"] in (name, None) and plan["side"] in (side, None):
            plan["skip"] -= 1
            if -plan["times"] <= plan["skip"] < 0:
                plan["failed"] = f"{side} {name}"
                return plan["status"]
    return 0


def fail_if_planned(name):
    if status := planned_status(name):
        raise simulator.CUDARuntimeError(status)


class Failing:
    """CuPy's runtime, whose calls raise, or libcuda, whose calls return a status."""

    # These only undo a call that worked, or report on others.
    INFALLIBLE = ("CUDARuntimeError", "cuCtxPopCurrent_v2", "cuStreamQuery")

    def __init__(self, library):
        self._library = library

    def __getattr__(self, name):
        found = getattr(self._library, name)
        is_call = callable(found) and name not in self.INFALLIBLE
        return partial(self._call, name, found) if is_call else found

    def _call(self, name, function, *arguments):
        if name.startswith("cu"):
            return planned_status(name) or function(*arguments)
        fail_if_planned(name)
        return function(*arguments)


class Simulated(Cuda):
    def __init__(self):
        super().__init__()
        self._runtime = simulator.Runtime()
        self.cupy = SimpleNamespace(cuda=SimpleNamespace(runtime=Failing(self._runtime)))
        self.framework = simulator.Framework(self._runtime)

    @property
    def torch(self):
        return SimpleNamespace(Tensor=simulator.Array, cuda=simulator.TorchCuda(self._runtime))

    def libcuda(self, mode=0):
        return Failing(self._runtime)

    def count(self):
        return self._runtime.getDeviceCount()

    def gather(self, device, *arguments):
        with self.on(device), self._calling("copy a strided array"):
            fail_if_planned("gather")
            self.framework.gather(*arguments)

    def _open_elsewhere(self, uuid, handle):
        return planned_status("ipcOpenMemHandle", "probe")


class Real(Cuda):
    def libcuda(self, mode=os.RTLD_LOCAL):
        return (library := super().libcuda(mode)) and Failing(library)

    def gather(self, *arguments):
        with self._calling("copy a strided array"):
            fail_if_planned("gather")
        super().gather(*arguments)

    def _open_elsewhere(self, *arguments):
        return planned_status("ipcOpenMemHandle", "probe") or super()._open_elsewhere(*arguments)

    @cached_property
    def cupy(self):
        import cupy

        cuda = SimpleNamespace(**vars(cupy.cuda) | {"runtime": Failing(cupy.cuda.runtime)})
        return SimpleNamespace(**vars(cupy) | {"cuda": cuda})

    @cached_property
    def framework(self):
        import cupy

        return CuPy(cupy)


class CuPy:
    """The simulator's `Framework`, for real. Kernels go on a stream that copies do not wait for."""

    def __init__(self, cupy):
        self._cupy = cupy
        self._streams = {}

    def array(self, values, device=0):
        with self._cupy.cuda.Device(device), self._stream(device):
            return self._cupy.array(np.asarray(values))

    def wrap(self, source, **options):
        return self._cupy.from_dlpack(source, **options)

    def wrap_interface(self, source):
        return self._cupy.asarray(source)

    def put(self, array, values):
        with array.device, self._stream(array.device.id):
            array[...] = self._cupy.array(np.asarray(values, array.dtype))

    def add(self, array, number):
        with array.device, self._stream(array.device.id):
            array += array.dtype.type(number)

    def get(self, array):
        array.device.synchronize()
        return array.get()

    def break_context(self, array):
        source = 'extern "C" __global__ void fault() { *(volatile int *)8 = 1; }'
        with array.device:
            self._cupy.RawKernel(source, "fault")((1,), (1,), ())

    def _stream(self, device):
        if device not in self._streams:
            self._streams[device] = self._cupy.cuda.Stream(non_blocking=True)
        return self._streams[device]


Driver = Real if os.environ.get("PB_TEST_GPU") == "real" else Simulated
Driver.fault_plan = staticmethod(fault_plan)
