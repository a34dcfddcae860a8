"""Building a model's environment from its requirements, with uv.

uv leads a process group, which ends when the load is given up, and when the host dies.
Everything that it says has its credentials removed before it goes anywhere.
"""

from __future__ import annotations

import fcntl
import math
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from pb_runtime.errors import DeadlineExceeded
from pb_runtime.log import model_log

from .environment_cache import make_once
from .requirements import FOR_THE_STUB, Requirements

_LOOK_SECONDS = 0.1
_LONGEST_SILENCE = 15.0
_MOST_LINES, _LONGEST_LINE = 100, 1 << 16
_ATTEMPTS = 3
_FAILURE_MARKS = ("error:", "\N{MULTIPLICATION SIGN}")
_finding = threading.Lock()  # uv asks sysconfig, which is not thread-safe before Python 3.12


class _FilesChanged(Exception):
    """What was installed may not be what the key stands for."""


class Installer:
    """One load's. `require_open` raises once the load is no longer wanted."""

    def __init__(self, model: str, seconds: float | None, require_open: Callable[[], None]) -> None:
        self._model = model
        self._seconds = seconds or math.inf
        self._require_open = require_open
        self._started = self._last_news = time.monotonic()
        self._uv: subprocess.Popen[bytes] | None = None

    def environment_for(self, file: Path) -> Path:
        """Block until the venv exists. Raises ValueError, OSError or InferenceError."""
        wait = partial(self._go_on, "waiting for another build of the same environment")
        for _ in range(_ATTEMPTS):
            wanted = Requirements(file)
            with suppress(_FilesChanged):
                return make_once(wanted.key, partial(self._build, wanted), wait)
        raise ValueError("it, or a file that it names, keeps changing during the build")

    def kill(self) -> None:
        """Any thread may call this. It does not block."""
        if (uv := self._uv) is not None and uv.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(uv.pid, signal.SIGKILL)

    def _build(self, wanted: Requirements, folder: Path) -> None:
        self._tell(f"building the environment of {wanted.file} in {folder}")
        create = ["venv", "--quiet", "--no-project", "--python", sys.executable, str(folder)]
        self._run(wanted, create, folder / "bin/python")
        install = ["pip", "install", "--python", str(folder / "bin/python"), *wanted.additions]
        install.append(f"--requirement=./{wanted.file.name}")
        if wanted.has_source_folders:  # uv's own cache looks only at their project files
            install.append("--reinstall")
        python = f"python{sys.version_info.major}.{sys.version_info.minor}"
        self._run(wanted, install, folder / "lib" / python / "site-packages/numpy")
        if Requirements(wanted.file).key != wanted.key:
            raise _FilesChanged
        self._tell(f"built the environment in {time.monotonic() - self._started:.1f} s")

    def _run(self, wanted: Requirements, arguments: list[str], product: Path) -> None:
        self._go_on("starting uv")
        said: deque[str] = deque(maxlen=_MOST_LINES)
        has_failed = False
        with ExitStack() as stack:
            uv = self._start(arguments, wanted.file.parent, stack)
            for line in map(wanted.without_secrets, self._lines(uv)):
                if not has_failed and (has_failed := line.lstrip().startswith(_FAILURE_MARKS)):
                    said.clear()  # the log has the progress, and the error gets the rest
                said.append(line)
                if not has_failed:
                    self._tell(f"uv: {line.strip()}")
            status = uv.wait()
        self._require_open()
        # In a host that ignores SIGCHLD, every status reads as 0.
        if status or has_failed or not product.exists():
            how = f"was killed by signal {-status}" if status < 0 else "failed"
            if any(FOR_THE_STUB in line for line in said):
                said.append(f"pb-runtime adds {FOR_THE_STUB}, which every model's process needs.")
            raise ValueError("\n".join([f"uv {how}:", *said]))

    def _start(self, arguments: list[str], cwd: Path, stack: ExitStack) -> subprocess.Popen[bytes]:
        lifeline, ours = os.pipe()
        stack.callback(os.close, ours)
        try:
            self._uv = uv = subprocess.Popen(
                [_find_uv(), "--color=never", *arguments],
                cwd=cwd,
                env=os.environ | {"UV_NO_WRAP": "1"},  # a wrapped secret would not be recognized
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[lifeline],
                start_new_session=True,
            )
            stack.enter_context(uv)
            stack.callback(self.kill)
            # As with a stub, the kernel kills the group when our end of this pipe closes.
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -uv.pid)
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        finally:
            os.close(lifeline)
        return uv

    def _lines(self, uv: subprocess.Popen[bytes]) -> Iterator[str]:
        assert uv.stdout is not None
        output, rest = select.poll(), b""
        output.register(uv.stdout, select.POLLIN)
        while True:
            self._go_on("still building the environment")
            if not output.poll(_LOOK_SECONDS * 1000):
                continue
            chunk = os.read(uv.stdout.fileno(), _LONGEST_LINE)
            *lines, rest = (rest[:_LONGEST_LINE] + (chunk or b"\n")).split(b"\n")
            yield from (line.decode(errors="replace") for line in lines if line.strip())
            if not chunk:
                return

    def _go_on(self, doing: str) -> None:
        self._require_open()
        now = time.monotonic()
        if now - self._started > self._seconds:
            raise DeadlineExceeded(f"overran its PB_LOAD_TIMEOUT of {self._seconds:g} s, {doing}")
        if now - self._last_news > _LONGEST_SILENCE:
            self._tell(f"{doing}, after {now - self._started:.0f} s")

    def _tell(self, news: str) -> None:
        self._last_news = time.monotonic()
        model_log(self._model).info("%s", news, about={"model": self._model})


def _find_uv() -> str:
    try:
        from uv import find_uv_bin

        with _finding:
            return find_uv_bin()
    except (ImportError, FileNotFoundError):
        raise ValueError("it needs the 'uv' extra; run: pip install 'pb-runtime[uv]'") from None
