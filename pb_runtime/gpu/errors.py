"""How CUDA calls fail."""

from __future__ import annotations

from pb_runtime.errors import InferenceError

OUT_OF_MEMORY = 2
# What a sound allocation's export or opening gives where CUDA has no IPC. Under WSL it is 400.
NO_IPC = {
    1: "cudaErrorInvalidValue",
    201: "cudaErrorDeviceUninitialized",
    205: "cudaErrorMapBufferObjectFailed",
    304: "cudaErrorOperatingSystem",
    400: "cudaErrorInvalidResourceHandle",
    801: "cudaErrorNotSupported",
}


class DeviceError(InferenceError):
    """A CUDA call failed. `status` is its cudaError_t, if it got that far."""

    status = 0

    @classmethod
    def of(cls, status: int, message: str) -> DeviceError:
        error = cls(message)
        error.status = status
        return error
