"""Two GPUs in software, behind the names of `cupy.cuda.runtime`, and no kinder than CUDA.

- Device addresses are mapped with no access, so a CPU that touches one dies.
- Work runs only at a synchronize. Kernels are on a stream that copies do not wait for,
  and copies go first.
- A handle names a whole allocation, does not open in its exporter, and dies with it.
  Opened twice, it has one mapping and a count.
- Each thread has a stack of contexts. Selecting a device gives it one, and so does a call of
  the runtime API on a thread that has none.
- The two are MIG instances of one card, so only their UUIDs tell them apart.
- What CUDA leaves undefined is written to the `violations` file, which every test checks.
"""

import ctypes
import fcntl
import math
import mmap
import os
import struct
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from pb_runtime import linux

CAPACITY = 1 << 30
UUIDS = (bytes.fromhex("f00d0001" + "ab" * 12), bytes.fromhex("000d0002" + "ab" * 12))
HANDLE = struct.Struct("<iiqqi36x")  # pid, descriptor, inode, size, GPU
NAMES = {
    1: "cudaErrorInvalidValue",
    2: "cudaErrorMemoryAllocation",
    101: "cudaErrorInvalidDevice",
    201: "cudaErrorDeviceUninitialized",
    400: "cudaErrorInvalidResourceHandle",
    700: "cudaErrorIllegalAddress",
    801: "cudaErrorNotSupported",
    999: "cudaErrorUnknown",
}

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(NAMES[status])
        self.status = status


def violation(text):
    with Path(os.environ["PB_TEST_GPU_STATE"], "violations").open("a") as file:
        print(text, file=file)


class Memory:
    def __init__(self, fd, size, device, foreign):
        self.fd, self.size, self.device, self.foreign = fd, size, device, foreign
        self.opens = 1
        # Never unmapped, so a stale address is never valid again.
        self.base = libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)


class Runtime:
    memcpyDefault = 4
    CUDARuntimeError = CUDARuntimeError

    def __init__(self):
        self.broken = 0
        self.primary = set()  # the devices on which this process has a context
        self._memories = {}
        self._ever = []
        self._copies, self._kernels = [], []  # each is (device, the memories it uses, function)
        self._thread = threading.local()
        self._lock = threading.RLock()
        self._pid = 0

    def getDeviceCount(self):
        return len(self._visible())

    def getDevice(self):
        return self._contexts()[-1] - 1 if self._contexts() else 0

    def setDevice(self, device):
        if not 0 <= device < self.getDeviceCount():
            raise CUDARuntimeError(101)
        self._contexts()[-1:] = [device + 1]
        self.primary.add(device)

    def malloc(self, size):
        self._check()
        if size > CAPACITY:
            raise CUDARuntimeError(2)
        fd = linux.memfd_create("simulated-gpu")
        os.ftruncate(fd, size)
        return self._add(Memory(fd, size, self.getDevice(), foreign=False))

    def free(self, ptr):
        memory = self._remove(ptr, foreign=False)
        try:
            fcntl.flock(memory.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            violation("an allocation was freed while another process had it open")
        os.ftruncate(memory.fd, 0)
        os.close(memory.fd)

    def ipcGetMemHandle(self, devPtr):
        self._check()
        memory = self._memories.get(devPtr)
        if memory is None or memory.foreign:
            raise CUDARuntimeError(1)
        inode, gpu = os.fstat(memory.fd).st_ino, self._visible()[memory.device]
        return HANDLE.pack(os.getpid(), memory.fd, inode, memory.size, gpu)

    def ipcOpenMemHandle(self, handle):
        self._check()
        pid, number, inode, size, gpu = HANDLE.unpack(handle)
        if pid == os.getpid():
            raise CUDARuntimeError(201)
        path = f"/proc/{pid}/fd/{number}"
        try:
            if os.stat(path).st_ino != inode or gpu != self._visible()[self.getDevice()]:
                raise CUDARuntimeError(400)
            fd = os.open(path, os.O_RDWR)
        except OSError:
            raise CUDARuntimeError(400) from None
        for memory in list(self._memories.values()):
            if memory.foreign and os.path.sameopenfile(memory.fd, fd):
                os.close(fd)
                memory.opens += 1
                return memory.base
        fcntl.flock(fd, fcntl.LOCK_SH)
        return self._add(Memory(fd, size, self.getDevice(), foreign=True))

    def ipcCloseMemHandle(self, devPtr):
        if (memory := self._memories.get(devPtr)) and memory.opens > 1:
            memory.opens -= 1
        else:
            os.close(self._remove(devPtr, foreign=True).fd)

    def memcpy(self, dst, src, size, kind):
        self._check()
        target, source = self._find(dst, size), self._find(src, size)
        device = self.getDevice()
        if target is None:  # only a copy to the CPU blocks, and only for its own stream
            self._run(self._copies, device)
            ctypes.memmove(dst, self.read(src, size), size)
        elif source is None:
            data = self.read(src, size)
            self._copies.append((device, [target], lambda: self.write(dst, data)))
        else:
            work = (device, [target, source], lambda: self.write(dst, self.read(src, size)))
            self._copies.append(work)

    def deviceSynchronize(self):
        self._run(self._copies, self.getDevice())
        self._run(self._kernels, self.getDevice())
        self._check()

    # libcuda.

    def cuInit(self, flags):
        return 0

    def cuDeviceGet(self, found, ordinal):
        found.contents.value = ordinal
        return 0 if 0 <= ordinal < self.getDeviceCount() else 101

    def cuDeviceGetUuid_v2(self, uuid, device):
        uuid.raw = UUIDS[self._visible()[device.value]]
        return 0

    def cuDevicePrimaryCtxRetain(self, context, device):
        context.contents.value = device.value + 1
        self.primary.add(device.value)
        return 0

    def cuDevicePrimaryCtxGetState(self, device, flags, active):
        active.contents.value = device in self.primary
        return 0

    def cuPointerGetAttributes(self, count, attributes, data, address):
        memory = self._find(address.value)
        known = {2: 2, 9: memory.device} if memory else {2: 0, 9: -2}
        for index in range(count):
            ctypes.c_int.from_address(data[index]).value = known[attributes[index]]
        return 0

    def cuCtxGetCurrent(self, context):
        context.contents.value = self._contexts()[-1] if self._contexts() else None
        return 0

    def cuCtxPushCurrent_v2(self, context):
        self._contexts().append(context.value)
        return 0

    def cuCtxPopCurrent_v2(self, context):
        context.contents.value = self._contexts().pop()
        return 0

    def cuStreamQuery(self, stream):
        return self.broken

    def cuMemGetAddressRange_v2(self, base, size, address):
        memory = self._find(address.value)
        base.contents.value, size.contents.value = memory.base, memory.size
        return 0

    # For the framework.

    def launch(self, address, kernel):
        memory = self._find(address)
        self._kernels.append((memory.device, [memory], kernel))

    def read(self, address, size):
        memory = self._find(address, size)
        if memory is None:
            return ctypes.string_at(address, size)
        data = os.pread(memory.fd, size, address - memory.base)
        if len(data) < size:
            violation("memory was read after its exporter had freed it")
        return data

    def write(self, address, data):
        memory = self._find(address, len(data))
        os.pwrite(memory.fd, data, address - memory.base)

    def _contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    def _visible(self):
        if not self._pid:
            self._pid = os.getpid()
            self._gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
        return [int(gpu) for gpu in self._gpus.split(",") if gpu]

    def _check(self):
        if self.broken or self._pid not in (0, os.getpid()):  # CUDA does not survive a fork
            raise CUDARuntimeError(self.broken or 201)
        if not self._contexts():
            self.setDevice(0)

    def _add(self, memory):
        self._memories[memory.base] = memory
        self._ever.append(range(memory.base, memory.base + memory.size))
        return memory.base

    def _remove(self, address, foreign):
        self._check()
        memory = self._memories.get(address)
        if memory is None or memory.foreign != foreign:
            violation("something was freed or closed that was not allocated or opened")
            raise CUDARuntimeError(1)
        for queue in (self._copies, self._kernels):  # CUDA waits for these here
            self._run(queue, memory.device, only=memory)
        return self._memories.pop(address)

    def _find(self, address, size=1):
        for memory in list(self._memories.values()):
            if memory.base <= address < memory.base + memory.size:
                if address + size > memory.base + memory.size:
                    violation("an access ran past the end of its allocation")
                    raise CUDARuntimeError(1)
                return memory
        if any(address in addresses for addresses in self._ever):
            violation("memory was used after it had been freed or closed")
            raise CUDARuntimeError(1)
        return None

    def _run(self, queue, device, only=None):
        with self._lock:
            for work in list(queue):
                if work[0] == device and (only is None or only in work[1]) and work in queue:
                    queue.remove(work)
                    work[2]()


class ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.PYFUNCTYPE(None, ctypes.c_void_p)),
    )


def python_api(name, result):
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))


get_pointer = python_api("PyCapsule_GetPointer", ctypes.c_void_p)
set_name = python_api("PyCapsule_SetName", ctypes.c_int)
USED = ctypes.c_char_p(b"used_dltensor")


class OnDelete:
    def __init__(self, action):
        self._action = action

    def __del__(self):
        self._action()


class TorchCuda:
    """`torch.cuda`. On the way back to a device that has no context it makes none, and only
    remembers the number. From then on its current device is not CUDA's.
    """

    _thread = threading.local()

    def __init__(self, runtime):
        self._runtime = runtime

    def current_device(self):
        return vars(self._thread).get("remembered", self._runtime.getDevice())

    @contextmanager
    def device(self, device):
        previous = self.current_device()
        vars(self._thread).pop("remembered", None)
        self._runtime.setDevice(device)
        try:
            yield
        finally:
            if previous in self._runtime.primary:
                self._runtime.setDevice(previous)
            else:
                self._thread.remembered = previous


class Array:
    """A framework's array. It exports only from its library's current device, as PyTorch's does,
    and with no stream, as TensorFlow's does.
    """

    def __init__(self, runtime, address, device, shape, dtype, owner, strides=None):
        self.runtime, self.address, self.device = runtime, address, device
        self.shape, self.dtype, self.owner = shape, np.dtype(dtype), owner
        size = self.dtype.itemsize
        self.strides = strides or tuple(math.prod(shape[i + 1 :]) * size for i in range(len(shape)))

    def _where(self, typestr=None):
        interface = {"version": 3, "data": (self.address, False), "shape": self.shape}
        return interface | {"typestr": typestr or self.dtype.str, "strides": self.strides}

    __cuda_array_interface__ = property(_where)

    def _shadow(self, typestr=None):
        """NumPy does the arithmetic of strides, on an array that must never be read."""
        return np.asarray(SimpleNamespace(__array_interface__=self._where(typestr), owner=self))

    def _like(self, shadow):
        where = (shadow.ctypes.data, self.device, shadow.shape)
        return Array(self.runtime, *where, self.dtype, self.owner, shadow.strides)

    def __getitem__(self, index):
        return self._like(self._shadow()[index])

    @property
    def T(self):
        return self._like(self._shadow().T)

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, stream=None):
        if stream is not None:
            raise RuntimeError("this framework takes no stream")
        if TorchCuda(self.runtime).current_device() != self.device:
            raise BufferError("cannot export from a device that is not the current one")
        is_bfloat = self.dtype.name == "bfloat16"
        capsule = self._shadow("<u2" if is_bfloat else None).__dlpack__()
        tensor = ManagedTensor.from_address(get_pointer(capsule, b"dltensor"))
        tensor.device_type, tensor.device_id = 2, self.device
        tensor.code = 4 if is_bfloat else tensor.code
        return capsule


class Framework:
    """What the tests need of CuPy. No method waits for the device, except `get`."""

    def __init__(self, runtime):
        self._runtime = runtime

    def array(self, values, device=0):
        runtime, values = self._runtime, np.array(values, order="C")
        base = self._on(device, runtime.malloc, values.nbytes + 1024)
        owner = OnDelete(lambda: runtime.launch(base, lambda: runtime.free(base)))
        array = Array(runtime, base + 512, device, values.shape, values.dtype, owner)  # as a pool's
        self.put(array, values)
        return array

    def wrap(self, source, **options):
        if hasattr(source, "__dlpack__"):
            assert source.__dlpack_device__()[0] == 2
            source = source.__dlpack__(stream=1, max_version=(1, 0), **options)
        pointer = get_pointer(source, b"dltensor")
        set_name(source, USED)
        tensor = ManagedTensor.from_address(pointer)
        assert (tensor.device_type, tensor.lanes, tensor.byte_offset) == (2, 1, 0)
        kind = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}[tensor.code]
        dtype = {"bool": bool, "bfloat": ml_dtypes.bfloat16}.get(kind, f"{kind}{tensor.bits}")
        where = (tensor.data, tensor.device_id, tuple(tensor.shape[: tensor.ndim]))
        return Array(self._runtime, *where, dtype, OnDelete(lambda: tensor.deleter(pointer)))

    def wrap_interface(self, source):
        interface = source.__cuda_array_interface__
        address = interface["data"][0]
        where = (address, self._runtime._find(address).device, interface["shape"])
        return Array(self._runtime, *where, interface["typestr"], source)

    def put(self, array, values):
        runtime, address = self._runtime, array.address
        data = np.asarray(values, array.dtype).tobytes()
        runtime.launch(address, lambda: runtime.write(address, data))

    def add(self, array, number):
        """In place."""
        runtime, address, dtype = self._runtime, array.address, array.dtype
        size = math.prod(array.shape) * dtype.itemsize

        def kernel():
            values = np.frombuffer(runtime.read(address, size), dtype) + dtype.type(number)
            runtime.write(address, values.tobytes())

        runtime.launch(address, kernel)

    def get(self, array):
        self._on(array.device, self._runtime.deviceSynchronize)
        size = math.prod(array.shape) * array.dtype.itemsize
        data = self._runtime.read(array.address, size) if size else b""
        return np.frombuffer(data, array.dtype).reshape(array.shape)

    def break_context(self, array):
        """Start a kernel that reads an illegal address."""
        self._runtime.launch(array.address, lambda: setattr(self._runtime, "broken", 700))

    def gather(self, target, source, shape, strides, item_size):
        runtime = self._runtime
        offsets = [sum(i * s for i, s in zip(at, strides, strict=True)) for at in np.ndindex(shape)]

        def kernel():
            runtime.write(target, b"".join(runtime.read(source + at, item_size) for at in offsets))

        runtime.launch(target, kernel)

    def _on(self, device, function, *arguments):
        with TorchCuda(self._runtime).device(device):
            return function(*arguments)
