"""A decoupled model's responses, read as arrays. Triton's come through its Python gRPC client."""

import queue
import time
from functools import partial

import numpy as np
import tritonclient.grpc as grpc

from benchmarks import peers
from benchmarks.harness import MODELS, check, interleave, row, times_as_fast
from pb_runtime import Runtime

COUNT = np.int32([2000])


def _rate(seconds):
    return f"{1 / seconds:,.0f}/s"


@row("stream", "a stream of 64 B responses", "Triton over gRPC", times_as_fast(5), _rate)
def stream():
    repository = MODELS / "streaming"
    with Runtime(repository) as runtime, peers.triton(repository) as address:
        ours = partial(_time_each, partial(_read_ours, runtime))
        if address is None:
            return *interleave(ours), None
        with grpc.InferenceServerClient(address) as client:
            events = queue.SimpleQueue()
            client.start_stream(lambda result, error: events.put(error or result))
            return interleave(ours, partial(_time_each, partial(_read_triton, client, events)))


def _time_each(read):
    started = time.perf_counter()
    arrays = list(read())
    seconds = time.perf_counter() - started
    check(np.array(arrays), np.arange(COUNT[0]).repeat(16).reshape(-1, 16))
    return [seconds / len(arrays)]


def _read_ours(runtime):
    for result in runtime.stream("counter", {"COUNT": COUNT}):
        yield result["OUT"]


def _read_triton(client, events):
    count = grpc.InferInput("COUNT", [1], "INT32")
    count.set_data_from_numpy(COUNT)
    client.async_stream_infer("counter", [count])
    for _ in range(COUNT[0]):
        event = events.get(timeout=60)
        if isinstance(event, Exception):
            raise event
        yield event.as_numpy("OUT")
