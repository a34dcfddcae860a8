"""What a record refers to: strings, correlation ids and errors.

Readers take a record that holds anything at all, and raise only WireError.
"""

from __future__ import annotations

import struct
from typing import Any

from pb_runtime.errors import CODES, ERROR_KINDS, InferenceError
from pb_runtime.wire.structs import CorrelationIdShm, ErrorShm, StringShm, WireError


def error_kind(error: InferenceError) -> int:
    return ERROR_KINDS.index(type(error)) if type(error) in ERROR_KINDS else 0


class Tail:
    """Appends to a record. Each method returns the handle of what it added."""

    __slots__ = ("end", "parts")

    def __init__(self, parts: list[bytes], end: int) -> None:
        self.parts = parts
        self.end = end

    def add(self, data: bytes) -> int:
        handle = self.end
        self.parts.append(data)
        self.end += len(data)
        return handle

    def string(self, text: str) -> int:
        if not text:
            return 0
        data = text.encode(errors="backslashreplace")
        return self.add(StringShm.pack(len(data)) + data)

    def correlation_id(self, value: int | str) -> int:
        if isinstance(value, str):
            return self.add(CorrelationIdShm.pack(True, self.string(value)))
        return self.add(CorrelationIdShm.pack(False, value)) if value else 0

    def error(self, error: InferenceError | None) -> int:
        if error is None:
            return 0
        texts = [self.string(text) for text in (error.message, error.model, error.traceback)]
        return self.add(ErrorShm.pack(CODES.index(error.code), error_kind(error), *texts))


def read_struct(layout: struct.Struct, record: bytes, handle: int) -> tuple[Any, ...]:
    if handle + layout.size > len(record):
        raise WireError(f"handle {handle:#x} points outside its record of {len(record)} bytes")
    return layout.unpack_from(record, handle)


def read_string(record: bytes, handle: int) -> str:
    if not handle:
        return ""
    start = handle + StringShm.size
    end = start + read_struct(StringShm, record, handle)[0]
    if end > len(record):
        raise WireError(f"the string at {handle:#x} runs past the end of its record")
    try:
        return record[start:end].decode()
    except UnicodeDecodeError:
        raise WireError(f"the string at {handle:#x} is not UTF-8") from None


def read_correlation_id(record: bytes, handle: int) -> int | str:
    if not handle:
        return 0
    is_string, value = read_struct(CorrelationIdShm, record, handle)
    return read_string(record, value) if is_string else int(value)


def read_error(record: bytes, handle: int) -> InferenceError:
    code, kind, *texts = read_struct(ErrorShm, record, handle)
    if not handle or code >= len(CODES) or kind >= len(ERROR_KINDS):
        raise WireError(f"no error at {handle:#x}")
    message, model, traceback = (read_string(record, text) for text in texts)
    return ERROR_KINDS[kind](message, CODES[code], model=model, traceback=traceback)
