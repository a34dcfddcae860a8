"""The way to the application's log handlers, which may be slow, may be stuck, or may raise.

So they never run on a thread that serves requests. A record is queued, and one thread of its own
hands it to `logging`. Each logger may have only so many bytes waiting. What does not fit is
dropped and counted, so one model's flood loses no line of another's.

Queueing takes no lock, so it is safe under any lock and in a signal handler.
"""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from pb_runtime.queues import Empty, SimpleQueue

MOST_WAITING_BYTES = 16 << 20
_RECORD_BYTES = 256  # besides its text
# A caller does not wait for handlers that took longer than this over their latest record.
_PROMPT_SECONDS = 0.04

# Where they are known: model, version, instance, request_id and trace_id.
About = Mapping[str, str]
_NOTHING: About = {}


class Log:
    """Stands in for the `logging` logger of the same name."""

    def __init__(self, name: str) -> None:
        self.logger = logging.getLogger(name)
        self.dropped = self.drops_reported = 0
        self.bytes_added = self.bytes_handled = 0

    def info(self, message: str, *arguments: object, about: About = _NOTHING) -> None:
        self.add(logging.INFO, message, *arguments, about=about)

    def warning(self, message: str, *arguments: object, about: About = _NOTHING) -> None:
        self.add(logging.WARNING, message, *arguments, about=about)

    def error(
        self, message: str, *arguments: object, event: str = "", about: About = _NOTHING
    ) -> None:
        self.add(logging.ERROR, message, *arguments, event=event, about=about)

    def exception(self, message: str, error: BaseException) -> None:
        """The traceback goes as text, since its frames would pin arena blocks."""
        self.error("%s\n%s", message, "".join(traceback.format_exception(error)).rstrip())

    def add(
        self, level: int, message: str, *arguments: object, event: str = "", about: About = _NOTHING
    ) -> None:
        """The record gets `about` as `pb_about`, and `event`, which is its kind, as `pb_event`."""
        if not self.logger.isEnabledFor(level):
            return
        size = _RECORD_BYTES + sum(len(str(argument)) for argument in (*arguments, *about.values()))
        waiting = self.bytes_added - self.bytes_handled
        if waiting and waiting + size > MOST_WAITING_BYTES:
            self.dropped += 1
            return
        self.bytes_added += size
        busy_logs.add(self)
        extra = {key: value for key, value in (("pb_event", event), ("pb_about", about)) if value}
        record = _Record(self, level, message, arguments, extra, time.time(), self.bytes_added)
        if (writer := _state().writer) is None:  # no runtime is open, so nothing can be held up
            record.handle()
        else:
            writer.records.put(record)


@dataclass(slots=True)
class _Record:
    log: Log
    level: int
    message: str
    arguments: tuple[object, ...]
    extra: Mapping[str, object]
    created: float
    bytes_added: int  # by its logger, up to and including this one

    def handle(self) -> None:
        log = self.log
        self._emit(self.level, self.message, self.arguments, self.extra)
        log.bytes_handled = max(log.bytes_handled, self.bytes_added)
        if log.bytes_handled < log.bytes_added:
            return
        busy_logs.discard(log)
        if log.bytes_handled < log.bytes_added:  # another thread has just added a record
            busy_logs.add(log)
        if count := log.dropped - log.drops_reported:
            log.drops_reported += count
            text = "%d log records were dropped, because the log's handlers could not keep up"
            self._emit(logging.WARNING, text, (count,), {})

    def _emit(
        self, level: int, message: str, arguments: tuple[object, ...], extra: Mapping[str, object]
    ) -> None:
        logger = self.log.logger
        try:
            record = logger.makeRecord(
                logger.name, level, "", 0, message, arguments, None, None, extra
            )
            record.created, record.msecs = self.created, self.created % 1 * 1000
            logger.handle(record)
        except BaseException:  # a handler's failure is reported as `logging` reports its own
            if logging.raiseExceptions:
                with suppress(Exception):
                    traceback.print_exc(file=sys.stderr)


class _Writer(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="pb-log", daemon=True)
        # Besides records, it holds the queues of those who wait to get this far, and a last None.
        self.records: SimpleQueue[_Record | SimpleQueue[None] | None] = SimpleQueue()
        self.current: _Record | None = None
        self.is_prompt = True

    def run(self) -> None:
        while (item := self.records.get()) is not None:
            if isinstance(item, _Record):
                self.current, started = item, time.monotonic()
                item.handle()
                self.current, self.is_prompt = None, time.monotonic() - started < _PROMPT_SECONDS
            else:
                item.put(None)

    def wait(self, seconds: float) -> bool:
        """Whether all the records that are queued now were handled within `seconds`."""
        if seconds > 0 and threading.current_thread() is not self:
            self.records.put(reached := SimpleQueue[None]())
            with suppress(Empty):
                reached.get(timeout=seconds)
                return True
        return False


class _State:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Also for a forked child, which has neither the writer nor the parent's runtimes."""
        self.writer: _Writer | None = None
        self.users: set[object] = set()
        self.changing = threading.RLock()
        for each in _logs.values():
            each.bytes_handled = each.bytes_added


@cache
def _state() -> _State:
    state = _State()
    os.register_at_fork(after_in_child=state.reset)
    return state


_logs: dict[str, Log] = {}
busy_logs: set[Log] = set()  # those that have records waiting


def get_log(name: str = "pb_runtime") -> Log:
    return _logs.get(name) or _logs.setdefault(name, Log(name))


def model_log(model: str) -> Log:
    return get_log(f"pb_runtime.model.{model}")


log = get_log()


def dropped_records() -> int:
    return sum(each.dropped for each in list(_logs.values()))


def start_writing(user: object) -> None:
    """Queue records for as long as any user has not stopped. Raises RuntimeError for no thread."""
    state = _state()
    with state.changing:
        if state.writer is None:
            writer = _Writer()
            writer.start()
            state.writer = writer
        state.users.add(user)


def stop_writing(user: object, deadline: float) -> None:
    """Block until the queue is empty, the handlers stall for a second, or `deadline` comes."""
    state = _state()
    with state.changing:
        state.users.discard(user)
        writer = state.writer
    if writer is None:
        return
    current = writer.current
    while not (is_empty := writer.wait(min(max(deadline - time.monotonic(), 0.1), 1))):
        if current is (current := writer.current) or time.monotonic() > deadline:
            break
    with state.changing:
        # A writer that is stuck stays, or the next record would block whoever logs it.
        if is_empty and not state.users and state.writer is writer:
            state.writer = None
            writer.records.put(None)


def catch_up(model: str | None, seconds: float) -> None:
    """Let prompt handlers see what `model` and the runtime have logged, before a caller goes on.

    A test that reads its log right after a call relies on this. Slow handlers are not waited for.
    With None for the model, every model's records count.
    """
    writer = _state().writer
    if writer is None or not writer.is_prompt:
        return
    if busy_logs & {log, _logs.get(f"pb_runtime.model.{model}")} or (busy_logs and model is None):
        current = writer.current
        writer.wait(seconds - (time.time() - current.created if current else 0))
