"""Showing how far downloads are: a bar for each on a terminal, and otherwise lines in the log."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

from rich import progress
from rich.console import Console
from rich.filesize import decimal

from pb_runtime.log import get_log

_LINE_SECONDS = 5.0

log = get_log("pb_runtime.buckets")
_changing_bars = threading.Lock()

Advance = Callable[[int], None]  # takes the bytes that have come, on any thread


@contextmanager
def shown(url: str, count: int, size: int) -> Iterator[Advance]:
    started = time.monotonic()
    files = "1 file" if count == 1 else f"{count} files"
    log.info("downloading %s: %s, %s", url, files, decimal(size))
    # Not `sys.stderr`, which is a proxy while another model's bar is shown.
    with (_bar if _bars().console.file.isatty() else _lines)(url, size) as advance:
        yield advance
    log.info("downloaded %s in %.1f s", url, time.monotonic() - started)


@contextmanager
def _lines(url: str, size: int) -> Iterator[Advance]:
    lock, done, last_line = threading.Lock(), 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, last_line
        with lock:
            done += count
            if done < size and time.monotonic() - last_line >= _LINE_SECONDS:
                last_line = time.monotonic()
                log.info("downloading %s: %s of %s", url, decimal(done), decimal(size))

    yield advance


@contextmanager
def _bar(url: str, size: int) -> Iterator[Advance]:
    with _changing_bars:
        bars = _bars()
        task = bars.add_task(url.rpartition("/")[2], total=size)
        bars.start()
    try:
        yield partial(bars.advance, task)
    finally:
        with _changing_bars:
            bars.remove_task(task)
            if not bars.tasks:
                bars.stop()


@cache
def _bars() -> progress.Progress:
    """A terminal has room for one live display, so the models that download at once share it."""
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
