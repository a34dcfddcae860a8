"""What one gRPC connection may make the server hold, and what its client is told beyond that."""

from __future__ import annotations

from pb_runtime.server.refusals import HeadersTooLarge, InputTooLarge, OverLimit, TooMuchUnread

CALLS = 10_000  # at once; a client holds further ones back
HEADER_BYTES = 16 << 10  # of one call
HEADER_BYTES_THAT_END_A_CONNECTION = 64 << 10
RESETS_AT_ONCE, RESETS_IN_A_SECOND = 2 * CALLS, 2_000

# What a client may send ahead of our reading. A call with as much again unread is paused.
CALL_WINDOW = 4 << 20
CONNECTION_WINDOW = 16 << 20
UNREAD_BYTES = 64 << 20  # of all calls; beyond it, the connection is paused
# With this much of its replies unsent, or a quarter of the arena, no more inferences are read.
UNSENT_BYTES = 256 << 20


def message_too_large(most: int, size: int | None = None) -> InputTooLarge:
    what = "it expands to more than" if size is None else f"{size} vs."
    return InputTooLarge(
        f"Received message larger than max ({what} {most}); raise --http-max-input-size"
    )


def headers_too_large(size: int) -> HeadersTooLarge:
    message = f"the call's metadata has {size} bytes, and the most is {HEADER_BYTES}"
    return HeadersTooLarge(message)


def too_much_unsent(most: int) -> TooMuchUnread:
    return TooMuchUnread(
        f"the reply was dropped, because more than {most} bytes of this connection's replies are"
        " unread, which is half of --arena-limit"
    )


def stalled(seconds: float) -> OverLimit:
    return OverLimit(
        f"the call made no progress for {seconds:g} s, and held memory that is short;"
        " see --arena-limit"
    )
