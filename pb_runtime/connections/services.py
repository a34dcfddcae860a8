"""What a connected process may ask the host, besides inference: the rest of the `Door`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from pb_runtime.connections import plain
from pb_runtime.door import Door
from pb_runtime.errors import InferenceError
from pb_runtime.host.session import Reply
from pb_runtime.loop.reactor import Reactor
from pb_runtime.loop.threads import answer_later
from pb_runtime.snapshots import ModelInfo
from pb_runtime.wire.structs import WireError


class ClientServices:
    def __init__(self, door: Door, reactor: Reactor) -> None:
        self._door = door
        self._lock = reactor.lock
        self._sent: dict[tuple[str, int], ModelInfo] = {}
        self._slow: dict[str, Callable[..., object]] = {
            "arena_usage": door.arena.usage,
            "discover": lambda allow_empty: list(door.discover(allow_empty)),
            "gpu_usage": door.gpu_usage,
            "is_ready": door.is_ready,
            "load": door.load,
            "memory": door.memory,
            "metric_pages": lambda: list(door.metric_pages()),
            "profile": door.profile,
            "snapshot": door.snapshot,
            "status": door.status,
            "stub_usage": door.stub_usage,
            "unload": self._unload,
        }

    def serve(self, method: str, arguments: dict[str, Any], reply: Reply) -> None:
        """Under the lock. Answers are made and packed on a thread, since they may be large."""
        match method, arguments:
            case "find", {"name": str(name), "version": int(version), "is_known": is_known}:
                self._find(name, version, bool(is_known), reply)
            case _ if method in self._slow:
                answer_later(lambda: plain.pack(self._slow[method](**arguments)), self._lock, reply)
            case _:
                raise WireError(f"there is no service {method!r} that takes {sorted(arguments)}")

    def _find(self, name: str, version: int, is_known: bool, reply: Reply) -> None:
        """It is asked for many a request, so None says that the last answer still holds."""
        try:
            info = self._door.find(name, version)
        except InferenceError as error:
            self._sent.pop((name, version), None)
            return reply(error)
        if is_known and self._sent.get((name, version)) is info:
            return reply(None)
        send = partial(self._send_info, (name, version), info, reply)
        answer_later(partial(plain.pack, info), self._lock, send)

    def _send_info(self, key: tuple[str, int], info: ModelInfo, reply: Reply, packed: Any) -> None:
        self._sent[key] = info
        reply(packed)

    def _unload(self, name: str, steps_too: bool) -> None:
        self._door.unload(name, steps_too)
