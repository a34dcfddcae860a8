"""How a connection begins. The host speaks first: it refuses, or hands over a tether."""

from __future__ import annotations

import errno
import io
import os
import socket
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from pb_runtime.connections.socket_file import new_socket, reason_of
from pb_runtime.errors import Code, InferenceError
from pb_runtime.wire import structs
from pb_runtime.wire.doorbell import MAX_DATAGRAM
from pb_runtime.wire.structs import GREETING_MAGIC, Doorbell, Greeting

_ONE_FD = socket.CMSG_LEN(4)
_NOT_A_HOST = "what is listening there is not a pb-runtime"


class Welcome(NamedTuple):
    socket: socket.socket
    tether: io.FileIO
    arena_limit: int
    outbox_id: int
    outbox_fd: int


def refusal(why: str) -> bytes:
    return Greeting.pack(GREETING_MAGIC, structs.WIRE_VERSION, True, 0) + why.encode()


def greet(sock: socket.socket, arena_limit: int) -> io.FileIO:
    """Returns the host's end of the tether, which turns readable once the other end has closed."""
    greeting = Greeting.pack(GREETING_MAGIC, structs.WIRE_VERSION, False, arena_limit)
    ours, theirs = os.pipe()
    with io.FileIO(theirs, "w"), ExitStack() as undo:
        tether = undo.enter_context(io.FileIO(ours))
        socket.send_fds(sock, [greeting], [theirs], socket.MSG_NOSIGNAL)
        undo.pop_all()
    return tether


def dial(path: Path, seconds: float) -> Welcome:
    """Block until the host has admitted this process, or raise InferenceError or TimeoutError."""
    try:
        with ExitStack() as undo:
            sock = undo.enter_context(new_socket())
            sock.settimeout(seconds)
            sock.connect(str(path))
            greeting, fds = receive(sock)
            tethers = [undo.enter_context(io.FileIO(fd, "w")) for fd in fds]
            arena_limit = _check(greeting)
            doorbell, outboxes = sock.recv(MAX_DATAGRAM), receive(sock)[1]
            if not (tethers and outboxes):
                raise OSError("the host has hung up, or this process is out of descriptors")
            undo.pop_all()
        return Welcome(sock, tethers[0], arena_limit, Doorbell.unpack(doorbell)[3], outboxes[0])
    except (FileNotFoundError, ConnectionRefusedError):
        why = "no runtime is listening there"
    except PermissionError:
        why = "permission denied; by default, only the host's own user may connect"
    except TimeoutError:
        raise
    except OSError as error:
        why = _NOT_A_HOST if error.errno == errno.EPROTOTYPE else reason_of(error)
    raise InferenceError(f"cannot connect to {path}: {why}", Code.UNAVAILABLE)


def receive(sock: socket.socket) -> tuple[bytes, list[int]]:
    """One datagram, and the descriptor that came with it, which no child will inherit."""
    datagram, ancillary, _, _ = sock.recvmsg(MAX_DATAGRAM, _ONE_FD, socket.MSG_CMSG_CLOEXEC)
    return datagram, [fd for _, _, fds in ancillary for fd in memoryview(fds).cast("i")]


def _check(greeting: bytes) -> int:
    if not greeting:
        raise OSError("the host has hung up")
    if not greeting.startswith(GREETING_MAGIC):
        raise OSError(_NOT_A_HOST)
    _, version, is_refused, limit = Greeting.unpack_from(greeting.ljust(Greeting.size, b"\0"))
    if version != structs.WIRE_VERSION:
        raise OSError(
            f"the host has wire version {version}, and this process has {structs.WIRE_VERSION};"
            " install the same release of pb-runtime for both"
        )
    if is_refused:
        raise OSError(greeting[Greeting.size :].decode(errors="replace"))
    return int(limit)
