"""A stub's operating-system process: how it starts, and how it ended.

The stub leads a process group of its own, and the whole group ends with it.
It holds the read end of a *lifeline* pipe, armed so that the kernel kills that
group when the host's end closes, however the host dies.
"""

from __future__ import annotations

import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from pb_runtime import linux
from pb_runtime.host.channel import socket_pair
from pb_runtime.host.descendants import Descendants
from pb_runtime.host.model_object import KeptObject, ModelObject, PickledObject
from pb_runtime.host.output import OnLine, OutputReader
from pb_runtime.host.thread import StubThread
from pb_runtime.wire.structs import WIRE_VERSION

# What a stub imports from the host's installation, each by its own path.
_PACKAGES = (
    "pb_runtime",
    "pb_stub",
    "triton_python_backend_utils",
    "c_python_backend_utils",
    "msgpack",
)
# A stub has the descriptor of its pickled model here, until it has read that.
OBJECT_VARIABLE = "PB_STUB_OBJECT"
_MOST_LAST_WORDS = 64 * 1024
_OUTPUT_SECONDS = 0.2  # a child that has escaped may keep the pipe open
# pb_stub/boot.py has faulthandler write every thread's stack on it, and then die.
_TRACE_SIGNAL = signal.SIGRTMAX - 2


@dataclass(frozen=True)
class Interpreter:
    executable: str = sys.executable
    environment: dict[str, str | None] = field(default_factory=dict)  # None hides the host's
    in_process: bool = False
    sources: int = -1  # the descriptor of the file that keeps the model's Python sources
    on_line: OnLine | None = None  # without it, the stub prints where the host does
    model: ModelObject | None = None  # that `Runtime.add` was given
    import_path: tuple[str, ...] = ()  # what the stub may import from, as the host does

    def start(self) -> Process | StubThread:
        if not self.in_process:
            return Child(self)
        return StubThread(self.sources, self.model if isinstance(self.model, KeptObject) else None)


class Process(ABC):
    def __init__(self, on_line: OnLine | None) -> None:
        self.exit_fd = -1  # it turns readable when the process has exited
        self._is_reaped = False
        with ExitStack() as ours, ExitStack() as theirs:
            self.doorbell, doorbell = socket_pair(ours, theirs)
            # A child that the model forks hands in a doorbell of its own here.
            self.fork_socket, fork_socket = socket_pair(ours, theirs)
            lifeline, self._lifeline = os.pipe()
            ours.callback(os.close, self._lifeline)
            theirs.callback(os.close, lifeline)
            self._last_words = linux.memfd_create("pb-last-words")
            ours.callback(os.close, self._last_words)

            self._output = output = None
            if on_line is not None:
                self._output = OutputReader(on_line)
                theirs.callback(os.close, output := self._output.writable)

            doors = (doorbell.fileno(), fork_socket.fileno())
            self.pid = self._start((*doors, lifeline, self._last_words), output)
            self._descendants = Descendants(self.pid)
            try:
                self.exit_fd = self._watch_exit()
            except BaseException:
                self.reap()
                raise
            ours.callback(os.close, self.exit_fd)
            self._descriptors = ours.pop_all()

    @abstractmethod
    def has_exited(self) -> bool: ...

    @abstractmethod
    def _start(self, fds: tuple[int, ...], output: int | None) -> int:
        """Block until a process has these descriptors, and return its pid."""

    @abstractmethod
    def _watch_exit(self) -> int: ...

    @abstractmethod
    def _collect(self) -> int | None:
        """Reap it. Returns its code as `subprocess` does, or None if nobody can tell."""

    def kill(self) -> None:
        # Until it is reaped, the stub keeps its group's id from being reused.
        if not self._is_reaped:
            self._descendants.note()
            self._kill_group()
            self._descendants.kill()

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    def kill_with_trace(self) -> None:
        """Have the stub leave its stacks as its last words. It needs no GIL, and may be stopped."""
        if not self._is_reaped:
            self._descendants.note()
            with suppress(ProcessLookupError):
                _signal_main_thread(self.pid, _TRACE_SIGNAL)
                os.kill(self.pid, signal.SIGCONT)

    def note_descendants(self) -> None:
        """Those that exist now will end with the stub, even if they have left its group."""
        if not self._is_reaped:
            self._descendants.note()

    def spare(self, child: int) -> None:
        self._descendants.spare(child)

    def private_bytes(self) -> int:
        return linux.private_bytes(self.pid)

    def reap(self) -> str:
        """End what the exited stub has left behind, and say how it went."""
        self.kill()
        code, self._is_reaped = self._collect(), True
        if code is None:
            return "has ended, and only its template, which ended first, could have said how"
        if code >= 0:
            return f"exited with code {code}"
        try:
            return f"was killed by {signal.Signals(-code).name}"
        except ValueError:
            return f"was killed by signal {-code}"

    def keep(self, lent: Iterable[object]) -> None:
        """A process that has exited needs nothing that it was lent."""
        return None

    def await_output(self) -> None:
        """Block until what the exited process has printed is in the log."""
        if self._output is not None:
            self._output.join(_OUTPUT_SECONDS)

    def last_words(self) -> str:
        """What faulthandler wrote: the Python stack at a native crash."""
        return os.pread(self._last_words, _MOST_LAST_WORDS, 0).decode(errors="replace")

    def close_descriptors(self) -> None:
        self._descriptors.close()


class Child(Process):
    """A stub that the host starts itself."""

    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter
        super().__init__(interpreter.on_line)

    def has_exited(self) -> bool:
        try:
            return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        except ChildProcessError:  # the application ignores SIGCHLD, or has reaped it
            return True

    def _start(self, fds: tuple[int, ...], output: int | None) -> int:
        interpreter, paths = self._interpreter, {name: locate(name) for name in _PACKAGES}
        variables, pickles = os.environ | interpreter.environment, []
        if isinstance(interpreter.model, PickledObject):
            pickles.append(interpreter.model.fd)
            variables[OBJECT_VARIABLE] = str(interpreter.model.fd)
            paths["cloudpickle"] = locate("cloudpickle")  # only the same release reads its pickles
        variables["PB_STUB_PACKAGES"] = json.dumps(paths)
        script, fds = str(Path(paths["pb_stub"]).with_name("boot.py")), (*fds, interpreter.sources)
        self._child = subprocess.Popen(
            [interpreter.executable, "-u", script, str(WIRE_VERSION), *map(str, fds)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=(*fds, *pickles),
            start_new_session=True,
            env={name: value for name, value in variables.items() if value is not None},
        )
        return self._child.pid

    def _watch_exit(self) -> int:
        def wait() -> None:
            with suppress(ChildProcessError):
                os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)

        with suppress(OSError):
            return linux.pidfd_open(self.pid)
        return readable_after(wait, self.pid)

    def _collect(self) -> int:
        return self._child.wait()


def locate(package: str) -> str:
    if package.endswith("python_backend_utils"):
        # In the host, these names may lead to Triton's own modules, or to a test's mocks of them.
        return str(Path(locate("pb_stub")).parents[1] / package / "__init__.py")
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise FileNotFoundError(f"the package {package} is missing; reinstall pb-runtime")
    return spec.origin


def _signal_main_thread(pid: int, number: int) -> None:
    """The hooks run there. With `kill`, any thread of a stopped process may take the signal."""
    try:
        linux.tgkill(pid, pid, number)
    except OSError:  # glibc has tgkill only from 2.30
        os.kill(pid, number)


def readable_after(wait: Callable[[], None], pid: int) -> int:
    """In place of a pidfd, which gVisor and old kernels lack."""
    readable, writable = os.pipe()

    def tell() -> None:
        wait()
        with suppress(BrokenPipeError):
            os.write(writable, b"\0")
        os.close(writable)

    threading.Thread(target=tell, name=f"pb-wait-{pid}", daemon=True).start()
    return readable
