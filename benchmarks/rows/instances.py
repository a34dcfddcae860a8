"""Preloading, threads, scaling and the memory limit.

The DistilBERT rows run examples/preload, and are skipped without that example's requirements.
"""

import math
import os
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial, wraps
from importlib.util import find_spec
from logging import getLogger
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.harness import (
    SMALL,
    Target,
    check,
    duration,
    family,
    interleave,
    metered,
    payload,
    row,
    times_as_fast,
    times_at_most,
)
from pb_runtime import Runtime, StubCrashed
from pb_runtime.linux import proportional_bytes

DISTILBERT = Path(__file__).parents[2] / "examples/preload/models"
# Each text, and how likely it is to be positive when transformers runs the model directly.
SHORT = {"good": 0.99982, "bad": 0.00022}
SENTENCES = {
    "The plot is thin, but the two leads are so good together that it hardly matters.": 0.99907,
    "It runs for three hours, and I could not tell you what happened in any of them.": 0.00064,
}
PRELOAD = {"PB_PRELOAD": "initialize"}
ONE = {"PB_MAX_INSTANCES": 1}
BURST_SECONDS, LAST_SECONDS = 2.0, 0.5
LIMIT = 10**9
AT_LEAST_80_PERCENT = Target("at least 80%", lambda a, b: a / b, "{:.0%}", lambda s: s >= 0.8)

_SLEEPER = """import time
import triton_python_backend_utils as pb_utils

def execute(requests):
    time.sleep(0.05)
    return [pb_utils.InferenceResponse(request.inputs()) for request in requests]
"""
_TABLE = """import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        self.table = np.arange(25_000_000, dtype=np.int32)
        self.table += int(args["model_name"][1:])

    def execute(self, requests):
        found = (self.table[request.inputs()[0].as_numpy()] for request in requests)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", each)]) for each in found]
"""


def _megabytes(size):
    return "" if math.isnan(size) else f"{size / 1e6:,.0f} MB"


def _duration(seconds):
    return "" if math.isnan(seconds) else duration(seconds)


def _needs_distilbert(measure):
    """This process imports neither library, or it would take a share of their pages."""

    @wraps(measure)
    def measure_or_skip():
        if not (find_spec("torch") and find_spec("transformers")):
            return math.nan, None
        with _environment():
            return measure()

    return measure_or_skip


@row(
    "instances-memory",
    "PSS of four preloaded DistilBERTs, at most, over 10,000 requests",
    "one plain instance",
    times_at_most(1.25),
    _megabytes,
)
@_needs_distilbert
def memory():
    # One side after the other, since two at once would share the pages of their libraries.
    with Runtime(DISTILBERT, model_options=ONE) as runtime:
        _classify(runtime, SHORT, 100)
        plain = _memory_of_children()
    with Runtime(DISTILBERT, model_options=PRELOAD) as runtime:
        sizes = []
        for _ in range(10):
            _at_once(4, partial(_classify, runtime, SHORT, 250))
            sizes.append(_memory_of_children())
    return max(sizes), plain


@row(
    "instances-kill",
    "from SIGKILL to a preloaded DistilBERT's next right answer",
    "not preloaded",
    times_as_fast(20),
    _duration,
)
@_needs_distilbert
def kill():
    def recover(runtime):
        (pid,) = runtime.status()["models"]["sentiment"]["pids"]
        started = time.perf_counter()
        os.kill(pid, signal.SIGKILL)
        while True:
            with suppress(StubCrashed):
                _classify(runtime, SENTENCES, 1)
                return [time.perf_counter() - started]

    with (
        mock.patch.object(getLogger("pb_runtime"), "disabled", True),
        Runtime(DISTILBERT, model_options=ONE | PRELOAD) as preloaded,
        Runtime(DISTILBERT, model_options=ONE) as plain,
    ):
        return interleave(partial(recover, preloaded), partial(recover, plain), rounds=3)


@row(
    "instances-threads",
    "CPU per request: four DistilBERTs, four clients",
    "with OMP_NUM_THREADS=1",
    times_at_most(1.2),
    _duration,
)
@_needs_distilbert
def threads():
    def cpu_per_request(runtime):
        with metered() as samples:
            _at_once(4, partial(_classify, runtime, SENTENCES, 10))
        return [samples.cpu / 40]

    with (
        Runtime(DISTILBERT) as default,
        _environment(OMP_NUM_THREADS="1"),
        Runtime(DISTILBERT) as tuned,
    ):
        return interleave(*(partial(cpu_per_request, each) for each in (default, tuned)), rounds=7)


@row(
    "instances-burst",
    "a pool of 1 to 8 that sleeps 50 ms, from 1.5 to 2 s into a burst",
    "eight fixed instances",
    AT_LEAST_80_PERCENT,
    "{:.0f}/s".format,
)
def burst():
    def rate(root, least):
        options = {"PB_MIN_INSTANCES": least, "PB_MAX_INSTANCES": 8}
        array, answered = payload(SMALL), []

        def client():
            while time.perf_counter() < end:
                check(runtime.infer("m0", {"IN": array})["IN"], array)
                answered.append(time.perf_counter())

        with Runtime(root, model_options=options) as runtime:
            end = time.perf_counter() + BURST_SECONDS
            _at_once(16, client)
        return [sum(end - LAST_SECONDS <= moment < end for moment in answered) / LAST_SECONDS]

    with _repository(_SLEEPER, 1) as root:
        return interleave(partial(rate, root, 1), partial(rate, root, 8), rounds=3)


@row(
    "instances-limit",
    "peak PSS of 100 models of 100 MB under a 1 GB limit, skewed traffic",
    "the limit and one model",
    times_at_most(1),
    _megabytes,
)
def limit():
    def look_up(number):
        index = np.array([0, number, 24_999_999], np.int32)
        check(runtime.infer(f"m{number}", {"IN": index})["OUT"], index + number)

    # By Zipf's law, with every model called at least once.
    random, weights = np.random.default_rng(0), 1 / np.arange(1, 101) ** 1.5
    skewed = random.choice(100, 400, p=weights / weights.sum())
    numbers = random.permutation([*range(100), *skewed]).tolist()
    with (
        _repository(_TABLE, 100) as root,
        _sampled_memory() as sizes,
        Runtime(root, memory_limit=LIMIT, model_options={"PB_MIN_INSTANCES": 0}) as runtime,
        ThreadPoolExecutor(4) as clients,
    ):
        look_up(0)
        one_model = _memory_of_children()
        list(clients.map(look_up, numbers))
    return max(sizes), LIMIT + one_model


def _classify(runtime, texts, count):
    cases = list(texts.items())
    for number in range(count):
        text, expected = cases[number % len(cases)]
        answer = runtime.infer("sentiment", {"TEXT": [[text]]})["POSITIVE"]
        np.testing.assert_allclose(answer, [[expected]], atol=1e-4)


def _at_once(clients, job):
    with ThreadPoolExecutor(clients) as pool:
        for future in [pool.submit(job) for _ in range(clients)]:
            future.result()


def _memory_of_children():
    return sum(map(proportional_bytes, family(os.getpid())[1:]))


@contextmanager
def _sampled_memory():
    sizes, ended = [], threading.Event()

    def sample():
        while not ended.wait(0.05):
            sizes.append(_memory_of_children())

    with ThreadPoolExecutor(1) as pool:
        sampler = pool.submit(sample)
        try:
            yield sizes
        finally:
            ended.set()
            sampler.result()


def _environment(**variables):
    """With no count of threads but those given."""
    others = {name: value for name, value in os.environ.items() if not name.endswith("_THREADS")}
    return mock.patch.dict(os.environ, others | variables, clear=True)


@contextmanager
def _repository(source, count):
    with tempfile.TemporaryDirectory() as root:
        for number in range(count):
            version = Path(root, f"m{number}", "1")
            version.mkdir(parents=True)
            (version / "model.py").write_text(source)
            (version.parent / "config.pbtxt").write_text("instance_group [{ kind: KIND_CPU }]")
        yield root
