"""A template: a stub that loads its model once, serves no request, and forks each instance.

A fork gets descriptors of its own from the host and leads its own process group, so it is a stub
like any other, and outlives its template. The template reaps it only when the host says so,
because until then the host reads from the kernel how it ended.
"""

from __future__ import annotations

import atexit
import fcntl
import gc
import os
import random
import socket
import stat
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from pb_runtime.errors import Code, InferenceError
from pb_runtime.gpu.started import has_started_cuda
from pb_stub import appearance, loader, thread_pools
from pb_stub.life import Descriptors, connect, make_worker, serve_and_exit
from pb_stub.worker import Worker

if TYPE_CHECKING:
    import asyncio


class TemplateWorker(Worker):
    # These are set before it serves.
    descriptors: Descriptors
    own_channels: set[int]
    attach: Callable[[int, int], None]  # a process to its lifeline and its last words

    _unreaped: frozenset[int] = frozenset()

    def _new_event_loop(self) -> asyncio.AbstractEventLoop:
        from pb_stub.forkable_loop import ForkableLoop

        return ForkableLoop()

    def _begin_serving(self, is_async: bool) -> None:
        """Its event loop stands still, so the model's tasks run only in the forks."""

    def _on_finalize(self) -> None:
        self._finalized = True  # the hook is each instance's

    def _on_seal(self, has_initialized: bool) -> tuple[list[str], int]:
        """Get ready to fork.

        Returns the names of the model's threads, which no fork will have, and the number of its
        pipes and sockets, which all would read from, unless it has an after_fork to see to that.
        """
        if has_started_cuda():
            advice = 'set PB_PRELOAD to "import", and each instance will run initialize() itself'
            if not has_initialized:
                advice = "use CUDA only from initialize() on, or do without PB_PRELOAD"
            raise InferenceError(
                f"the model has started CUDA, which does not survive a fork; {advice}",
                Code.INVALID_ARG,
            )
        thread_pools.pause()
        gc.collect()
        gc.freeze()  # or each fork's collector would write to the pages that they share
        others = (each for each in threading.enumerate() if each is not threading.current_thread())
        threads = [thread.name for thread in others if not thread.name.startswith("pb-")]
        channels = _channels() - self.own_channels - set(getattr(self._loop, "wakeups", ()))
        return threads, 0 if hasattr(self._model, "after_fork") else len(channels)

    def _on_fork(
        self, title: str, variables: dict[str, str | None], threads: int, is_chosen: bool
    ) -> int:
        """Returns the pid. The later arguments are those of `thread_pools.resume`."""
        with socket.socket(fileno=os.dup(self.descriptors.fork_socket)) as from_host:
            _, fds, _, _ = socket.recv_fds(from_host, 1, len(Descriptors._fields))
        try:
            thread_pools.pause()
            state = random.getstate()
            with warnings.catch_warnings():  # of threads, which the host has named already
                warnings.simplefilter("ignore", DeprecationWarning)
                pid = os.fork()
            if not pid:
                random.setstate(state)  # the file may have seeded it for initialize()
                resume = partial(thread_pools.resume, variables, threads, is_chosen)
                serve_and_exit(partial(self._become_instance, title, fds, resume))
            return pid
        finally:
            for fd in fds:
                os.close(fd)

    def _on_reap(self, pid: int) -> None:
        self._unreaped |= {pid}
        for each in self._unreaped:
            with suppress(ChildProcessError):  # the model ignores SIGCHLD
                if not os.waitpid(each, os.WNOHANG)[0]:
                    continue
            self._unreaped -= {each}

    def _become_instance(self, title: str, fds: list[int], resume: Callable[[], None]) -> Worker:
        os.setsid()
        own = Descriptors(fds[0], fds[1], fds[2], fds[3], self.descriptors.sources)
        for fd in fds:
            os.set_inheritable(fd, False)
        appearance.retitle(title)
        for output in fds[4:]:  # if the host reads what its stubs print
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.close(output)
        self.attach(own.lifeline, own.last_words)
        os.close(self.descriptors.lifeline)
        os.close(self.descriptors.last_words)
        link, fork_socket = connect(own)
        self._host.move_to(link, fork_socket)
        self._sources.begin_boot()
        loader.point_workers_at(own.sources)
        _leave_cleanup_to_the_template()
        resume()
        worker = ForkWorker(link, self._host, self._sources, self._load)
        worker._model, worker._loop = self._model, self._loop
        if (renew := getattr(self._loop, "renew", None)) is not None:
            renew()
        return worker


class ForkWorker(Worker):
    def _on_after_fork(self, args: dict[str, str]) -> None:
        _reseed()
        super()._on_after_fork(args)


def make_template(descriptors: Descriptors, attach: Callable[[int, int], None]) -> TemplateWorker:
    template = make_worker(TemplateWorker, descriptors)
    template.descriptors, template.attach = descriptors, attach
    template.own_channels = _channels()
    return template


def _leave_cleanup_to_the_template() -> None:
    """The first fork to exit would remove a temporary folder that the others still use."""
    for finalizer in list(getattr(weakref.finalize, "_registry", ())):
        finalizer.atexit = False
    atexit._clear()
    weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]


def _channels() -> set[int]:
    """The descriptors of the pipes and sockets that this process can read from."""
    found = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # that of the listing itself
            is_readable = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
            if is_readable and stat.S_IFMT(os.fstat(fd).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK):
                found.add(fd)
    return found


def _reseed() -> None:
    """Or every fork would draw the same numbers."""
    random.seed()
    if (numpy_random := sys.modules.get("numpy.random")) is not None:
        numpy_random.seed()
    if (generator := getattr(sys.modules.get("torch"), "default_generator", None)) is not None:
        generator.seed()
