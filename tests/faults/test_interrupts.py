"""Ctrl-C, or a signal handler's ordinary exception, at each line of a call in turn.

The exception reaches the caller, the runtime stays usable, and its books stay right.

Most of these interrupts replace a stub, so the stubs here are threads, which start at once.
"""

import asyncio
import gc
import linecache
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import pb_runtime
from core.cases import LARGE, Gate, pid_of, run, used, write_cases
from faults import traffic
from pb_runtime import InferenceError, Runtime
from pb_runtime.arena.segment import Segment
from support import wait_until

PACKAGE = str(Path(pb_runtime.__file__).parent)
# Python runs no signal handler between a `with` or `try` and its body, and drops what a finalizer
# raises.
_ATOMIC = ("with ", "try:", "except ")


class Interrupter:
    """Runs a signal handler at the first line that has not had one yet."""

    def __init__(self, handler=None, raises=KeyboardInterrupt):
        self._handler, self._raises = handler, raises
        self.tried = set()

    def run(self, call):
        """Returns the line, or None if the call met no new one."""
        self.line = None
        tracer = self._enter  # CPython 3.11 can free the tracer that it is calling
        gc.disable()
        sys.settrace(tracer)
        try:
            call()
        except self._raises:
            assert self.line is not None
        else:
            assert self.line is None or self._handler, f"it was swallowed at {self.line}"
        finally:
            sys.settrace(None)
            gc.enable()
        return self.line

    def _enter(self, frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        outer = frame
        while outer is not None:
            if outer.f_code.co_name == "__del__" or outer.f_code is Segment.__del__.__code__:
                return None
            outer = outer.f_back
        return self._step

    def _step(self, frame, event, argument):
        line = (frame.f_code.co_filename, frame.f_lineno)
        if event == "line" and self.line is None and line not in self.tried:
            self.tried.add(line)
            if not linecache.getline(*line).lstrip().startswith(_ATOMIC):
                self.line = line
                if self._handler is None:
                    raise self._raises
                sys.settrace(None)
                self._handler()
                return None
        return self._step


@pytest.fixture(scope="module", params=[KeyboardInterrupt, TimeoutError])
def interrupter(request):
    return Interrupter(raises=request.param)


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pb_runtime.host.instance._CRASH_PAUSES", (0,) * 7)
        models = traffic.write_models(tmp_path_factory.mktemp("models"))
        with Runtime(models, in_process=True) as runtime:
            yield runtime


def is_at_rest(runtime):
    engine = runtime._engine
    with engine._reactor.lock:
        models = [entry.latest for entry in engine._catalog.entries.values()]
        return (
            not engine._calls
            and not engine._reactor._leader
            and not engine._reactor.awaited
            and not any(model.unanswered for model in models)
            and all(instance.free == 1 for model in models for instance in model.pool.all())
        )


def serves(runtime):
    return runtime.infer("plain", {"x": traffic.payload(0)}, timeout=10)


def left_early(runtime, x, **options):
    results = runtime.stream("stream", {"x": x}, **options)
    next(results)
    results.close()


@pytest.mark.parametrize(
    "kind",
    [
        traffic.plain,
        traffic.stream,
        left_early,
        traffic.batched,
        traffic.bls,
        traffic.ensemble,
        traffic.sequence,
    ],
)
def test_an_interrupt_at_any_line_leaves_the_runtime_whole(runtime, interrupter, kind):
    x, count = traffic.payload(7), 0
    with ThreadPoolExecutor(1) as other_thread:
        while line := interrupter.run(lambda: kind(runtime, x, timeout=60)):
            try:
                wait_until(lambda: is_at_rest(runtime), 10)
                other_thread.submit(kind, runtime, x).result(10)
                wait_until(lambda: is_at_rest(runtime), 10)
            except Exception as error:
                raise AssertionError(f"after an interrupt at {line}") from error
            count += 1
    assert count


@pytest.mark.parametrize("kind", [KeyboardInterrupt, ValueError])
def test_an_interrupt_at_any_line_gives_another_threads_request_an_outcome(runtime, kind):
    interrupter, over = Interrupter(raises=kind), threading.Event()

    def call_meanwhile():
        while not over.wait(0.0002):
            try:
                traffic.plain(runtime, traffic.payload(1), timeout=10)
            except InferenceError as error:
                assert "interrupt" in error.message and "corrupt" not in error.message

    def call():
        for _ in range(5):
            traffic.plain(runtime, traffic.payload(2), timeout=10)

    with ThreadPoolExecutor(2) as pool:
        others = [pool.submit(call_meanwhile) for _ in range(2)]
        try:
            while interrupter.run(call):
                assert serves(runtime)
        finally:
            over.set()
        for other in others:
            other.result()
    wait_until(lambda: is_at_rest(runtime))


def test_an_interrupt_at_any_line_leaves_no_task_counted_as_waiting(runtime):
    async def call():
        await runtime.ainfer("plain", {"x": traffic.payload(0)}, timeout=60)

    interrupter = Interrupter()
    while line := interrupter.run(lambda: asyncio.run(call())):
        try:
            wait_until(lambda: is_at_rest(runtime), 10)
        except AssertionError as error:
            raise AssertionError(f"after an interrupt at {line}") from error
    assert serves(runtime)


def test_an_interrupt_at_any_line_never_hands_a_block_out_twice(runtime, interrupter):
    x, kept = traffic.payload(3, LARGE), []
    while interrupter.run(lambda: traffic.plain(runtime, x, timeout=60)):
        wait_until(lambda: is_at_rest(runtime))
        kept.append(runtime.infer("plain", {"x": x + len(kept)}, timeout=10))
    assert kept
    for index, result in enumerate(kept):
        traffic.check(result, x + index + 1)


@pytest.mark.parametrize("awaited", [False, True])
def test_an_interrupt_in_a_wait_restarts_nothing(tmp_path, open_runtime, awaited):
    runtime, gate = open_runtime(write_cases(tmp_path)), Gate(tmp_path / "gate")
    pid, main = pid_of(runtime), threading.main_thread().ident

    def is_asleep():
        frame = sys._current_frames()[main]
        return ".poll(" in linecache.getline(frame.f_code.co_filename, frame.f_lineno)

    def press_ctrl_c():
        gate.wait_for_arrival()
        wait_until(is_asleep)
        signal.pthread_kill(main, signal.SIGINT)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
            pool.submit(press_ctrl_c)
            if awaited:
                asyncio.run(runtime.ainfer("cases", **gate.call))
            else:
                runtime.infer("cases", **gate.call)
    finally:
        signal.signal(signal.SIGINT, usual)
        gate.open()
    assert run(runtime, "forward", x=3)["x"] == 3
    gc.collect()
    assert (pid_of(runtime), used(runtime)) == (pid, 0)
