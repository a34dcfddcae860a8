"""Asking a server for its overview, and saying plainly why there is none."""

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

from pb_runtime.cli.top.rows import Overview
from pb_runtime.cli.usage import UsageError
from pb_runtime.profiling.text import printable

_TIMEOUT_SECONDS = 5


class NoOverview(Exception):
    """Its text is safe to print."""

    def __init__(self, problem: str) -> None:
        super().__init__(printable(problem))


class OverviewSource:
    """It follows no redirect and uses no proxy, so a header goes to this server alone."""

    def __init__(self, url: str, headers: Sequence[str] = (), ca_file: str | None = None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            host = parts.hostname or ""
            if parts.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:%-]+", host):
                raise ValueError
            port = parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError:
            raise UsageError(f"expected a URL such as http://127.0.0.1:8000, got {url!r}") from None
        prefix = quote(parts.path.rstrip("/"), "/%")
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{prefix}"
        self._path = f"{prefix}/v2/overview"
        self._headers = dict(map(_header, headers))
        self._connect: Callable[[], http.client.HTTPConnection]
        if parts.scheme == "https":
            secure = partial(http.client.HTTPSConnection, context=_trusting(ca_file))
            self._connect = partial(secure, host, port, timeout=_TIMEOUT_SECONDS)
        else:
            self._connect = partial(http.client.HTTPConnection, host, port, _TIMEOUT_SECONDS)

    def read(self) -> Overview:
        status, document = self._get()
        if status == 200 and {"run", "models", "arena", "memory"} <= document.keys():
            return document
        said = str(document.get("error", "no reason given"))[:200]
        if status in (401, 403):
            raise NoOverview(f"{self.url} refused: {said}. Pass --header NAME:VALUE")
        if status in (200, 400, 404):
            raise NoOverview(
                f"{self.url} has no /v2/overview. `top` needs the HTTP port of `pb-runtime serve`,"
                " and this may be another port, an older pb-runtime, or NVIDIA's Triton"
            )
        raise NoOverview(f"{self.url} answered with status {status}: {said}")

    def _get(self) -> tuple[int, dict[str, Any]]:
        try:
            with closing(self._connect()) as connection:
                connection.request("GET", self._path, headers=self._headers)
                reply = connection.getresponse()
                status, body = reply.status, reply.read()
        except ssl.SSLCertVerificationError as error:
            problem = f"cannot trust {self.url}: {error.verify_message}"
            raise NoOverview(f"{problem}. Pass its certificate with --ca-file") from None
        except (http.client.HTTPException, ssl.SSLError, ConnectionResetError):
            raise NoOverview(
                f"{self.url} gave no HTTP reply. Check that this is the HTTP port and not that of"
                " gRPC, and whether it takes http:// or https://"
            ) from None
        except (OSError, UnicodeError) as error:
            problem = f"cannot reach {self.url}: {getattr(error, 'strerror', None) or error}"
            raise NoOverview(f"{problem}. Is `pb-runtime serve` running there?") from None
        try:
            document = json.loads(body)
        except ValueError:
            document = None
        return status, document if isinstance(document, dict) else {}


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
