"""The embedded runtime beside a real Triton, on the same models. No network time is counted."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

import tritonclient.grpc as grpc

from benchmarks import peers
from benchmarks.harness import (
    LARGE,
    MODELS,
    SMALL,
    check,
    family,
    inferring,
    interleave,
    payload,
    row,
    timed_by_model,
    times_as_fast,
    times_at_most,
)
from benchmarks.rows.footprint import rss_mb
from pb_runtime import Runtime

PORTABLE = MODELS / "portable"
FIRST_ANSWER = """
import sys, numpy, pb_runtime
runtime = pb_runtime.Runtime(sys.argv[1])
print(runtime.infer("echo", {"IN": numpy.float32([7])})["OUT"][0], flush=True)
"""


@row("echo-triton", "64 B echo", "Triton's server-side request time", times_as_fast(4))
def request_time():
    array = payload(SMALL)
    with Runtime(PORTABLE) as runtime, _client() as client:

        def by_its_own_statistics():
            before = _successes(client)
            for _ in range(200):
                check(_infer(client, "echo", array), array)
            after = _successes(client)
            return [(after.ns - before.ns) / (after.count - before.count) / 1e9]

        return _beside(client, inferring(runtime, "echo", array, 300), by_its_own_statistics)


@row("bls-triton-small", "64 B BLS call, timed in the caller", "Triton", times_as_fast(1.5))
def small_hop():
    return _hop(payload(SMALL))


@row("bls-triton-large", "16 MiB BLS call, timed in the caller", "Triton", times_as_fast(4))
def large_hop():
    return _hop(payload(LARGE))


@row("first-answer", "from a new process to its first answer", "Triton", times_at_most(1))
def first_answer():
    def ours():
        command = [sys.executable, "-c", FIRST_ANSWER, str(PORTABLE)]
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as host:
            check(float(host.stdout.readline()), 7)
            return [time.perf_counter() - started]

    def theirs():
        started = time.perf_counter()
        with _client() as client:
            check(_infer(client, "echo", payload(SMALL)), payload(SMALL))
            return [time.perf_counter() - started]

    return _beside(os.environ.get("PB_TRITONSERVER"), ours, theirs, rounds=5)


@row("stub-triton", "a stub's resident memory", "Triton", times_at_most(1), "{:.1f} MB".format)
def stub_memory():
    array = payload(SMALL)
    with Runtime(PORTABLE) as runtime:
        inferring(runtime, "echo", array, 1000)()
        ours = rss_mb(runtime.status()["models"]["echo"]["pids"][0])
    with _client() as client:
        if client is None:
            return ours, None
        for _ in range(1000):
            _infer(client, "echo", array)
        return ours, rss_mb(next(filter(_is_the_echo_stub, family(os.getpid()))))


def _hop(array):
    with Runtime(PORTABLE) as runtime, _client() as client:
        return _beside(
            client,
            timed_by_model(lambda: runtime.infer("timer", {"IN": array})["OUT"]),
            timed_by_model(lambda: _infer(client, "timer", array)),
        )


def _beside(triton, ours, theirs, **options):
    return interleave(ours, theirs, **options) if triton else (*interleave(ours, **options), None)


@contextmanager
def _client():
    with peers.triton(PORTABLE) as address:
        if address is None:
            yield None
        else:
            with grpc.InferenceServerClient(address) as client:
                yield client


def _infer(client, model, array):
    tensor = grpc.InferInput("IN", array.shape, "FP32")
    tensor.set_data_from_numpy(array)
    return client.infer(model, [tensor]).as_numpy("OUT")


def _successes(client):
    return client.get_inference_statistics("echo").model_stats[0].inference_stats.success


def _is_the_echo_stub(pid):
    with open(f"/proc/{pid}/cmdline") as file:
        command = file.read()
    return "triton_python_backend_stub" in command and "echo" in command
