"""What a stub and its children print, line by line, for a host whose log takes it."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from functools import partial

OnLine = Callable[[str], None]

_LONGEST_LINE = 64 << 10  # characters; a longer one comes in pieces
# A model that prints without end is slowed down by its pipe, and leaves the host its GIL.
_LINES_AT_ONCE, _REST_SECONDS = 64, 0.002


class OutputReader(threading.Thread):
    """Close `writable` once the stub has it. The thread ends when the last writer does."""

    def __init__(self, on_line: OnLine) -> None:
        super().__init__(name="pb-output", daemon=True)
        self._on_line = on_line
        self._readable, self.writable = os.pipe()
        try:
            self.start()
        except RuntimeError:
            os.close(self._readable)
            os.close(self.writable)
            raise

    def run(self) -> None:
        with open(self._readable, encoding="utf-8", errors="backslashreplace") as pipe:
            for count, line in enumerate(iter(partial(pipe.readline, _LONGEST_LINE), ""), 1):
                if text := line.rstrip("\n"):
                    self._on_line(text)
                if not count % _LINES_AT_ONCE:
                    time.sleep(_REST_SECONDS)
