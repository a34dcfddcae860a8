"""The host, as `triton_python_backend_utils` sees it from inside a stub or from a fork of one."""

from __future__ import annotations

import math
import os
import socket
import threading
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from pb_runtime.arena.block import Array
from pb_runtime.errors import InferenceError
from pb_runtime.wire import doorbell
from pb_stub.bls import BlsCall, OpenCalls
from pb_stub.execution import Execution
from pb_stub.link import Link
from triton_python_backend_utils import InferenceRequest, TritonModelException
from triton_python_backend_utils._host import Host

current_execution: ContextVar[Execution | None] = ContextVar("current_execution", default=None)


class StubHost(Host):
    def __init__(self, link: Link, fork_socket: socket.socket | None) -> None:
        self.directory = ""
        # The batch of a plain, synchronous execute(). Its threads work for it.
        self.only_execution: Execution | None = None
        # The thread that runs an async model's event loop.
        self.loop_thread = 0
        self._connection: tuple[Link, OpenCalls] | None = (link, OpenCalls(link))
        self._connecting = threading.Lock()
        self.fork_socket = fork_socket

    def model_dir(self) -> str:
        return self.directory

    def log(self, level: int, message: str) -> None:
        execution = current_execution.get() or self.only_execution
        token = execution.only_token if execution else 0
        with suppress(InferenceError):  # a record too large for a full arena
            self.notify("log", level=level, message=message, token=token)

    @property
    def is_connected(self) -> bool:
        """A child that the model has forked is not, until it needs to be."""
        return self._connection is not None

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        (block,) = self._connect()[0].allocate([min(size, 1 << 63)])
        return block.view(dtype, shape)

    def way_back(self, method: str) -> NoReturn:
        raise TritonModelException(f"{method}() is for requests that execute() receives")

    def infer(self, request: InferenceRequest, decoupled: bool, blocking: bool) -> BlsCall:
        stalls_loop = blocking and threading.get_ident() == self.loop_thread
        execution = current_execution.get() or self.only_execution
        return self._connect()[1].start(request, decoupled, blocking, stalls_loop, execution)

    def call(self, method: str, **arguments: Any) -> Any:
        answer = self._connect()[0].ask(doorbell.CALL, doorbell.pack_call(method, arguments))
        if isinstance(answer, InferenceError):
            raise TritonModelException(answer.message)
        return answer

    def notify(self, method: str, **arguments: Any) -> None:
        self._connect()[0].post(doorbell.CALL, doorbell.pack_call(method, arguments))

    def after_fork(self) -> None:
        """In the child: leave the parent's link alone, and get another if one is ever needed."""
        if self._connection is not None:
            self._connection[0].disown()
        self._connection, self._connecting, self.loop_thread = None, threading.Lock(), 0

    def move_to(self, link: Link, fork_socket: socket.socket) -> None:
        """In a template's fork, which is a stub of its own. What the model has made still works."""
        if self.fork_socket is not None:
            self.fork_socket.close()
        self._connection, self.fork_socket = (link, OpenCalls(link)), fork_socket

    def _connect(self) -> tuple[Link, OpenCalls]:
        return self._connection or self._reconnect()

    def _reconnect(self) -> tuple[Link, OpenCalls]:
        with self._connecting:
            if self._connection is None:
                if self.fork_socket is None:
                    raise TritonModelException("a forked child of this process has no host")
                ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with theirs:
                    socket.send_fds(self.fork_socket, [b"\0"], [theirs.fileno()])
                link = Link(ours, lambda: os._exit(1))
                self._connection = (link, OpenCalls(link))
            return self._connection
