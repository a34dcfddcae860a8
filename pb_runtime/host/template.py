"""A model's template, and the stubs that are forks of it. `pb_stub/template.py` is the other side.

A template is an instance that gets no work, so it is restarted and stopped as any other is.
A fork is not the host's child, so its template reaps it, once the host has read how it ended.
"""

from __future__ import annotations

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pb_runtime import linux
from pb_runtime.errors import DeadlineExceeded, InferenceError, StubCrashed, restate
from pb_runtime.host.batch import Batch
from pb_runtime.host.instance import Instance, State
from pb_runtime.host.output import OnLine
from pb_runtime.host.process import Process, readable_after
from pb_runtime.host.stub import Stub
from pb_runtime.request import Request

_FORK_SECONDS = 20.0  # a template that takes longer is stuck, and is replaced
_LOOK_SECONDS = 0.02  # for a fork's exit, where the kernel has no pidfd


class TemplateLost(StubCrashed):
    """It died before it could fork. Its successor can."""


class Template(Instance):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.title = f"the template of {self.title}"
        self.listener = _Unheard()
        self.hooks: list[str] = []
        self._one_at_a_time = threading.Lock()

    def wait_until_ready(self, is_pointless: Callable[[], bool]) -> None:
        """Block, and boot it if it never has. Raises what keeps it from being ready."""
        with self._one_at_a_time:
            if self.state is State.STARTING and not self.restarts and not is_pointless():
                return self.start()
        self._reactor.conditions.wait_until(
            lambda: self.state is not State.STARTING or is_pointless()
        )
        with self._reactor.lock:
            self._require_running()
            if self.state is State.FAILED and self.error is not None:
                raise restate(self.error)

    def fork(self, fds: tuple[int, ...], settings: Mapping[str, Any]) -> tuple[int, Stub]:
        """Block until there is a fork with these descriptors. Returns its pid and its parent."""
        with self._one_at_a_time:
            with self._reactor.lock:
                if (stub := self.stub) is None or self.state is not State.READY:
                    raise TemplateLost(f"{self.title} has exited")
                self.hooks = stub.hooks
                stub.send_descriptors(fds)
            try:
                stub.spare(pid := stub.call("fork", _FORK_SECONDS, **settings))
                return pid, stub
            except (StubCrashed, DeadlineExceeded) as error:
                stub.end(restate(error))
                raise TemplateLost(error.message) from None


class _Unheard:
    def batch_done(self, instance: Instance, batch: Batch) -> None: ...

    def instance_changed(self, instance: Instance) -> None: ...

    def instance_lost(
        self, instance: Instance, error: InferenceError, undelivered: list[Request]
    ) -> None: ...


@dataclass(frozen=True)
class Forker:
    """Stands where a plain instance has its interpreter."""

    template: Template
    settings: Mapping[str, Any]  # its title, and those of its thread pools
    on_line: OnLine | None
    executable: str = "a fork of its template"

    def start(self) -> Fork:
        return Fork(self)


class Fork(Process):
    def __init__(self, forker: Forker) -> None:
        self._forker = forker
        super().__init__(forker.on_line)

    def has_exited(self) -> bool:
        exit_watch = select.poll()
        exit_watch.register(self.exit_fd, select.POLLIN)
        return bool(exit_watch.poll(0))

    def _start(self, fds: tuple[int, ...], output: int | None) -> int:
        fds += () if output is None else (output,)
        pid, self._parent = self._forker.template.fork(fds, self._forker.settings)
        self._start_time = linux.start_time(pid)
        return pid

    def _kill_group(self) -> None:
        super()._kill_group()
        if self._is_there():  # it may not lead a group yet
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def _watch_exit(self) -> int:
        def wait() -> None:
            while self._is_there() and linux.exit_status(self.pid) is None:
                time.sleep(_LOOK_SECONDS)

        with suppress(OSError):
            return linux.pidfd_open(self.pid)
        return readable_after(wait, self.pid)

    def _collect(self) -> int | None:
        status = linux.exit_status(self.pid) if self._is_there() else None
        if status is None:  # its template had died, so init has reaped it
            status = linux.reaped_status(self.exit_fd)
        elif not self._parent.tell("reap", pid=self.pid):
            with suppress(ChildProcessError):  # unless the host is init, as in a container
                os.waitpid(self.pid, os.WNOHANG)
        return None if status is None else os.waitstatus_to_exitcode(status)

    def _is_there(self) -> bool:
        return self._start_time is not None and linux.start_time(self.pid) == self._start_time
