"""The driver's ctypes calls, against a C library with libcuda's prototypes."""

import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

LIBRARY = """
    #include <string.h>
    #define WIDE 0x7f0000000000ULL  /* lost if it is passed as an int */
    typedef unsigned long long Address;
    typedef struct { char reserved[64]; } Handle;
    int started;
    void *current;

    int cuInit(unsigned flags) { started = 1; return flags; }
    int cuDeviceGetCount(int *count) { *count = 3; return started ? 0 : 3; }
    int cuStreamQuery(void *stream) { return started ? 710 : 3; }
    int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return started ? 0 : 3; }
    int cuDeviceGetUuid_v2(char *uuid, int device) {
        memset(uuid, 0, 16);
        uuid[0] = 0xf0;
        uuid[device == 3 ? 15 : 3] = device;  /* that of GPU 3 starts as that of GPU 0 does */
        return 0;
    }
    int cuPointerGetAttributes(unsigned count, int *attributes, void **data, Address address) {
        for (unsigned i = 0; i < count; i++) {
            if (attributes[i] == 2) *(unsigned *)data[i] = address == WIDE + 8 ? 2 : 0;
            else if (attributes[i] == 9) *(int *)data[i] = address == WIDE + 8 ? 1 : -2;
            else return 1;
        }
        return started ? 0 : 3;
    }
    int cuDevicePrimaryCtxRetain(void **context, int device) {
        *context = (void *)(WIDE + device);
        return 0;
    }
    int cuCtxPushCurrent_v2(void *context) { current = context; return 0; }
    int cuCtxPopCurrent_v2(void **context) { *context = current; current = 0; return 0; }
    int cuMemGetAddressRange_v2(Address *base, size_t *size, Address address) {
        *base = WIDE;
        *size = 1ULL << 33;
        return current == (void *)(WIDE + 2) && address == WIDE + 8 ? 0 : 1;
    }
    int cuIpcOpenMemHandle_v2(Address *address, Handle handle, unsigned flags) {
        if (current != (void *)(WIDE + 2) || flags != 1) return 1;
        return handle.reserved[63] ? 400 : 0;
    }
    int cuIpcCloseMemHandle(Address address) { return 0; }
"""
PRELUDE = """if True:
        import sys
        from types import SimpleNamespace as Names
        from pb_runtime.gpu.cuda import Cuda, DeviceError
        cuda = Cuda()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libcuda")
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(compiler, input=LIBRARY, text=True, check=True)
    return folder


@pytest.fixture
def printed_by(folder, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder), prepend=":")
    return lambda program: subprocess.check_output(
        [sys.executable, "-c", PRELUDE + program], text=True
    ).splitlines()


def test_gpus_are_counted_and_a_fault_is_found_without_cupy(printed_by):
    program = """
        print(cuda.fault(), cuda.count(), cuda.fault())
        cuda.libcuda().cuInit(0)
        print(cuda.fault(), "cupy" in sys.modules)
    """
    assert printed_by(program) == ["None 3 None", "cudaErrorAssert False"]


def test_contexts_addresses_and_handles_reach_libcuda_whole(printed_by):
    program = """
        cuda.cupy = Names(cuda=Names(runtime=None))
        print(cuda.extent(2, 0x7F00_0000_0008))
        good, bad = b"\\n" + bytes(63), bytes(63) + b"\\1"
        for device, handle in [(2, good), (3, bad), (2, bad)]:  # the probe cannot find GPU 3
            try:
                print(cuda.probe(device, handle))
            except DeviceError as error:
                print(error.status)
    """
    assert printed_by(program) == [str((1 << 33) - 8), "None", "None", "400"]


def test_a_gpu_is_found_by_its_uuid_and_by_an_address(printed_by):
    program = """
        for count in (4, 3):
            cuda.cupy = Names(cuda=Names(runtime=Names(getDeviceCount=lambda: count)))
            try:
                print(*map(hex, cuda.keys()), cuda.device_of(0x7F00_0000_0008))
                cuda.device_of(8)
            except DeviceError as error:
                print(error)
    """
    alike, found, nowhere = printed_by(program)
    assert "cannot be told apart" in alike
    assert (found, nowhere) == (
        "0xf0000000 0xf0000001 0xf0000002 1",
        "no GPU holds the address 0x8",
    )
