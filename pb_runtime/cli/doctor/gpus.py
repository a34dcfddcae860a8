"""The checks of the GPUs: the driver, CuPy, a device tensor's round trip on each, and NVML."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from concurrent.futures import TimeoutError
from contextlib import suppress
from importlib.metadata import packages_distributions
from types import SimpleNamespace
from typing import TYPE_CHECKING

from pb_runtime.cli.doctor.checks import Diagnosis, size_text
from pb_runtime.cli.doctor.machine import is_installed
from pb_runtime.cli.doctor.trips import doctors_runtime, pattern, require_equal, send, timed
from pb_runtime.errors import ArenaFull, Code, InferenceError
from pb_runtime.gpu import driver
from pb_runtime.gpu.errors import DeviceError
from pb_runtime.loop.threads import in_background

if TYPE_CHECKING:
    from pb_runtime.runtime import Runtime

_LARGE = 64 << 20
_NVML_SECONDS = 20
_NO_GPU = ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY")


def check_gpus() -> Iterator[Diagnosis]:
    if not (count := driver.current().count()):
        yield _why_none()
        return
    with doctors_runtime() as runtime:
        for device in range(count):
            try:
                yield from _round_trip(runtime, device)
            except InferenceError as error:
                if error.code == Code.UNSUPPORTED and not is_installed("cupy"):
                    text = f"{count} found, but device tensors need CuPy, which is not installed"
                    yield Diagnosis("WARN", text, _install_advice())
                    break
                yield Diagnosis("FAIL", str(error), _advice_for(error), f"GPU {device}")
    try:
        yield in_background(_metrics).result(_NVML_SECONDS)
    except TimeoutError:
        text = f"NVML has not answered in {_NVML_SECONDS} s"
        yield Diagnosis("WARN", text, "See whether nvidia-smi hangs too", "GPU metrics")


def _why_none() -> Diagnosis:
    if _cuda_version() is None:
        return Diagnosis("SKIP", "none: libcuda.so.1, of NVIDIA's driver, is not here")
    from pb_runtime.gpu.elsewhere import visible_uuids

    try:
        visible_uuids()
    except DeviceError as error:
        if not error.message.endswith(_NO_GPU):
            advice = "See whether nvidia-smi works. After an upgrade of the driver, reboot"
            return Diagnosis("FAIL", error.message, advice)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return Diagnosis("SKIP", f"none: CUDA_VISIBLE_DEVICES is {visible!r}")
    return Diagnosis("SKIP", "none: NVIDIA's driver finds no GPU")


def _round_trip(runtime: Runtime, device: int) -> Iterator[Diagnosis]:
    from pb_runtime.wire.device_array import to_numpy

    values, subject = pattern(_LARGE), f"GPU {device}"
    tensor = runtime.empty(values.shape, values.dtype, device=device)
    interface = tensor.__cuda_array_interface__
    driver.current().copy(device, interface["data"][0], values.ctypes.data, values.nbytes)
    driver.current().synchronize(device)
    for copy in (False, True):
        received = send(runtime, tensor, copy)
        if received.__dlpack_device__() != tensor.__dlpack_device__():
            raise InferenceError("a device tensor came back on another device")
        require_equal(to_numpy(received), values)
    del received
    passing = timed(lambda: send(runtime, tensor, copy=False))
    copying = timed(lambda: send(runtime, tensor, copy=True))
    text = f"{size_text(values.nbytes)} by handle in {passing}, copied by the stub in {copying}"
    if runtime._engine.arena.devices.staged:
        advice = "CUDA has no IPC here, as under WSL and in some containers. Nothing fails for it"
        yield Diagnosis("WARN", f"{text}, through the CPU's memory", advice, subject)
    else:
        yield Diagnosis("PASS", text, subject=subject)

    # This alone compiles a kernel.
    strided = SimpleNamespace(__cuda_array_interface__=interface | {"shape": (8,), "strides": (2,)})
    try:
        require_equal(to_numpy(send(runtime, strided, copy=False)), values[:16:2])
    except InferenceError as error:
        advice = f"Strided inputs need NVRTC. {_install_advice()}"
        yield Diagnosis("FAIL", str(error), advice, subject)


def _advice_for(error: InferenceError) -> str:
    if isinstance(error, ArenaFull):
        return "Free some of the GPU's memory; nvidia-smi shows who holds it"
    if "cudaErrorDevicesUnavailable" in error.message:
        return "The host and its stubs share the GPU, so use its default compute mode, or MPS"
    return "\n".join(["See whether nvidia-smi works.", *_cupy_advice()])


def _cupy_advice() -> list[str]:
    """Every build of CuPy fills the same folder, so a second one must not go over the first."""
    builds = sorted(set(packages_distributions().get("cupy", ())))
    fitting = [[f"cupy-cuda{major}x"] for major in range(12, (_cuda_version() or 12) + 1)]
    if builds in fitting:
        return []
    removal = [f"Run pip uninstall {' '.join(builds)}"] if builds else []
    return ["There must be one CuPy, for this driver's CUDA.", *removal, _install_advice()]


def _install_advice() -> str:
    version = _cuda_version() or 12
    if version < 12:
        return f"This driver has CUDA {version}. Upgrade it, then pip install 'pb-runtime[gpu]'"
    if version == 12:
        return "Run pip install 'pb-runtime[gpu]'"
    return "Run pip install 'pb-runtime[gpu-cuda13]', or 'pb-runtime[gpu]' for models on CUDA 12"


def _cuda_version() -> int | None:
    """The major number of the newest CUDA that the driver runs. Asking does not start CUDA."""
    with suppress(OSError):
        version = ctypes.c_int()
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
        return version.value // 1000
    return None


def _metrics() -> Diagnosis:
    from pb_runtime.gpu.nvml import open_gpus

    try:
        readings = [reading for gpu in open_gpus() if (reading := gpu.read())]
        if not readings:
            raise DeviceError("NVML knows none of CUDA's GPUs")
    except DeviceError as error:
        advice = "In a container, NVIDIA_DRIVER_CAPABILITIES must include `utility`"
        is_missing = error.code == Code.UNSUPPORTED  # its message says what to install
        return Diagnosis("WARN", error.message, "" if is_missing else advice, "GPU metrics")
    lines = []
    for gpu in readings:
        used, total = gpu.memory_used_bytes or 0, gpu.memory_total_bytes
        memory = f", {size_text(used)} of {size_text(total)} in use" if total else ""
        lines.append(f"GPU {gpu.ordinal} is {gpu.name or gpu.uuid}{memory}")
    return Diagnosis("PASS", "\n".join(lines), subject="GPU metrics")
