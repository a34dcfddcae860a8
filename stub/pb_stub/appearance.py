"""How a stub shows to an operator: its line in `ps`, and its model's lines in a server's log."""

from __future__ import annotations

import ctypes
import logging
import sys
import traceback
from pathlib import Path
from typing import Any

from pb_stub import link
from pb_stub.stub_host import StubHost

_ARGUMENTS_AT = 45  # in /proc/PID/stat, among the fields after the command's name


def retitle(title: str) -> None:
    """`ps` reads the memory that held the arguments, of which Python has its own copy."""
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    start, end = map(int, fields[_ARGUMENTS_AT : _ARGUMENTS_AT + 2])
    if room := end - start:  # a sandbox may not say
        text = title.encode(errors="replace")[: room - 1]
        ctypes.memmove(start, text.ljust(room, b"\0"), room)


def forward_logging(host: StubHost) -> None:
    """What `logging` would print goes to the host whole, with its level and its request.

    A handler of our own on the root logger would make the model's `basicConfig` do nothing.
    """
    usual = logging.StreamHandler.emit

    def emit(handler: Any, record: logging.LogRecord) -> None:
        is_printed = handler.stream in (sys.__stdout__, sys.__stderr__)
        if not (is_printed and host.is_connected) or _interrupts_link():
            return usual(handler, record)
        level = min(max(record.levelno // 10 * 10, logging.INFO), logging.ERROR)
        try:
            host.log(level, handler.format(record).encode(errors="backslashreplace").decode())
        except Exception:
            handler.handleError(record)

    logging.StreamHandler.emit = emit  # type: ignore[method-assign, assignment]


def _interrupts_link() -> bool:
    """Whether this is a signal handler or a finalizer, which could wait for its own thread."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_filename == link.__file__ for frame, _ in frames)
