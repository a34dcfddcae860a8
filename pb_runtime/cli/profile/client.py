"""Asking a server for a profile, with the standard library alone."""

from __future__ import annotations

import json
import ssl
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit
from urllib.request import HTTPRedirectHandler, HTTPSHandler, ProxyHandler, Request, build_opener

from pb_runtime.cli.usage import UsageError
from pb_runtime.profiling.report import HotLine, Profile

_PATIENCE = 30  # seconds, beyond the profile's own
_LONGEST_WAIT = 3600
_LONGEST_REPLY = 64 << 20
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class NoProfile(Exception):
    """The server could not be asked, or has refused."""


class _NoRedirects(HTTPRedirectHandler):
    """A restriction's header is a secret, and goes only where the user has sent it."""

    def redirect_request(self, *arguments: Any) -> None:
        return None


def ask_for_profile(
    url: str, model: str, seconds: float, headers: dict[str, str], ca_file: str | None
) -> Profile:
    url, host = _checked(url)
    request = Request(
        f"{url}/v2/models/{quote(model, safe='', errors='replace')}/profile",
        json.dumps({"seconds": seconds}).encode(),
        {"Content-Type": "application/json", **headers},
    )
    proxies = ProxyHandler({} if host in _LOOPBACK else None)
    opener = build_opener(_NoRedirects, proxies, HTTPSHandler(context=_trusting(ca_file)))
    try:
        try:
            with opener.open(request, timeout=min(seconds, _LONGEST_WAIT) + _PATIENCE) as reply:
                body = reply.read(_LONGEST_REPLY)
        except HTTPError as refusal:
            with refusal:
                raise NoProfile(_why(refusal, url)) from None
    except (OSError, HTTPException, UnicodeError) as error:
        reason = getattr(error, "reason", error)
        raise NoProfile(f"no answer from {url}: {reason}; is that its HTTP address?") from None
    try:
        return _parse(json.loads(body))
    except (ValueError, TypeError, KeyError, AttributeError):
        raise NoProfile(f"{url} did not answer with a profile; is it pb-runtime?") from None


def _checked(given: str) -> tuple[str, str]:
    url = (given if "://" in given else f"http://{given}").rstrip("/")
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url, parts.hostname
    except ValueError:
        pass
    raise UsageError(f"--url takes HOST:PORT, or an http or https URL, not {given!r}")


def _trusting(ca_file: str | None) -> ssl.SSLContext | None:
    try:
        return ssl.create_default_context(cafile=ca_file) if ca_file else None
    except OSError as error:
        raise UsageError(f"--ca-file must hold PEM certificates: {error.strerror}") from None


def _why(refusal: HTTPError, url: str) -> str:
    try:
        why = str(json.loads(refusal.read(1 << 16))["error"])
    except (ValueError, TypeError, KeyError):
        return f"{url} answered {refusal.code} {refusal.reason}"
    return f"{why}; pass it with --header NAME:VALUE" if "expecting header" in why else why


def _parse(reply: Any) -> Profile:
    lines = [
        HotLine(
            str(each["model"]), str(each["file"]), int(each["line"]), str(each["function"]),
            str(each["source"]), float(each["seconds"]), float(each["share"]),
        )
        for each in reply["lines"]
    ]  # fmt: skip
    busy = {name: float(share) for name, share in reply["busy"].items()}
    notes, svg = list(map(str, reply["notes"])), reply["svg"].encode().decode()
    return Profile(str(reply["model"]), float(reply["seconds"]), busy, lines, notes, svg)
