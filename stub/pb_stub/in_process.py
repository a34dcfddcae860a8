"""A stub as a thread of its host: the same link and worker, with nothing process-wide."""

from __future__ import annotations

import os
import socket
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NoReturn

from pb_stub.added.functions import as_model
from pb_stub.link import Link
from pb_stub.private_modules import PrivateModules
from pb_stub.sources import Sources
from pb_stub.stub_host import StubHost
from pb_stub.worker import Worker, exit_code
from triton_python_backend_utils import _host


class _ThreadLink(Link):
    """Where a process would exit, each of the model's threads gets an error."""

    is_process = False

    def __init__(self, sock: socket.socket) -> None:
        self.on_hangup: Callable[[], object] = lambda: None
        super().__init__(sock, _hang_up)

    def give_up(self, error: BaseException) -> None:
        if not isinstance(error, BrokenPipeError):
            traceback.print_exception(error)
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # at which the host replaces the stub

    def _read(self) -> None:
        super()._read()
        self.on_hangup()


def _hang_up() -> NoReturn:
    raise BrokenPipeError("the runtime has stopped this model")


def run(
    doorbell: socket.socket,
    fork_socket: socket.socket,
    sources: int,
    added: tuple[object, bool] | None,
    lent_blocks: list[object],
    on_exit: Callable[[int], None],
) -> None:
    """Serve until finalized or hung up on, and report the code that a process would exit with.

    `added` is the object that is the model, if no file is, and whether it is async.
    `lent_blocks` is kept for as long as the model keeps anything that it was lent.
    """
    try:
        link = _ThreadLink(doorbell)
    except BrokenPipeError:
        doorbell.close()
        fork_socket.close()
        os.close(sources)
        return on_exit(1)
    # The model's threads may outlive this one, so the sockets last as long as the link does.
    weakref.finalize(link, doorbell.close)
    weakref.finalize(link, fork_socket.close)
    weakref.finalize(link.releases, lent_blocks.clear)
    host = StubHost(link, fork_socket)
    _living().add(host)
    _host.of_context.set(host)
    modules = PrivateModules(host, kept := Sources(sources))
    worker = Worker(link, host, kept, (lambda _: as_model(*added)) if added else modules.load_model)
    link.on_hangup = worker.interrupt
    code = _serve(worker)
    modules.close()
    on_exit(code)  # first, or the host would take the hang-up for the cause
    with suppress(OSError):
        doorbell.shutdown(socket.SHUT_RDWR)
    worker.close()


def _serve(worker: Worker) -> int:
    try:
        worker.serve()
    except SystemExit as exit:
        return exit_code(exit)
    except BrokenPipeError:
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


@cache
def _living() -> weakref.WeakSet[StubHost]:
    living: weakref.WeakSet[StubHost] = weakref.WeakSet()

    def after_fork() -> None:
        for host in living:
            host.after_fork()

    os.register_at_fork(after_in_child=after_fork)
    return living
