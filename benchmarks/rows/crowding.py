"""More stubs than cores, where a spinning process takes the place of a working one."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.harness import (
    MODELS,
    SMALL,
    check,
    interleave,
    metered,
    payload,
    row,
    times_as_fast,
)
from pb_runtime import Runtime

CALLS = 50
# The two sides differ by a few percent from run to run when they are the same.
NO_SLOWER = times_as_fast(0.95, "no slower (0.95x)")


def crowded(model):
    stubs = 4 * len(os.sched_getaffinity(0))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), model)
        folder.mkdir()
        (folder / "1").symlink_to(MODELS / "single" / model / "1")
        config = (MODELS / "single" / model / "config.pbtxt").read_text()
        group = f"instance_group {{ kind: KIND_CPU count: {stubs} }}"
        (folder / "config.pbtxt").write_text(config + group)
        runtimes = [stack.enter_context(Runtime(folder, spin=spin)) for spin in (True, False)]
        pool = stack.enter_context(ThreadPoolExecutor(stubs))
        sides = [partial(_load, pool, stubs, each, model) for each in runtimes]
        return interleave(*sides, rounds=40)


def _load(pool, callers, runtime, model):
    def call(number):
        array = payload(SMALL) + number
        for _ in range(CALLS):
            result = runtime.infer(model, {"IN": array})
        check(result["OUT"], array)

    with metered() as seconds:
        started = time.perf_counter()
        list(pool.map(call, range(callers)))
        seconds.append((time.perf_counter() - started) / (callers * CALLS))
    seconds.cpu /= callers * CALLS
    return seconds


for _model, _work in (("echo", "64 B echo"), ("busy", "200 us of work")):
    _title = f"{_work}, four stubs and four threads a core"
    row(f"crowded-{_model}", _title, "with no spinning", NO_SLOWER)(partial(crowded, _model))
