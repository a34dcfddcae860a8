"""What NVML says of the GPUs that CUDA can see. This is the only file that imports nvidia-ml-py.

Every call blocks, and on a sick GPU for long. None starts CUDA in this process.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pb_runtime.errors import Code
from pb_runtime.gpu.elsewhere import visible_uuids
from pb_runtime.gpu.errors import DeviceError
from pb_runtime.snapshots import GpuUsage


def open_gpus() -> list[MeteredGpu]:
    """Raises DeviceError. NVML is never shut down, since a model in this process may use it."""
    try:
        import pynvml
    except ImportError:
        raise DeviceError(
            "nvidia-ml-py is not installed; pip install nvidia-ml-py", Code.UNSUPPORTED
        ) from None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise DeviceError(f"NVML does not start: {error}") from None
    return [MeteredGpu(pynvml, ordinal, uuid) for ordinal, uuid in enumerate(visible_uuids())]


class MeteredGpu:
    """A GPU, or a MIG instance of one."""

    def __init__(self, nvml: Any, ordinal: int, uuid: str) -> None:
        self._nvml = nvml
        self._ordinal = ordinal
        self._uuid = uuid
        self._name = ""  # NVML's: the UUID with its prefix
        self._handle: Any = None
        self._card: Any = None  # power is measured for the whole card
        self._millijoules = 0
        self._last_counter: int | None = None

    def read(self) -> GpuUsage | None:
        """None while NVML does not know this GPU. `processes` is by the pids that NVML gives."""
        if not (self._name or self._find()):
            return None
        nvml, ask = self._nvml, self._ask
        rates = ask(nvml.nvmlDeviceGetUtilizationRates, self._handle)
        # The first version counts the driver's reserve as used, which nvidia-smi does not.
        memory = ask(nvml.nvmlDeviceGetMemoryInfo, self._handle, nvml.nvmlMemory_v2)
        if memory is None:
            memory = ask(nvml.nvmlDeviceGetMemoryInfo, self._handle)
        return GpuUsage(
            ordinal=self._ordinal,
            uuid=self._name,
            name=ask(nvml.nvmlDeviceGetName, self._handle) or "",
            utilization=None if rates is None else rates.gpu / 100,
            memory_total_bytes=None if memory is None else memory.total,
            memory_used_bytes=None if memory is None else memory.used,
            power_usage=_from_milli(ask(nvml.nvmlDeviceGetPowerUsage, self._card)),
            power_limit=_from_milli(ask(nvml.nvmlDeviceGetPowerManagementLimit, self._card)),
            energy=_from_milli(self._energy()),
            processes=self._processes(),
        )

    def _find(self) -> bool:
        for name in (f"GPU-{self._uuid}", f"MIG-{self._uuid}"):
            if (handle := self._ask(self._nvml.nvmlDeviceGetHandleByUUID, name)) is not None:
                card = self._ask(self._nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, handle)
                self._name, self._handle, self._card = name, handle, card or handle
                return True
        return False

    def _energy(self) -> int | None:
        """Since the first reading. NVML's own counter starts again with the driver."""
        counter = self._ask(self._nvml.nvmlDeviceGetTotalEnergyConsumption, self._card)
        if counter is None:
            return None
        if self._last_counter is not None:
            self._millijoules += max(counter - self._last_counter, 0)
        self._last_counter = counter
        return self._millijoules

    def _processes(self) -> dict[int, int]:
        """A size that the driver does not know is None, or in some containers 0."""
        nvml = self._nvml
        return {
            process.pid: process.usedGpuMemory
            for function in (
                nvml.nvmlDeviceGetComputeRunningProcesses_v3,
                nvml.nvmlDeviceGetMPSComputeRunningProcesses_v3,
            )
            for process in self._ask(function, self._handle) or ()
            if process.usedGpuMemory
        }

    def _ask(self, function: Callable[..., Any], *arguments: object) -> Any:
        """None for what this GPU, this driver or this user cannot tell."""
        try:
            return function(*arguments)
        except self._nvml.NVMLError:
            return None


def _from_milli(value: int | None) -> float | None:
    return None if value is None else value / 1000
