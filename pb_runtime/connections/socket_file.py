"""The file of a listening socket. A stale one is replaced, and anything else is left alone."""

from __future__ import annotations

import fcntl
import os
import socket
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pb_runtime.errors import Code, InferenceError

_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid
# A host has its folder's lock for a moment. Another program may have it for good.
_TURN_SECONDS = 2.0


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def peer_of(sock: socket.socket) -> tuple[int, int]:
    """The pid and uid of the process at the other end. The pid is 0 if it cannot be seen."""
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(credentials)
    return pid, uid


def reason_of(error: OSError) -> str:
    return error.strerror or str(error)


class SocketFile:
    def __init__(self, path: Path) -> None:
        """Raises InferenceError now if the path is taken, so that no load is in vain."""
        self.path = path
        self._identity: os.stat_result | None = None
        with self._turn():
            self._require_free()
        if not os.access(path.parent, os.W_OK, effective_ids=True):
            raise self._refusal("this user cannot write to its folder", Code.INVALID_ARG)

    def listen(self, mode: int) -> socket.socket:
        with self._turn(), ExitStack() as undo:
            self._require_free()
            self.path.unlink(missing_ok=True)
            listening = undo.enter_context(new_socket())
            listening.bind(str(self.path))
            self._identity = self.path.lstat()
            self.path.chmod(mode)  # nobody can connect before `listen`
            listening.listen(socket.SOMAXCONN)
            listening.setblocking(False)
            undo.pop_all()
        return listening

    def remove(self) -> None:
        """Call it while the socket is open, so that no other host can be taking its place."""
        with suppress(OSError):
            if self._identity and os.path.samestat(self._identity, self.path.lstat()):
                self.path.unlink()
        self._identity = None

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Of two hosts that start together, the second finds the first one's socket alive."""
        try:
            folder = os.open(self.path.parent, os.O_RDONLY | os.O_DIRECTORY)
            try:
                _try_to_lock(folder)
                yield
            finally:
                fcntl.flock(folder, fcntl.LOCK_UN)  # a fork may have the descriptor too
                os.close(folder)
        except OSError as error:
            raise self._refusal(reason_of(error), Code.INVALID_ARG) from None

    def _require_free(self) -> None:
        if os.path.lexists(self.path) and not stat.S_ISSOCK(self.path.lstat().st_mode):
            raise self._refusal("something is there that is not a socket", Code.ALREADY_EXISTS)
        with new_socket() as probe:
            probe.setblocking(False)
            try:
                probe.connect(str(self.path))
            except (FileNotFoundError, ConnectionRefusedError):
                return
            except OSError as error:
                # A socket of another type, or one whose queue is full, is alive too.
                if error.errno is None or isinstance(error, PermissionError):
                    raise
            pid, _ = peer_of(probe)
        why = "another process is listening there" + (f" (pid {pid})" if pid else "")
        if pid == os.getpid():  # a notebook's cell that is run again, say
            why = "this process is listening there already; close its earlier runtime first"
        raise self._refusal(why, Code.ALREADY_EXISTS)

    def _refusal(self, why: str, code: Code) -> InferenceError:
        return InferenceError(f"cannot listen on {self.path}: {why}", code)


def _try_to_lock(folder: int) -> None:
    deadline = time.monotonic() + _TURN_SECONDS
    while time.monotonic() < deadline:
        try:
            return fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.01)
