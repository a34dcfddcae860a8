"""A request that someone outside the runtime waits for: a thread, a task, or a server's client.

A call ends once: with its last response, at its deadline, or when it is closed.
After that the request may run on for a while, but nothing more reaches the caller.
"""

from __future__ import annotations

from functools import partial

from pb_runtime.errors import Code, DeadlineExceeded, InferenceError
from pb_runtime.loop.reactor import Reactor, Waiter
from pb_runtime.loop.timers import Timer
from pb_runtime.request import Request
from pb_runtime.window import Backlog, Window
from pb_runtime.wire.codec import Response


class Call(Waiter):
    """`ready` is true while `take` has a response to give."""

    __slots__ = ("_open", "_reactor", "_responses", "_timer", "request", "window")

    def __init__(self, reactor: Reactor, request: Request, open_calls: set[Call]) -> None:
        self.ready = False
        self.wake = None
        self.request = request
        self.window: Window | None = None
        self._reactor = reactor
        self._open = open_calls
        self._responses: list[Response] = []
        self._timer: Timer | None = None
        request.sink = self.deliver

    def limit(self, seconds: float) -> None:
        self._timer = self._reactor.timers.call_later(seconds, partial(self._expire, seconds))

    def share_window(self, backlog: Backlog) -> None:
        """Count its unread responses there too, until they are taken or it is closed."""
        with self._reactor.lock:
            if self.window is not None:
                self.window.move_to(backlog)

    def deliver(self, response: Response) -> None:
        if self not in self._open:
            return
        self._responses.append(response)
        try:
            if response.last:
                self._open.remove(self)
                if self._timer is not None:
                    self._timer.cancel()
            elif self.window is not None:
                self.window.add(response)
            self.set()
        except BaseException:
            self._open.add(self)  # so that the repair finds it, and wakes its caller
            raise

    def abort(self, error: InferenceError) -> None:
        """End the call with `error`, and cancel its request."""
        if self in self._open:
            error.model = self.request.model_name
            self.deliver(Response([], error=error))
            self.request.cancel()

    def take(self) -> Response:
        """The next response. Takes the lock, so no other holder of its tensors is in passing."""
        with self._reactor.lock:
            if not self._responses:  # its wait has ended only because the runtime has
                raise InferenceError("the runtime was closed", Code.UNAVAILABLE)
            response = self._responses.pop(0)
            self.ready = bool(self._responses)
            if self.window is not None:
                try:
                    self.window.take()
                except BaseException:
                    self._reactor.repair(self.request.model_name)
                    raise
            return response

    def close(self) -> None:
        """Give up, if the call is still open. Takes the lock."""
        with self._reactor.lock:
            self._responses.clear()
            self.share_window(Backlog())
            self.cancel("the request was cancelled")

    def close_soon(self) -> None:
        """For a finalizer, which must take no lock."""
        self._reactor.defer(self.close)

    def cancel(self, why: str) -> None:
        """End the call, if it is open, with an error that its caller can take. Takes the lock."""
        with self._reactor.lock:
            try:
                self.abort(InferenceError(why, Code.CANCELLED))
                self._reactor.conditions.review()
            except BaseException:
                self._reactor.repair(self.request.model_name)
                raise

    def _expire(self, seconds: float) -> None:
        self.abort(timed_out(self.request.model_name, seconds))


def timed_out(model: str, seconds: float) -> DeadlineExceeded:
    message = f"Request timeout expired: model '{model}' did not finish within {seconds:g} s"
    return DeadlineExceeded(message, model=model)
