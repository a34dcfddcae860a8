"""A stub that is a process: how it joins its host, and how it ends."""

from __future__ import annotations

import atexit
import os
import socket
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, NoReturn, TypeVar

from pb_stub import appearance, last_words
from pb_stub.link import Link
from pb_stub.loader import load_model
from pb_stub.sources import Sources
from pb_stub.stub_host import StubHost
from pb_stub.worker import Worker, exit_code
from triton_python_backend_utils import _host

AnyWorker = TypeVar("AnyWorker", bound=Worker)


class Descriptors(NamedTuple):
    doorbell: int
    fork_socket: int
    lifeline: int
    last_words: int
    sources: int


def connect(descriptors: Descriptors) -> tuple[Link, socket.socket]:
    last_words.write_to(descriptors.last_words)
    link = Link(socket.socket(fileno=descriptors.doorbell), lambda: os._exit(1))
    return link, socket.socket(fileno=descriptors.fork_socket)


def make_worker(kind: type[AnyWorker], descriptors: Descriptors) -> AnyWorker:
    link, fork_socket = connect(descriptors)
    _host.install(host := StubHost(link, fork_socket))
    appearance.retitle(os.environ.pop("PB_STUB_TITLE", "pb-stub"))
    if os.environ.pop("PB_STUB_LOGS", ""):
        appearance.forward_logging(host)
    os.register_at_fork(after_in_child=partial(last_words.write_to, 2))
    os.register_at_fork(after_in_child=host.after_fork)
    sources = Sources(descriptors.sources)
    return kind(link, host, sources, partial(load_model, sources, descriptors.sources))


def serve_and_exit(make: Callable[[], Worker]) -> NoReturn:
    """It leaves by `os._exit`, so that a model's threads cannot hold it up."""
    code = 0
    try:
        make().serve()
        atexit._run_exitfuncs()
    except SystemExit as exit:
        code = exit_code(exit)
    except BaseException as error:
        last_words.exit_after(error)
    finally:
        os._exit(code)
