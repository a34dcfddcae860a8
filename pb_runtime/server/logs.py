"""The log of `pb-runtime serve`, and the settings that the logging extension changes.

A record may quote a client. Control characters are escaped and further lines are
indented, so nothing that a client sends can pass for a record of its own.
"""

from __future__ import annotations

import json
import logging
import re
import sys
import time
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

from pb_runtime.errors import Code, InferenceError
from pb_runtime.log import About
from pb_runtime.server.plan import switch, whole
from pb_runtime.server.refusals import invalid, shown

FORMATS = ("default", "ISO8601", "json")

_MOST_EARLIER = 64
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class Logs(logging.Formatter):
    def __init__(self, file: str, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.settings: dict[str, Any] = {
            "log_file": file,
            "log_info": True,
            "log_warning": True,
            "log_error": True,
            "log_verbose_level": 0,
            "log_format": "default",
        }
        # A record waits in a queue, so it is written by the settings that held when it was made.
        self._earlier: list[tuple[float, dict[str, Any]]] = []  # each with the time that it ended
        handler = logging.FileHandler(file) if file else logging.StreamHandler(sys.stderr)
        handler.setFormatter(self)
        handler.addFilter(self._wanted)
        logging.getLogger().addHandler(handler)
        logging.captureWarnings(True)
        self.update(settings)

    def update(self, changes: Mapping[str, Any]) -> None:
        """All of them, or none."""
        for key, value in changes.items():
            if key == "log_file":
                message = "log file location can not be updated through network protocol"
                raise InferenceError(message, Code.UNSUPPORTED)
            if key not in self.settings:
                raise invalid(f"{shown(key)} is not a log setting; there are {list(self.settings)}")
            if key == "log_format":
                if value not in FORMATS:
                    raise invalid(f"invalid argument for log_format: {shown(value)}; use {FORMATS}")
            elif key != "log_verbose_level":
                switch(changes, key)
            elif whole(changes, key) >> 32:
                raise invalid(f"log_verbose_level must fit in 32 bits, and {value} does not")
        self._earlier = [*self._earlier[-_MOST_EARLIER:], (time.time(), self.settings)]
        self.settings = {**self.settings, **changes}
        verbose = self.settings["log_verbose_level"]
        logging.getLogger("pb_runtime").setLevel(logging.DEBUG if verbose else logging.INFO)

    def format(self, record: logging.LogRecord) -> str:
        text, about = super().format(record), getattr(record, "pb_about", {})
        if (form := self._settings_for(record)["log_format"]) == "json":
            return _as_json(record, text, about)
        if ids := [f"{key}={about[key]!r}" for key in ("request_id", "trace_id") if key in about]:
            first, newline, rest = text.partition("\n")
            text = f"{first} [{' '.join(ids)}]{newline}{rest}"
        text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
        text = text.replace("\n", "\n    ")
        level = record.levelname[0] if record.levelno >= logging.INFO else "I"
        when = time.gmtime(record.created)
        if form == "ISO8601":
            stamp = f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', when)} {level}"
        else:
            micros = int(record.created % 1 * 1e6)
            stamp = f"{level}{time.strftime('%m%d %H:%M:%S', when)}.{micros:06}"
        return f"{stamp} {record.process} {record.name}] {text}"

    def _settings_for(self, record: logging.LogRecord) -> dict[str, Any]:
        return next(
            (then for ended, then in self._earlier if record.created < ended), self.settings
        )

    def _wanted(self, record: logging.LogRecord) -> bool:
        if getattr(record, "pb_event", "") == "output":  # it may be a dying model's last word
            return True
        settings = self._settings_for(record)
        if record.levelno >= logging.ERROR:
            return bool(settings["log_error"])
        if record.levelno >= logging.WARNING:
            return bool(settings["log_warning"])
        return record.levelno < logging.INFO or bool(settings["log_info"])


def _as_json(record: logging.LogRecord, text: str, about: About) -> str:
    when = datetime.fromtimestamp(record.created, timezone.utc)
    stamp = when.strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    line = {"time": stamp, "level": record.levelname, "logger": record.name, "message": text}
    return json.dumps(line | dict(about))
