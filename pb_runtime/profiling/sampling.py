from __future__ import annotations

from collections.abc import Callable

from pb_runtime.loop.reactor import Reactor
from pb_runtime.models.model import Model
from pb_runtime.profiling.report import Profile


def profile(
    find: Callable[[str, int], Model], reactor: Reactor, name: str, seconds: float
) -> Profile:
    raise NotImplementedError
