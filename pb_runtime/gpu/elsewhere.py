"""Questions for CUDA that a short-lived process asks, by running one of this folder's scripts."""

import os
import subprocess
import sys

from pb_runtime.gpu.errors import DeviceError

_SCRIPT_SECONDS = 60


def visible_uuids() -> list[str]:
    """By ordinal, without a prefix. Raises DeviceError with CUDA's reason if it has none."""
    try:
        run = _run("name_devices.py")
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DeviceError(f"cannot ask CUDA for its GPUs: {error}") from None
    if run.returncode:
        reason = run.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise DeviceError(f"CUDA names no GPU: {reason or f'exit status {run.returncode}'}")
    return run.stdout.decode().split()


def try_opening(uuid: bytes, handle: bytes) -> int:
    """CUDA's status when another process opens this IPC handle, or 0 if none could try."""
    try:
        return int(_run("probe.py", uuid + handle).stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return 0


def _run(script: str, question: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    command = [sys.executable, "-I", "-S", os.path.join(os.path.dirname(__file__), script)]
    return subprocess.run(command, input=question, capture_output=True, timeout=_SCRIPT_SECONDS)
