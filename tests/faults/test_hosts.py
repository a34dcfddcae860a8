"""Hosts that fork, run out of descriptors, or hold two runtimes."""

import os
import signal

from core.cases import host_program, pid_of, run, write_cases
from faults import traffic


def test_a_forked_child_gets_clear_errors_and_cannot_harm_its_parent(tmp_path):
    program = """
    import asyncio, gc, os, sys
    import numpy as np
    from pb_runtime import InferenceError, Runtime

    runtime, inputs = Runtime(sys.argv[1]), {"x": np.int32([[1]])}
    pids = lambda: [model["pids"] for model in runtime.status()["models"].values()]
    before = pids()
    results = runtime.stream("stream", inputs)
    if not os.fork():
        for attempt in (
            lambda: runtime.infer("plain", inputs),
            lambda: asyncio.run(runtime.ainfer("plain", inputs)),
            lambda: runtime.empty(1 << 20),
            lambda: runtime.unload("plain"),
            lambda: next(results),
            results.close,
            runtime.status,
        ):
            try:
                attempt()
            except InferenceError as error:
                if "belongs to the process that was forked" in error.message:
                    continue
            sys.exit(f"line {attempt.__code__.co_firstlineno} was not refused")
        runtime.close()
        del runtime, results
        gc.collect()
        with Runtime(sys.argv[1] + "/plain") as own:
            sys.exit(int(own.infer("plain", inputs)["y"][0, 0]) - 2)
    print(os.wait()[1], len(list(results)), pids() == before)
    """
    for name in ("plain", "stream"):
        traffic.write_one(tmp_path, name)
    with host_program(program, tmp_path) as host:
        assert host.stdout.readline() == f"0 {traffic.PARTS} True\n"
        assert host.wait() == 0


def test_each_shortage_of_descriptors_is_a_clear_error_and_leaks_none(tmp_path):
    program = """
    import gc, os, resource, sys
    from pb_runtime import InferenceError, Runtime

    Runtime(sys.argv[1]).close()  # so that every module is imported
    gc.collect()
    count, (_, hard) = len(os.listdir("/proc/self/fd")), resource.getrlimit(resource.RLIMIT_NOFILE)
    for spare in range(60):
        resource.setrlimit(resource.RLIMIT_NOFILE, (count + spare, hard))
        try:
            Runtime(sys.argv[1]).close()
            break
        except InferenceError as error:
            assert "Too many open files" in error.message, (spare, error)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        gc.collect()
        assert len(os.listdir("/proc/self/fd")) == count, spare
    print(5 < spare < 59)
    """
    with host_program(program, write_cases(tmp_path)) as host:
        assert host.stdout.readline() == "True\n"


def test_two_runtimes_share_nothing(runtime, tmp_path, open_runtime):
    other, pid = open_runtime(write_cases(tmp_path)), pid_of(runtime)
    os.kill(pid_of(other), signal.SIGKILL)
    assert run(other, "forward", x=3)["x"] == 3
    other.close()
    assert run(runtime, "forward", x=4)["x"] == 4 and pid_of(runtime) == pid
