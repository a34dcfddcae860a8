"""One blocking `infer` of one model."""

import shutil
import tempfile
import time
from itertools import cycle, islice, repeat

import numpy as np

from benchmarks import peers
from benchmarks.harness import (
    LARGE,
    MODELS,
    NO_TARGET,
    SMALL,
    check,
    inferring,
    interleave,
    metered,
    payload,
    row,
    times_as_fast,
    times_at_most,
)
from pb_runtime import Runtime


@row("echo-small", "64 B echo", "multiprocessing.Pipe", times_as_fast(2.5))
def small():
    array = payload(SMALL)
    with Runtime(MODELS / "single/echo") as runtime, peers.piping(array, 300) as pipe:
        return interleave(inferring(runtime, "echo", array, 300), pipe)


@row("echo-lengths", "up to 2 KiB, 512 lengths in turn", "one length", times_at_most(1.1))
def lengths():
    return _against_one_length(range(1, 513), "float32")


@row("echo-unseen", "up to 16 KiB, more lengths than are cached", "one length", NO_TARGET)
def unseen():
    return _against_one_length(range(1, 16_001), "uint8")


@row("echo-large", "16 MiB echo of a heap array", "np.copyto", times_at_most(1.2))
def large():
    return _against_a_copy("echo")


@row("echo-from-heap", "16 MiB in, 16 MiB of the model's out", "np.copyto", times_at_most(2.5))
def from_heap():
    return _against_a_copy("from_heap")


@row("echo-by-handle", "16 MiB from runtime.empty, by handle", "64 B echo", times_at_most(1.5))
def by_handle():
    with Runtime(MODELS / "single") as runtime:
        array = runtime.empty(LARGE // 4, "float32")
        array[:] = payload(LARGE)
        return interleave(
            inferring(runtime, "by_handle", array, 300),
            inferring(runtime, "echo", payload(SMALL), 300),
        )


@row("echo-strings", "10,000 short strings as BYTES", "pickle over a pipe", times_as_fast(1))
def strings():
    array = np.array([b"word %d" % number for number in range(10_000)], object)
    with Runtime(MODELS / "single/strings") as runtime, peers.piping(array, 10) as pipe:
        return interleave(inferring(runtime, "strings", array, 10), pipe)


def _against_one_length(lengths, dtype):
    """The peer has the middle length, so both sides move as many bytes."""
    arrays = [np.full(length, length % 251, dtype) for length in lengths]
    np.random.default_rng(0).shuffle(arrays)
    middle = np.ones(lengths[len(lengths) // 2], dtype)
    with tempfile.TemporaryDirectory() as folder, Runtime() as runtime:
        # Away from its config, the echo takes any type.
        runtime.add("echo", shutil.copy(MODELS / "single/echo/1/model.py", folder))

        def in_turn(arrays):
            def run():
                with metered() as seconds:
                    for array in islice(arrays, 512):
                        started = time.perf_counter()
                        answer = runtime.infer("echo", {"IN": array})["OUT"]
                        seconds.append(time.perf_counter() - started)
                check(answer, array)
                return seconds

            return run

        return interleave(in_turn(cycle(arrays)), in_turn(repeat(middle)))


def _against_a_copy(model):
    array = payload(LARGE)
    with Runtime(MODELS / "single" / model) as runtime:
        return interleave(inferring(runtime, model, array, 8), peers.copying(array, 8))
