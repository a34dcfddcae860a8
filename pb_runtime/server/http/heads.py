"""HTTP/1.1's framing, without I/O: the heads of requests and replies, and chunked bodies.

llhttp judges every byte that is not a body's. A client sends the same head again
and again, so each one is parsed once, and what it gave is never changed.
"""

from __future__ import annotations

from collections.abc import Sequence
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import unquote

import httptools

END = b"\r\n\r\n"
LONGEST = 256 * 1024  # of a head, and of what lies between two bytes of a chunked body
LONGEST_CACHED = 2048


class Malformed(Exception):
    """Nothing that follows on the connection can be trusted."""

    status = 400


class TooLong(Malformed):
    status = 431

    def __init__(self) -> None:
        super().__init__(f"the URL and headers of the request exceed {LONGEST} bytes")


class Heading(NamedTuple):
    """What a handler is told of a request, besides its body."""

    method: str
    path: str
    headers: dict[bytes, bytes]  # by their names in lower case
    as_sent: Sequence[tuple[bytes, bytes]]


class Head(NamedTuple):
    heading: Heading
    version: str
    size: int | None  # of the body; None if it is chunked
    keep_alive: bool
    expects_continue: bool
    is_plain: bool  # the body needs no decoding, and no invitation


class HeadParser:
    def __init__(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._as_sent: list[tuple[bytes, bytes]] = []
        self._keep_alive = False

    def feed(self, data: bytes) -> None:
        _feed(self._parser, data)

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        value = value.rstrip(b" \t")
        self._headers.append((name.lower(), value))
        self._as_sent.append((name, value))

    def on_headers_complete(self) -> None:
        self._keep_alive = self._parser.should_keep_alive()

    def head(self) -> Head:
        version, headers = self._parser.get_http_version(), dict(self._headers)
        if version not in ("1.0", "1.1"):
            raise Malformed(f"this port speaks HTTP/1.1, not HTTP/{version}")
        if (method := self._parser.get_method().decode()) == "CONNECT":
            raise Malformed("this server is not a proxy")
        try:
            quoted = (httptools.parse_url(self._url).path or b"/").decode("ascii")
            path = unquote(quoted, errors="strict")
        except (httptools.HttpParserError, UnicodeDecodeError):
            raise Malformed("its URL is not valid") from None
        codings = [value.lower() for name, value in self._headers if name == b"transfer-encoding"]
        if codings not in ([], [b"chunked"]):
            raise Malformed("the only Transfer-Encoding that is supported is chunked")
        size = headers.get(b"content-length", b"")
        return Head(
            Heading(method, path, headers, self._as_sent),
            version,
            None if codings else int(size.lstrip(b"0") or 0),
            self._keep_alive and version == "1.1",
            headers.get(b"expect", b"").lower() == b"100-continue" and version == "1.1",
            0 < len(size) < 20 and b"content-encoding" not in headers and b"expect" not in headers,
        )


def parse(text: bytes) -> Head:
    if len(text) > LONGEST:
        raise TooLong
    parser = HeadParser()
    parser.feed(text)
    return parser.head()


parse_cached = lru_cache(512)(parse)


class Dechunker:
    """llhttp does not say where a body ended, so what follows it is lost: an `overrun`."""

    def __init__(self) -> None:
        self.done = self.overrun = False
        self._parts: list[bytes] = []
        self._framing = 0  # bytes since the last of the body's; the parser gathers trailers
        self._parser = httptools.HttpRequestParser(self)
        self._parser.feed_data(b"POST / HTTP/1.1\r\ntransfer-encoding: chunked" + END)

    def decode(self, data: bytes) -> bytes:
        try:
            _feed(self._parser, data)
        except Malformed:
            if not self.done:
                raise
            self.overrun = True
        parts, self._parts = self._parts, []
        self._framing = 0 if parts else self._framing + len(data)
        if self._framing > LONGEST:
            raise TooLong
        return b"".join(parts)

    def on_message_begin(self) -> None:
        self.overrun = self.done

    def on_body(self, part: bytes) -> None:
        if not self.done:
            self._parts.append(part)

    def on_message_complete(self) -> None:
        self.done = True


def _feed(parser: httptools.HttpRequestParser, data: bytes) -> None:
    try:
        parser.feed_data(data)
    except httptools.HttpParserUpgrade:
        pass  # an offer that a server may ignore
    except httptools.HttpParserError as error:
        raise Malformed(str(error)) from None


@lru_cache(512)
def reply_head(
    status: int, keep_alive: bool, unix_time: int, *headers: tuple[bytes, bytes]
) -> bytes:
    """Up to the line that says how long the body is. No header holds a client's text."""
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode(), *map(b": ".join, headers)]
    lines.append(b"date: " + formatdate(unix_time, usegmt=True).encode())
    if not keep_alive:
        lines.append(b"connection: close")
    return b"\r\n".join(lines)
