"""The kinds of doorbell, and the control messages that are not worth a struct.

From the host, `value` is always the number of messages that it has read from the
stub's outbox. Once that equals the number written, the outbox is free again.
A reply from the host with no message means that the arena had no room for one.
"""

from __future__ import annotations

import signal
from typing import Any

import msgpack

from pb_runtime.errors import CODES, ERROR_KINDS, InferenceError
from pb_runtime.wire.record import error_kind
from pb_runtime.wire.structs import WireError

# Either way. `token` pairs a reply with its call.
CALL = 1  # msgpack [method, arguments]; a token of 0 wants no reply
REPLY = 2  # msgpack [result, error]
RESPONSES = 3  # ResponseShm records; a stub sets `value` if it knows that they are paused

# From the host.
SEGMENT = 4  # `token` is a segment id; a SlabShm follows, or else a datagram with its descriptor
EXECUTE = 5  # InferRequestShm records: one batch
BUFFERS = 6  # a GPUBuffersShm
WAKE = 7  # look again at `value`, and at the flags of request `token`
RECALL = 13  # close slab `token`, and release its own handle

# From a stub. A connected process sends these too, apart from DONE and DROPPED.
DONE = 8  # as RESPONSES; the batch led by request `token` has run for `value` ns
INFER = 9  # an InferRequestShm: a BLS call, made by the thread `value`; 0 from a connection
ALLOCATE = 10  # BufferShm records
RELEASE = 11  # nothing but the releases
CONSUMED = 12  # the model has taken `value` responses of BLS call `token`

# From a stub, with no message and no releases, so that sending one needs no lock.
UNORDERED = 128
SYNC = 128  # asks for a WAKE
DROPPED = 129  # nothing can answer request `token` any more
CANCEL = 130  # BLS call `token`

NUDGE = 255  # this byte alone, either way: look in the mailbox

MAX_RELEASES = 500
MAX_DATAGRAM = 4096

# On this signal, a stub's thread writes its own stack to the memfd of this name. It needs no GIL.
STACK_SIGNAL = signal.SIGRTMAX - 3
STACK_FILE = "pb-stack"


def is_worth_reporting(responses: int, nbytes: int) -> bool:
    """CONSUMED goes in steps, each well inside the smallest window that the host keeps."""
    return responses >= 64 or nbytes >= 32 * 1024


def pack_call(method: str, arguments: dict[str, Any]) -> bytes:
    return _pack([method, arguments])


def unpack_call(message: bytes) -> tuple[str, dict[str, Any]]:
    match _unpack(message):
        case [str(method), dict(arguments)] if all(type(name) is str for name in arguments):
            return method, arguments
    raise WireError("a call is a method's name and its arguments")


def pack_reply(result: Any) -> bytes:
    """Pack what a call returned, or the InferenceError that it raised."""
    if not isinstance(result, InferenceError):
        return _pack([result, None])
    error = result
    texts = [error.message, error.model, error.traceback]
    return _pack([None, [error_kind(error), error.code.value, *texts]])


def unpack_reply(message: bytes) -> Any:
    match _unpack(message):
        case [result, None]:
            return result
        case [_, [int(kind), code, str(text), str(model), str(traceback)]] if (
            0 <= kind < len(ERROR_KINDS) and code in CODES
        ):
            return ERROR_KINDS[kind](text, code, model=model, traceback=traceback)
    raise WireError("a reply is a result or an error")


def _unpack(message: bytes) -> Any:
    try:
        return msgpack.unpackb(message)
    except (ValueError, msgpack.UnpackException) as error:
        raise WireError(f"a control message is not msgpack: {error}") from None


def _pack(value: Any) -> bytes:
    packed: bytes = msgpack.packb(value, unicode_errors="backslashreplace")
    return packed
