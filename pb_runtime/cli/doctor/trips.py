"""Sending tensors through a real stub, and timing that. The runtime is imported only to do so."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pb_runtime.arena.budget import default_limit
from pb_runtime.cli.doctor.checks import Diagnosis, reason_of, size_text
from pb_runtime.errors import InferenceError

if TYPE_CHECKING:
    from pb_runtime.arena.block import Array
    from pb_runtime.runtime import Runtime

_MODEL = Path(__file__).with_name("repository") / "doctor.py"
_CONFIG = """
instance_group { kind: KIND_MODEL }
parameters { key: "FORCE_CPU_ONLY_INPUT_TENSORS" value { string_value: "no" } }
"""
_PATIENCE_SECONDS = 60  # a stub's first device tensor waits for CuPy's import, and for a context
_CLOSE_SECONDS = 5
_TIMING_SECONDS = 0.2
_LEAST_REPEATS = 3
_LARGE = 16 << 20

# By what the system says.
_ADVICE = {
    "Too many open files": "Raise the limit on open files: ulimit -n 1024",
    "File too large": "Lift the limit on a file's size: ulimit -f unlimited",
    "can't start new thread": "Raise ulimit -u, -v and -d, or the container's limit on pids",
    "temporarily unavailable": "Raise ulimit -u, or the container's limit on pids",
    "Cannot allocate memory": "Lift ulimit -v and -d, or add memory",
    "MemoryError": "Lift ulimit -v and -d, or add memory",
}
_OTHER_ADVICE = (
    "A stub is a new process of this Python, in this environment. Check that it can import NumPy,"
    " and that no sandbox forbids child processes or Unix sockets"
)


def check_round_trip() -> Iterator[Diagnosis]:
    try:
        started = time.perf_counter()
        with doctors_runtime() as runtime:
            boot = time.perf_counter() - started
            small, large = pattern(64), pattern(_LARGE)
            for sent in (small, large):
                require_equal(send(runtime, sent, copy=True), sent)
            latency = timed(lambda: send(runtime, small, copy=True))
            copying = timed(lambda: send(runtime, large, copy=True))
    except (InferenceError, MemoryError, OSError) as error:
        reason = reason_of(error)
        advice = next((_ADVICE[words] for words in _ADVICE if words in reason), _OTHER_ADVICE)
        yield Diagnosis("FAIL", reason, advice)
    else:
        times = f"64 B in {latency}, {size_text(large.nbytes)} copied in {copying}"
        yield Diagnosis("PASS", f"a stub started in {boot:.2f} s; {times}")


@contextmanager
def doctors_runtime() -> Iterator[Runtime]:
    from pb_runtime.runtime import Runtime

    runtime = Runtime(model_options={"PB_LOAD_TIMEOUT": _PATIENCE_SECONDS})
    try:
        runtime.add("doctor", _MODEL, config=_CONFIG)
        yield runtime
    finally:
        runtime.close(_CLOSE_SECONDS)


def send(runtime: Runtime, tensor: object, copy: bool) -> Any:
    parameters = {"copy": copy}
    result = runtime.infer(
        "doctor", {"X": tensor}, parameters=parameters, timeout=_PATIENCE_SECONDS
    )
    return result["Y"]


def pattern(size: int) -> Array:
    """Random bytes, which no stale memory holds. They are fewer if the arena is small."""
    import numpy as np

    return np.frombuffer(random.randbytes(min(size, default_limit() // 8)), np.uint8)


def require_equal(received: Array, sent: Array) -> None:
    if received.shape != sent.shape or (received != sent).any():
        raise InferenceError(f"a tensor of {sent.nbytes:,} bytes came back changed")


def timed(call: Callable[[], object]) -> str:
    """The median."""
    times: list[float] = []
    end = time.perf_counter() + _TIMING_SECONDS
    while (started := time.perf_counter()) < end or len(times) < _LEAST_REPEATS:
        call()
        times.append(time.perf_counter() - started)
    median = statistics.median(times)
    return f"{median * 1e6:.0f} us" if median < 1e-3 else f"{median * 1e3:.1f} ms"
