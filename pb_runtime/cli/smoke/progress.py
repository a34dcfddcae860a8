"""What a smoke test says on stderr while it runs: the models' logs, and what is taking long."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pb_runtime.cli.smoke.findings import ModelFindings
from pb_runtime.errors import InferenceError

FIRST_NEWS_SECONDS = 2.0
_LONGEST_SILENCE = 15.0


class Progress:
    def __init__(self) -> None:
        self.doing: Callable[[], str] = str

    @contextmanager
    def shown(self) -> Iterator[None]:
        done = threading.Event()
        thread = threading.Thread(target=self._tell, args=(done,), name="pb-progress", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _tell(self, done: threading.Event) -> None:
        started, pause = time.monotonic(), FIRST_NEWS_SECONDS
        while not done.wait(pause):
            if doing := self.doing():
                print(f"[{time.monotonic() - started:.0f} s] {doing}", file=sys.stderr)
            pause = min(pause * 1.5, _LONGEST_SILENCE)


class _Log(logging.StreamHandler):  # type: ignore[type-arg]
    """The log is the only news of a failed finalize(), and of what a stub's audit finds."""

    def __init__(self, models: dict[str, ModelFindings]) -> None:
        super().__init__()
        self._models = models

    def emit(self, record: logging.LogRecord) -> None:
        match getattr(record, "pb_event", ""), record.args:
            case "finalize", (str(name), InferenceError() as error):
                self._models.setdefault(name, ModelFindings(name)).fail("finalize", error)
            case "audit", (str(finding),) if _source(record) in self._models:
                notes = self._models[_source(record)].on_triton
                notes[:] = dict.fromkeys([*notes, finding])
            case "load", _:  # the report shows it
                pass
            case _ if record.name != "pb_runtime" or record.levelno >= logging.WARNING:
                super().emit(record)

    def format(self, record: logging.LogRecord) -> str:
        return f"{record.levelname} [{_source(record)}] {super().format(record)}"


def _source(record: logging.LogRecord) -> str:
    return record.name.removeprefix("pb_runtime.model.")


@contextmanager
def logs_shown(models: dict[str, ModelFindings]) -> Iterator[None]:
    logger = logging.getLogger("pb_runtime")
    requests = logging.getLogger("pb_runtime.requests")  # the report has those
    handler, levels = _Log(models), (logger.level, requests.level)
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    requests.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(levels[0])
        requests.setLevel(levels[1])
