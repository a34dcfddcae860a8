"""A running server's HTTP port, for the commands that ask it. It needs no extra."""

from __future__ import annotations

import http.client
import json
import re
import ssl
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any
from urllib.parse import quote, urlsplit

from pb_runtime.cli.usage import UsageError
from pb_runtime.profiling.text import printable

_LONGEST_REPLY = 64 << 20


class NoAnswer(Exception):
    """The server could not be asked, or has refused. Its text is safe to print."""

    def __init__(self, problem: str) -> None:
        super().__init__(printable(problem))


class ServerEndpoint:
    """It follows no redirect and uses no proxy, so a header goes to this server alone."""

    def __init__(self, url: str, headers: Sequence[str] = (), ca_file: str | None = None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            host = parts.hostname or ""
            if parts.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:%-]+", host):
                raise ValueError
            if parts.port == 0:
                raise ValueError
            port = parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError:
            raise UsageError(f"expected a URL such as http://127.0.0.1:8000, got {url!r}") from None
        self._prefix = quote(parts.path.rstrip("/"), "/%")
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{self._prefix}"
        self._headers = dict(map(_header, headers))
        context = _trusting(ca_file) if ca_file or parts.scheme == "https" else None
        self._connect: Callable[..., http.client.HTTPConnection]
        if parts.scheme == "https":
            self._connect = partial(http.client.HTTPSConnection, host, port, context=context)
        else:
            self._connect = partial(http.client.HTTPConnection, host, port)

    def ask(self, path: str, seconds: float, body: object = None) -> tuple[int, dict[str, Any]]:
        """The status and the JSON object, if any, of a GET, or with a body, of a POST."""
        status, reply = self._exchange(self._prefix + path, seconds, body)
        try:
            document = json.loads(reply)
        except ValueError:
            document = None
        document = document if isinstance(document, dict) else {}
        said = str(document.get("error", "no reason given"))[:500]
        if status in (401, 403):
            advice = ". Pass --header NAME:VALUE" * (status == 401 or "expecting header" in said)
            raise NoAnswer(f"{self.url} refused: {said}{advice}")
        return status, document

    def _exchange(self, path: str, seconds: float, body: object) -> tuple[int, bytes]:
        try:
            with closing(self._connect(timeout=seconds)) as connection:
                if body is None:
                    connection.request("GET", path, headers=self._headers)
                else:
                    headers = {"Content-Type": b"application/json", **self._headers}
                    connection.request("POST", path, json.dumps(body).encode(), headers)
                reply = connection.getresponse()
                return reply.status, reply.read(_LONGEST_REPLY)
        except ssl.SSLCertVerificationError as error:
            problem = f"cannot trust {self.url}: {error.verify_message}"
            raise NoAnswer(f"{problem}. Pass its certificate with --ca-file") from None
        except (http.client.HTTPException, ssl.SSLError, ConnectionResetError):
            raise NoAnswer(
                f"{self.url} gave no HTTP reply. Check that this is the HTTP port and not that of"
                " gRPC, and whether it takes http:// or https://"
            ) from None
        except (OSError, UnicodeError) as error:
            problem = f"cannot reach {self.url}: {getattr(error, 'strerror', None) or error}"
            raise NoAnswer(f"{problem}. Is `pb-runtime serve` running there?") from None


def _header(text: str) -> tuple[str, bytes]:
    """NAME=VALUE works too, as in the flag that sets the restriction."""
    if not (found := re.fullmatch(r"([A-Za-z0-9_.-]+)[:=]([^\0\r\n]*)", text)):
        raise UsageError("--header takes NAME:VALUE, on one line")
    return found[1], found[2].strip().encode(errors="surrogateescape")


def _trusting(ca_file: str | None) -> ssl.SSLContext:
    # Not `create_default_context`, which from Python 3.13 on refuses many home-made certificates.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if ca_file is None:
            context.load_default_certs()
        else:
            context.load_verify_locations(ca_file)
    except OSError as error:
        problem = f"--ca-file={ca_file} must hold PEM certificates: {error.strerror}"
        raise UsageError(problem) from None
    return context
