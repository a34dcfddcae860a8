"""The errors that the server itself raises, and how any error reads to a client."""

from __future__ import annotations

import reprlib

from pb_runtime.errors import ArenaFull, Code, InferenceError, QueueFull
from pb_runtime.log import get_log

log = get_log("pb_runtime.server")


class OverLimit(InferenceError):
    """One of the server's own limits is reached."""

    _default_code = Code.UNAVAILABLE


class TooLarge(OverLimit):
    """The request itself is over one."""

    _default_code = Code.INVALID_ARG


class InputTooLarge(TooLarge): ...


class DecodedTooLarge(TooLarge): ...


class HeadersTooLarge(TooLarge): ...


class TooMuchUnread(OverLimit): ...


class TooDeep(InferenceError):
    _default_code = Code.INVALID_ARG


# The name under which the metrics count each kind of refusal: that of its flag, if it has one.
LIMITS: dict[type[InferenceError], str] = {
    InputTooLarge: "http-max-input-size",
    DecodedTooLarge: "http-max-decoded-size",
    TooDeep: "max-json-depth",
    QueueFull: "max-queue-size",
    ArenaFull: "arena-limit",
    HeadersTooLarge: "headers",
    TooMuchUnread: "unread-replies",
}


def invalid(message: str) -> InferenceError:
    return InferenceError(message, Code.INVALID_ARG)


def shown(value: object) -> str:
    """A client's value, short enough to quote back."""
    return reprlib.repr(value)


def text_of(error: InferenceError) -> str:
    return f"{error.message}\n\n{error.traceback.rstrip()}" if error.traceback else error.message


def expected(error: Exception) -> InferenceError:
    """`error` itself, or a stand-in for one that is the server's own fault."""
    if isinstance(error, InferenceError):
        return error
    log.exception("internal error while serving a request", error)
    return InferenceError(f"internal error in the server: {type(error).__name__}; see its log")
