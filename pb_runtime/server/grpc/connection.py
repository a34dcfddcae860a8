"""One client's HTTP/2 connection, which carries gRPC calls and nothing else.

libnghttp2 does all the framing. This file moves bytes between it, the socket and the calls, a
bounded amount in each turn of the loop. Each call is a task, which ends when its stream does.
"""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, cast

import ngh2
from ngh2 import DataReceived, ErrorCode, RequestReceived, Setting, StreamClosed, WindowUpdated

from pb_runtime.server.core import Core
from pb_runtime.server.crowding import traffic_of
from pb_runtime.server.grpc import limits
from pb_runtime.server.grpc.keepalive import Keepalive
from pb_runtime.server.grpc.link import GrpcLink
from pb_runtime.server.grpc.rpc import Rpc
from pb_runtime.server.grpc.statuses import status_of
from pb_runtime.server.refusals import log

Serve = Callable[[Rpc], Coroutine[Any, Any, None]]

_EVENTS_IN_A_TURN = 256
_BYTES_IN_A_WRITE = 256 << 10  # so that the library's copies of them stay in the cache
_WRITES_IN_A_TURN = 8
# How long a client has to answer a goodbye, and then to hang up. An idle one may do neither.
_GOODBYE_SECONDS = 1.0
_GOODBYE_LOOKS = 20  # a busy one has that many times as long
_GOODBYE = b"goodbye!"  # the ping that follows it

_CONFIGURATION = ngh2.Configuration(
    max_inbound_header_list_size=limits.HEADER_BYTES_THAT_END_A_CONNECTION,
    max_inbound_header_count=limits.HEADER_BYTES_THAT_END_A_CONNECTION // 32,
    stream_reset_rate_limit=(limits.RESETS_AT_ONCE, limits.RESETS_IN_A_SECOND),
    # Frames that were on their way to a call that we have refused count as glitches.
    glitch_rate_limit=(10 * limits.RESETS_AT_ONCE, 10 * limits.RESETS_IN_A_SECOND),
)
_SETTINGS = {
    Setting.MAX_CONCURRENT_STREAMS: limits.CALLS,
    Setting.INITIAL_WINDOW_SIZE: limits.CALL_WINDOW,
    Setting.MAX_HEADER_LIST_SIZE: limits.HEADER_BYTES_THAT_END_A_CONNECTION,
    Setting.MAX_FRAME_SIZE: 64 << 10,
}


class GrpcConnection(asyncio.BufferedProtocol):
    def __init__(self, core: Core, serve: Serve, buffer: memoryview) -> None:
        """All connections read into one `buffer`, since the library empties it at once."""
        self._core = core
        self._serve = serve
        self._turned_away = ""
        self._buffer = buffer
        self._loop = asyncio.get_running_loop()
        self._h2 = ngh2.Connection(ngh2.Role.SERVER, _CONFIGURATION)
        self._link = GrpcLink(self._h2, core, self._want_flush)
        self._calls: dict[int, Rpc] = {}
        self._events: deque[Any] = deque()
        self._is_turn_due = self._is_behind = self._is_paused = False
        self._is_leaving = self._is_closing = False
        self.ended: asyncio.Future[None] = self._loop.create_future()

    # What the port and the crowd call.

    @property
    def is_idle(self) -> bool:
        return not self._calls

    def awaits_body(self) -> bool:
        return False  # each call keeps its own time

    def has_only_waited(self, seconds: float) -> bool:
        link, since = self._link, self._loop.time() - seconds
        if link.inferences or link.sent_at > since:
            return False
        return all(call.inbox.has_waited_since(since) for call in self._calls.values())

    def held_bytes(self) -> int:
        gathered = sum(call.inbox.taken for call in self._calls.values() if call.inbox.is_awaited)
        return gathered + self._link.unread + self._link.unsent

    def drop_stalled_calls(self, seconds: float) -> int:
        stalled = [call for call in self._calls.values() if call.has_stalled_for(seconds)]
        for call in stalled:
            call.abort(status_of(limits.stalled(seconds)))
        return len(stalled)

    def turn_away(self, why: str) -> None:
        self._turned_away = why

    def stop(self) -> None:
        """Take no new call, and close once the open ones have ended.

        Calls that are on their way get the time of one ping, so that none of them is lost.
        """
        if not (self._is_leaving or self._is_closing):
            self._is_leaving = True
            with suppress(ngh2.NGH2Error):
                self._h2.send_shutdown_notice()
                self._h2.ping(_GOODBYE)
            self._loop.call_later(_GOODBYE_SECONDS, self._await_goodbye, _GOODBYE_LOOKS)
            self._want_flush()

    def abort(self) -> None:
        self.transport.abort()

    # What the transport calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._h2.initiate_connection(_SETTINGS)
        self._h2.set_local_window_size(limits.CONNECTION_WINDOW)
        self._keepalive = Keepalive(self._core.settings.keepalive, self)
        self._turn()
        if self._turned_away:
            self._close(ErrorCode.ENHANCE_YOUR_CALM, self._turned_away)

    def get_buffer(self, size_hint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, size: int) -> None:
        if self._is_closing:
            return
        self._keepalive.heard_at = self._link.now = self._loop.time()
        try:
            self._h2.receive_data(self._buffer[:size])
        except ngh2.NGH2Error as error:
            return self._break_off(str(error))
        if not self._is_turn_due:
            self._turn()
        elif self._events:
            self._set_paused(True)

    def pause_writing(self) -> None:
        self._is_behind = True

    def resume_writing(self) -> None:
        self._is_behind = False
        self._want_flush(soon=True)

    def connection_lost(self, error: Exception | None) -> None:
        self._let_go()
        self.ended.set_result(None)

    # What the keepalive calls.

    def ping(self) -> None:
        with suppress(ngh2.NGH2Error):
            self._h2.ping()
        self._want_flush()

    # A turn: handle some of what has come, and send some of what is waiting.

    def _want_flush(self, soon: bool = False) -> None:
        """The replies of a batch share one write. A lone call's has nothing to wait for."""
        if not self._is_turn_due:
            if soon or len(self._calls) > 1:
                self._is_turn_due = True
                self._loop.call_soon(self._turn)
            else:
                self._turn()

    def _turn(self) -> None:
        if self._is_closing:
            return
        self._is_turn_due = True  # whatever is asked for from here on is done below
        try:
            self._handle_events()
            has_more = self._write()
            self._handle_events()
            has_more = has_more or bool(self._events) or self._can_write()
        except ngh2.NGH2Error as error:
            return self._break_off(str(error))
        except Exception as error:
            log.exception("internal error while serving a connection", error)
            return self.abort()
        self._is_turn_due = has_more
        if has_more:
            self._loop.call_soon(self._turn)
        if self._events or self._is_paused:
            self._set_paused(bool(self._events))

    def _set_paused(self, is_paused: bool) -> None:
        if is_paused != self._is_paused and not self.transport.is_closing():
            self._is_paused = is_paused
            (self.transport.pause_reading if is_paused else self.transport.resume_reading)()

    def _can_write(self) -> bool:
        return not (self._is_behind or self._is_closing) and self._link.has_output()

    def _write(self) -> bool:
        """Says whether it stopped only to let others have the loop."""
        for _ in range(_WRITES_IN_A_TURN):
            if not self._can_write():
                return False
            if data := self._link.output(_BYTES_IN_A_WRITE):
                self.transport.write(data)
        return True

    def _handle_events(self) -> None:
        events, calls = self._events, self._calls
        events += self._h2.events()
        for _ in range(min(len(events), _EVENTS_IN_A_TURN)):
            kind = type(event := events.popleft())
            if kind is WindowUpdated:  # clients send two of these for each call
                if self._link.unsent and event.stream_id in calls:
                    calls[event.stream_id].outbox.offer()
            elif kind is DataReceived:
                if (call := calls.get(event.stream_id)) is not None:
                    call.inbox.feed(event.data, event.end_stream)
            elif kind is RequestReceived:
                calls[event.stream_id] = call = Rpc(self._link, event.stream_id, event.headers)
                call.inbox.has_ended = event.end_stream
                call.task = self._loop.create_task(self._serve(call))
            elif kind is StreamClosed:
                if (call := calls.pop(event.stream_id, None)) is not None:
                    call.close()
            else:
                self._handle_other(event)
                if self._is_closing:
                    return

    def _handle_other(self, event: ngh2.Event) -> None:
        match event:
            case ngh2.TrailersReceived(stream_id) if stream_id in self._calls:
                self._calls[stream_id].inbox.feed(b"", True)
            case ngh2.SettingsReceived(settings) if Setting.INITIAL_WINDOW_SIZE in settings:
                for call in self._calls.values():
                    call.outbox.offer()
            case ngh2.PingAcknowledged(payload) if payload == _GOODBYE:
                self._name_last_call()
            case ngh2.PingReceived() if self._keepalive.is_pinged_too_often(self._link.moved):
                self._core.dropped_connections["protocol"] += 1
                self._close(ErrorCode.ENHANCE_YOUR_CALM, "too_many_pings")  # clients know this text
            case ngh2.ConnectionClosed(code):
                self._core.dropped_connections["protocol"] += code != ErrorCode.NO_ERROR
                self._close()

    # The end.

    def _await_goodbye(self, looks: int) -> None:
        """A busy client's answer waits behind its requests, and so do the calls that it began."""
        is_busy = self._calls or self._keepalive.heard_at > self._loop.time() - _GOODBYE_SECONDS
        if is_busy and looks and not self._is_closing:
            self._loop.call_later(_GOODBYE_SECONDS, self._await_goodbye, looks - 1)
        else:
            self._name_last_call()

    def _name_last_call(self) -> None:
        with suppress(ngh2.NGH2Error):
            self._h2.send_goaway()
        self._want_flush()

    def _break_off(self, why: str) -> None:
        log.add(logging.DEBUG, "closing a gRPC connection: %s", why)
        self._core.dropped_connections["protocol"] += 1
        self._close()

    def _close(self, code: int | None = None, why: str = "") -> None:
        if self._is_closing:
            return
        self._let_go()
        with suppress(ngh2.NGH2Error):
            if code is not None:
                self._h2.send_goaway(code, debug_data=why.encode())
            self.transport.write(self._h2.data_to_send())
        if self.transport.can_write_eof() and not self.transport.is_closing():
            self.transport.write_eof()
        self._set_paused(False)
        self._loop.call_later(_GOODBYE_SECONDS, self._linger)

    def _linger(self) -> None:
        """Closing on a client that is still acknowledging its reply would cost it the rest."""
        if not self.ended.done() and traffic_of(self).has_unsent:
            self._loop.call_later(_GOODBYE_SECONDS, self._linger)
        else:
            self.abort()

    def _let_go(self) -> None:
        self._is_closing = True
        self._keepalive.stop()
        self._events.clear()
        while self._calls:
            self._calls.popitem()[1].close()
