"""A machine with GPUs, as C libraries with the prototypes of libcuda and libnvidia-ml.

The real nvidia-ml-py calls them. NVML has cards 0 and 1, and a third whose MIG instance is 2.
CUDA sees those in CUDA_VISIBLE_DEVICES. Files in a folder say what each call answers.
"""

import os
import shutil
import subprocess

import pytest

UUIDS = [
    f"{kind}-{2 * digit * 4}-{digit * 4}-{digit * 4}-{digit * 4}-{digit * 12}"
    for kind, digit in (("GPU", "a"), ("GPU", "b"), ("MIG", "c"))
]

CUDA = r"""
#include <stdlib.h>
#include <string.h>
static int started;
static const char *visible(void) { return getenv("CUDA_VISIBLE_DEVICES") ?: "0,1"; }
int cuInit(unsigned flags) {
    if (getenv("FAKE_CUDA_STATUS")) return atoi(getenv("FAKE_CUDA_STATUS"));
    return (started = *visible()) ? 0 : 100;
}
int cuGetErrorName(int status, const char **name) {
    *name = status == 100 ? "CUDA_ERROR_NO_DEVICE" : "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH";
    return 0;
}
int cuDeviceGetCount(int *count) { *count = (strlen(visible()) + 1) / 2; return started ? 0 : 3; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return started ? 0 : 3; }
int cuDeviceGetUuid_v2(char *uuid, int device) {
    memset(uuid, 0xAA + 0x11 * (visible()[2 * device] - '0'), 16);
    return 0;
}
int cuDriverGetVersion(int *version) {
    *version = atoi(getenv("FAKE_CUDA_VERSION") ?: "12080");
    return 0;
}
int cuStreamQuery(void *stream) { return 3; }
"""

NVML = r"""
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
typedef unsigned long long Big;
typedef struct { int number; const char *uuid; } *Device;
typedef struct { unsigned pid; Big used; unsigned gpu_instance, compute_instance; } Process;
enum { MIG = 2, MIGS_CARD = 3, INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7 };
static typeof(*(Device)0) devices[] = {{0, "UUID0"}, {1, "UUID1"}, {2, "UUID2"}, {3, ""}};
static int started;

static FILE *file(const char *name, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAKE_NVML"), name);
    return fopen(path, mode);
}
static Big number(const char *name) {
    Big value = 0;
    FILE *found = file(name, "r");
    if (found) { fscanf(found, "%llu", &value); fclose(found); }
    return value;
}
static int status(const char *call) {
    FILE *calls = file("calls", "a");
    fprintf(calls, "%s %s\n", call, syscall(SYS_gettid) == getpid() ? "main" : "other");
    fclose(calls);
    while (number("hangs")) usleep(10000);
    return started ? number(call) : 1;
}
#define BEGIN int failed = status(__func__); if (failed) return failed;

int nvmlInitWithFlags(unsigned flags) { started = 1; BEGIN return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, Device *device) {
    BEGIN
    for (int i = 0; i <= MIG; i++)
        if (!strcmp(uuid, devices[i].uuid)) { *device = &devices[i]; return 0; }
    return NOT_FOUND;
}
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Device device, Device *card) {
    BEGIN
    if (device->number != MIG) return INVALID;
    *card = &devices[MIGS_CARD];
    return 0;
}
int nvmlDeviceGetName(Device device, char *name, unsigned size) {
    BEGIN snprintf(name, size, "Fake [bold]%d", device->number); return 0;
}
int nvmlDeviceGetUtilizationRates(Device device, unsigned *rates) {
    BEGIN
    if (device->number >= MIG) return NOT_SUPPORTED;
    rates[0] = 25 + 50 * device->number, rates[1] = 99;
    return 0;
}
int nvmlDeviceGetMemoryInfo(Device device, Big *memory) {
    BEGIN memory[0] = 80ULL << 30, memory[1] = 73ULL << 30, memory[2] = 7ULL << 30; return 0;
}
int nvmlDeviceGetMemoryInfo_v2(Device device, Big *memory) {
    BEGIN
    if (*(unsigned *)memory != (40 | 2 << 24)) return 25;
    if (device->number == MIGS_CARD) return 4;
    memory[1] = (device->number == MIG ? 10ULL : 80ULL) << 30;
    memory[2] = 1ULL << 30, memory[4] = 6ULL << 30, memory[3] = memory[1] - (7ULL << 30);
    return 0;
}
int nvmlDeviceGetPowerUsage(Device device, unsigned *milliwatts) {
    BEGIN *milliwatts = 70500 + 1000 * device->number; return device->number == MIG ? INVALID : 0;
}
int nvmlDeviceGetPowerManagementLimit(Device device, unsigned *milliwatts) {
    BEGIN *milliwatts = 700000; return device->number == MIG ? INVALID : 0;
}
int nvmlDeviceGetTotalEnergyConsumption(Device device, Big *millijoules) {
    BEGIN *millijoules = number("millijoules"); return device->number == MIG ? INVALID : 0;
}
static int list(const char *name, Device device, unsigned *count, Process *processes) {
    FILE *found = file(name, "r");
    unsigned room = *count;
    Process each = {0};
    *count = 0;
    for (int gpu; found && fscanf(found, "%d %u %llu", &gpu, &each.pid, &each.used) == 3;)
        if (gpu == device->number && ++*count <= room) processes[*count - 1] = each;
    if (found) fclose(found);
    return *count > room ? TOO_SMALL : 0;
}
int nvmlDeviceGetComputeRunningProcesses_v3(Device device, unsigned *count, Process *processes) {
    BEGIN return list("processes", device, count, processes);
}
int nvmlDeviceGetMPSComputeRunningProcesses_v3(Device device, unsigned *count, Process *processes) {
    BEGIN return list("mps_processes", device, count, processes);
}
"""


class FakeGpus:
    """`environment` is for a process that is to see them."""

    def __init__(self, folder):
        if not shutil.which("cc"):
            pytest.skip("needs a C compiler")
        nvml = NVML
        for number, uuid in enumerate(UUIDS):
            nvml = nvml.replace(f"UUID{number}", uuid)
        for name, source in (("libcuda.so.1", CUDA), ("libnvidia-ml.so.1", nvml)):
            compiler = ["cc", "-w", "-shared", "-fPIC", "-xc", "-", "-o", folder / name]
            subprocess.run(compiler, input=source, text=True, check=True)
        self._state = folder / "state"
        self._state.mkdir()
        path = ":".join(filter(None, (str(folder), os.environ.get("LD_LIBRARY_PATH"))))
        self.environment = os.environ | {"LD_LIBRARY_PATH": path, "FAKE_NVML": str(self._state)}
        for name in ("CUDA_VISIBLE_DEVICES", "_PB_DEVICE_DRIVER"):
            self.environment.pop(name, None)

    def set(self, **files):
        """A call's name gives its status. A process is a (GPU, pid, bytes)."""
        for name, value in files.items():
            rows = value if isinstance(value, list) else [[value]]
            (self._state / "new").write_text("\n".join(" ".join(map(str, row)) for row in rows))
            (self._state / "new").replace(self._state / name)

    def reset(self):
        for file in self._state.iterdir():
            file.unlink()

    def calls(self):
        """Each one's name, and whether its thread was the `main` one."""
        file = self._state / "calls"
        return [line.split() for line in file.read_text().splitlines()] if file.exists() else []
