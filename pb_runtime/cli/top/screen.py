"""The two ways to show the table: once, and live until `q`."""

from __future__ import annotations

import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

from pb_runtime.cli.endpoint import NoAnswer
from pb_runtime.cli.top.rows import ORDERS, Overview, rows_of
from pb_runtime.cli.top.source import OverviewSource
from pb_runtime.cli.top.table import heading, table
from pb_runtime.profiling.text import printable

_RESIZE_SECONDS = 0.2  # between two looks at the terminal's size


def print_once(
    console: Console, source: OverviewSource, seconds: float, order: str = "p99", pattern: str = "*"
) -> None:
    """From two readings, `seconds` apart. A console that records can export the picture."""
    earlier = source.read()
    time.sleep(seconds)
    now = source.read()
    rows = rows_of(earlier, now, order, pattern)
    top = heading(printable(source.url), now, rows, console.width)
    console.print(_page([*top, *table(rows, order, console.width, None)]), crop=False)


def watch(
    console: Console, source: OverviewSource, seconds: float, order: str, pattern: str
) -> None:
    """Only the first reading may fail. After that it waits for the server to come back."""
    view = LiveView(source, order, pattern)
    # SIGTERM would otherwise leave the terminal on the other screen, with no cursor and no echo.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with _keyboard() as key_within, Live(console=console, screen=True, auto_refresh=False) as live:
        due = time.monotonic() + seconds
        while True:
            size, key = console.size, b""
            live.update(view.draw(console), refresh=True)
            while not key and console.size == size and (left := due - time.monotonic()) > 0:
                key = key_within(min(left, _RESIZE_SECONDS))
            if key in (b"q", b"Q"):
                return
            if key == b"s":
                view.order = ORDERS[(ORDERS.index(view.order) + 1) % len(ORDERS)]
            if time.monotonic() >= due:
                view.update()
                due = time.monotonic() + seconds


class LiveView:
    def __init__(self, source: OverviewSource, order: str, pattern: str) -> None:
        self.order = order
        self._source = source
        self._pattern = pattern
        self._earlier: Overview | None = None
        self._now = source.read()
        self._answered_at = time.strftime("%X")
        self._restarted_at = ""
        self._problem = ""

    def update(self) -> None:
        try:
            self._earlier, self._now = self._now, self._source.read()
        except NoAnswer as error:
            self._problem = str(error)
            return
        self._problem, self._answered_at = "", time.strftime("%X")
        if self._earlier["run"] != self._now["run"]:
            self._restarted_at = self._answered_at

    def draw(self, console: Console) -> Text:
        width, height = console.size
        rows = rows_of(self._earlier, self._now, self.order, self._pattern)
        lines = heading(printable(self._source.url), self._now, rows, width)
        if self._problem:
            notice = f"No answer since {self._answered_at}; still trying. {self._problem}"
            lines += Text(notice, "bold red").wrap(console, width)
        elif self._restarted_at:
            lines.append(
                Text(f"The server restarted; it was back at {self._restarted_at}", "yellow")
            )
        body = table(rows, self.order, width, height - len(lines) - 1)
        for line in body if self._problem else ():
            line.stylize("dim")
        keys = Text(f"q quit   s sort: {self.order}   latencies: the last minute", "dim")
        return _page([*lines, *body, *[Text()] * (height - len(lines) - len(body) - 1), keys])


def _page(lines: list[Text]) -> Text:
    return Text("\n", no_wrap=True, overflow="crop").join(lines)


@contextmanager
def _keyboard() -> Iterator[Callable[[float], bytes]]:
    """Gives what waits that many seconds for a key, and returns it or nothing."""
    watched = [0] if os.isatty(0) else []

    def key_within(seconds: float) -> bytes:
        is_pressed = select.select(watched, [], [], seconds)[0]
        return os.read(0, 1) or b"q" if is_pressed else b""  # nothing comes once it has hung up

    if not watched:
        yield key_within
        return
    modes = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield key_within
    finally:
        termios.tcsetattr(0, termios.TCSAFLUSH, modes)
