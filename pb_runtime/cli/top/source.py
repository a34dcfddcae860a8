"""Asking a server for its overview, and saying plainly why there is none."""

from __future__ import annotations

from pb_runtime.cli.endpoint import NoAnswer, ServerEndpoint
from pb_runtime.cli.top.rows import Overview

_TIMEOUT_SECONDS = 5


class OverviewSource(ServerEndpoint):
    def read(self) -> Overview:
        status, document = self.ask("/v2/overview", _TIMEOUT_SECONDS)
        if status == 200 and {"run", "models", "arena", "memory"} <= document.keys():
            return document
        if status in (200, 400, 404):
            raise NoAnswer(
                f"{self.url} has no /v2/overview. `top` needs the HTTP port of `pb-runtime serve`,"
                " and this may be another port, an older pb-runtime, or NVIDIA's Triton"
            )
        said = str(document.get("error", "no reason given"))[:200]
        raise NoAnswer(f"{self.url} answered with status {status}: {said}")
