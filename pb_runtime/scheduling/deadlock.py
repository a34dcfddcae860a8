"""Finding BLS calls that can never be answered.

A request waits for an instance; an instance waits for its execute(); an execute()
waits for its BLS calls. Only a new call can close such a circle, so each is
checked as it is made, and it is the one that fails.
"""

from __future__ import annotations

from collections.abc import Collection

from pb_runtime.errors import InferenceError
from pb_runtime.request import Request


def break_deadlock(request: Request) -> None:
    """Fail a BLS call that has just found its holder, if it closes a circle."""
    if request.caller and (circle := find_deadlock(request)) is not None:
        request.abort(
            InferenceError(
                f"this BLS call would deadlock: {' -> '.join(circle)}. Each of these models is"
                " waiting for the next, and has no instance free to answer"
            )
        )


def find_deadlock(start: Request) -> list[str] | None:
    """The models in the circle that `start` is stuck on, or None if it can be answered."""
    if start.holder is None or not all(start.holder.obstacles(start)):
        return None
    stuck: dict[Request, list[Collection[Request]]] = {}
    unseen = [start]
    while unseen:
        request = unseen.pop()
        if request not in stuck and request.holder is not None:
            ways = request.holder.obstacles(request)
            if all(ways):
                stuck[request] = ways
                unseen += [obstacle for way in ways for obstacle in way]
    while start in stuck:
        freed = [r for r, ways in stuck.items() if any(stuck.keys().isdisjoint(w) for w in ways)]
        if not freed:
            return _circle(start, stuck)
        for request in freed:
            del stuck[request]
    return None


def _circle(request: Request, stuck: dict[Request, list[Collection[Request]]]) -> list[str]:
    path: list[Request] = []
    while request not in path:
        path.append(request)
        request = next(obstacle for obstacle in stuck[request][0] if obstacle in stuck)
    return [each.model_name for each in (*path, request)]
