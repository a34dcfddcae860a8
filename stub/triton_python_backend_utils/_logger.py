"""A model's log. The host hands each record to `logging`, as `pb_runtime.model.<name>`."""

from __future__ import annotations

import enum

from triton_python_backend_utils import _host
from triton_python_backend_utils._convert import Text, any_text


class LogLevel(enum.IntEnum):
    INFO = 0
    WARNING = 1
    ERROR = 2
    VERBOSE = 3


_PYTHON_LEVELS = (20, 30, 40, 10)  # spelled out, since `logging` is slow to import


class Logger:
    """Writes to the host's log. Use it without an instance: `Logger.log_info("ready")`."""

    INFO = LogLevel.INFO
    WARNING = LogLevel.WARNING
    ERROR = LogLevel.ERROR
    VERBOSE = LogLevel.VERBOSE
    LogLevel = LogLevel

    @staticmethod
    def log(message: Text, level: int = LogLevel.INFO) -> None:
        _host.current().log(_PYTHON_LEVELS[LogLevel(level)], any_text(message))

    @staticmethod
    def log_info(message: Text) -> None:
        Logger.log(message, LogLevel.INFO)

    @staticmethod
    def log_warn(message: Text) -> None:
        Logger.log(message, LogLevel.WARNING)

    @staticmethod
    def log_error(message: Text) -> None:
        Logger.log(message, LogLevel.ERROR)

    @staticmethod
    def log_verbose(message: Text) -> None:
        Logger.log(message, LogLevel.VERBOSE)
