"""Where a stub is while one native call keeps the GIL, and so keeps its sampler from running.

The thread gets a signal on which it writes its own stack. Only a thread that has computed for a
while without once sleeping gets it, since a signal would cut a sleep short.
"""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from pb_runtime import linux
from pb_runtime.profiling.samples import CodeSite
from pb_runtime.wire.doorbell import STACK_FILE, STACK_SIGNAL

_FRAME = re.compile(r'^  File "(.*)", line (\d{1,9}) in (.*)$', re.MULTILINE)
_OURS = re.compile(r"/(?:pb_runtime|pb_stub|(?:triton|c)_python_backend_utils)/(?!backends/)")
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})")
_WRITE_SECONDS = 0.1
_MOST_THREADS = 4
_LONGEST_DUMP = 128 * 1024
_LONGEST_SOURCE = 1 << 20
_LONGEST_TEXT = 300


def computing_threads(pid: int) -> dict[int, str]:
    """Those that are running and would take the signal, each with how often it has slept."""
    try:
        threads = sorted(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return {}
    return {thread: sleeps for thread in threads if (sleeps := _sleeps(pid, thread))}


def stack_of(pid: int, earlier: dict[int, str], folder: Path) -> tuple[CodeSite, ...]:
    """`earlier` is from `computing_threads`. Empty if no thread can safely be asked."""
    with suppress(OSError, StopIteration), open(_stack_file(pid), "rb", buffering=0) as file:
        for thread, sleeps in list(earlier.items())[:_MOST_THREADS]:
            start = file.seek(0, os.SEEK_END)
            if _sleeps(pid, thread) == sleeps:
                linux.tgkill(pid, thread, STACK_SIGNAL)
                time.sleep(_WRITE_SECONDS)
                dump = os.pread(file.fileno(), _LONGEST_DUMP, start).decode("ascii", "replace")
                if sites := _parse(dump, folder):
                    return sites
    return ()


def _sleeps(pid: int, thread: int) -> str:
    with suppress(OSError, KeyError, ValueError):
        text = Path(f"/proc/{pid}/task/{thread}/status").read_text(errors="replace")
        status = dict(re.findall(r"^(\w+):\s+(\w+)", text, re.MULTILINE))
        taken = int(status["SigCgt"], 16) & ~int(status["SigBlk"], 16)
        if status["State"] == "R" and taken >> (STACK_SIGNAL - 1) & 1:
            return str(status["voluntary_ctxt_switches"])
    return ""


def _stack_file(pid: int) -> Path:
    def is_it(link: Path) -> bool:
        with suppress(OSError):
            return os.readlink(link) == f"/memfd:{STACK_FILE} (deleted)"
        return False

    return next(filter(is_it, Path(f"/proc/{pid}/fd").iterdir()))


def _parse(dump: str, folder: Path) -> tuple[CodeSite, ...]:
    sites: list[CodeSite] = []
    for file, line, function in reversed(_FRAME.findall(dump)[:100]):
        file, function = _unescape(file), _unescape(function)
        is_own = file.startswith(f"{folder}/") and "-packages/" not in file and "/../" not in file
        if is_own and not any(site.is_own for site in sites):
            sites.clear()  # they only started the thread, or run its event loop
        if is_own or not _OURS.search(file):
            source = _source(file, int(line)) if is_own else ""
            sites.append(CodeSite(file, function, int(line), source, is_own))
    return tuple(sites)


def _unescape(text: str) -> str:
    text = _ESCAPE.sub(lambda found: chr(int(found[0][2:], 16)), text)
    return text.encode(errors="backslashreplace").decode()[-_LONGEST_TEXT:]


def _source(file: str, line: int) -> str:
    with suppress(OSError, IndexError, ValueError):
        if os.path.isfile(file):
            with open(file, encoding="utf-8", errors="replace") as text:
                return text.read(_LONGEST_SOURCE).split("\n")[line - 1].strip()[:_LONGEST_TEXT]
    return ""
