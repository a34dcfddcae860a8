"""Running the blocking parts of loading and unloading side by side."""

from __future__ import annotations

import select
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any, TypeVar

from pb_runtime.errors import Code, InferenceError

T = TypeVar("T")

# How long a close or an unload waits for open calls and finalize(), unless it is told.
STOP_SECONDS = 30.0


def require_real_threads() -> None:
    monkey = sys.modules.get("gevent.monkey")
    patched = (
        name for name in ("threading", "subprocess") if monkey and monkey.is_module_patched(name)
    )
    if needed := next(patched, "" if hasattr(select, "epoll") else "select"):
        raise InferenceError(
            f"a runtime needs Python's own `{needed}` module, and gevent's or eventlet's monkey"
            " patching has replaced it in this process. Use threads or asyncio here, as with"
            " `gunicorn -k gthread`, or run `pb-runtime serve` beside it and call that over HTTP",
            Code.UNSUPPORTED,
        )


def in_background(job: Callable[[], T]) -> Future[T]:
    """Not a pool: jobs wait for each other, and a hung one must not hold up the exit.

    Raises InferenceError if there is no thread to be had.
    """
    future: Future[T] = Future()
    try:
        threading.Thread(target=_settle, args=(future, job), name="pb-load", daemon=True).start()
    except RuntimeError as error:
        raise InferenceError(f"the host is out of processes: {error}", Code.UNAVAILABLE) from None
    return future


def _settle(future: Future[T], job: Callable[[], T]) -> None:
    try:
        future.set_result(job())
    except BaseException as error:
        _clear_frames(error)
        future.set_exception(error)
        del future  # the error has this frame, and a cycle would keep whoever raises it again


def _clear_frames(error: BaseException | None) -> None:
    """Their locals would pin arena blocks, such as a warm-up's inputs."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def answer_later(
    job: Callable[[], Any], lock: threading.RLock, reply: Callable[[Any], None]
) -> None:
    """Run a job for another process, and reply under the lock with its result or its error."""

    def run() -> None:
        try:
            result = job()
        except InferenceError as error:
            result = error
        except Exception as error:
            result = InferenceError(f"{type(error).__name__}: {error}", Code.INVALID_ARG)
        with lock:
            reply(result)

    try:
        in_background(run)
    except InferenceError as error:
        reply(error)


def in_parallel(jobs: Iterable[Callable[[], object]]) -> None:
    """Block until all have returned, or until one raises."""
    futures = []
    for job in jobs:
        try:
            futures.append(in_background(job))
        except InferenceError:  # stubs must be stopped even then
            job()
    require_all(futures)


def require_all(futures: Sequence[Future[T]]) -> None:
    """Block until all have succeeded, or raise as soon as one has failed."""
    wait(futures, return_when=FIRST_EXCEPTION)
    for future in futures:
        if future.done():
            future.result()
