"""Asking a server for a profile."""

from __future__ import annotations

from typing import Any
from urllib.parse import quote

from pb_runtime.cli.endpoint import NoAnswer, ServerEndpoint
from pb_runtime.profiling.report import HotLine, Profile

_PATIENCE = 30  # seconds, beyond the profile's own
_LONGEST_WAIT = 3600


def ask_for_profile(server: ServerEndpoint, model: str, seconds: float) -> Profile:
    path = f"/v2/models/{quote(model, safe='', errors='replace')}/profile"
    status, reply = server.ask(path, min(seconds, _LONGEST_WAIT) + _PATIENCE, {"seconds": seconds})
    if status != 200:
        raise NoAnswer(str(reply.get("error", f"{server.url} answered with status {status}")))
    try:
        return _parse(reply)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise NoAnswer(f"{server.url} did not answer with a profile; is it pb-runtime?") from None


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
