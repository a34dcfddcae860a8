"""Every struct that crosses between processes, declared once. All are little-endian.

A *message* is one block of the arena that holds one or more *records*. A record
is a struct followed by what it refers to. A handle of 0 means absent; a handle
in segment 0 is an offset from the start of its own record, so a record reads the
same wherever it lies and its layout can be cached.

The sender writes a message before it rings the doorbell, and the receiver copies
it before reading, so neither side can be surprised by the other. The only bytes
written later are the four marked in `InferRequestShm`, each by one side alone.
"""

from __future__ import annotations

import struct

WIRE_VERSION = 4

# Begins the line of a stub's last words in which it says why it has ended itself.
REASON = "Reason: "


class WireError(Exception):
    """The peer's bytes make no sense."""


class Layout(struct.Struct):
    """A precompiled struct that knows its fields by name."""

    def __new__(cls, **fields: str) -> Layout:
        # From Python 3.15, a Struct takes its format here. Before that, it takes it in __init__.
        return super().__new__(cls, "<" + "".join(fields.values()))  # type: ignore[call-arg, unused-ignore]

    def __init__(self, **fields: str) -> None:
        super().__init__("<" + "".join(fields.values()))
        self.fields = fields

    def split(self, name: str) -> tuple[Layout, Layout]:
        """The fields before `name`, and the rest."""
        fields, index = list(self.fields.items()), list(self.fields).index(name)
        return Layout(**dict(fields[:index])), Layout(**dict(fields[index:]))

    def offset_of(self, name: str) -> int:
        return self.split(name)[0].size


# Followed by input_count TensorShm, then requested_output_count handles of strings.
InferRequestShm = Layout(
    token="Q",
    parent_token="Q",  # BLS: a request of the execute() that makes this call
    layout_size="I",  # of the tensors, shapes and names that follow this struct
    size="I",  # of the whole record
    input_count="I",
    requested_output_count="I",
    model_version="q",  # -1 for the latest
    timeout="Q",  # microseconds
    flags="I",
    is_decoupled="B",
    is_blocking="B",  # BLS: the caller's event loop stands still until the answer comes
    preferred_memory="B",
    preferred_device_id="B",
    priority="Q",
    model_name="Q",
    request_id="Q",
    correlation_id="Q",  # a CorrelationIdShm
    parameters="Q",  # a JSON string
    trace_context="Q",
    cancelled="B",  # the host sets it once
    paused="B",  # not 0 while the reader of the responses is behind; it changes at each read
    received="B",  # the stub sets it before the model sees the request
    request_release_flags="B",  # the stub sets it when execute() returns
    _="4x",
)
CANCELLED_AT = InferRequestShm.offset_of("cancelled")
PAUSED_AT = InferRequestShm.offset_of("paused")
RECEIVED_AT = InferRequestShm.offset_of("received")
RELEASE_FLAGS_AT = InferRequestShm.offset_of("request_release_flags")

# Followed by outputs_size TensorShm.
ResponseShm = Layout(
    token="Q",
    layout_size="I",
    size="I",
    outputs_size="I",
    has_error="B",
    is_last_response="B",
    is_empty="B",  # the flag alone, with no response
    _="x",
    error="Q",  # an ErrorShm
    parameters="Q",
)

TensorShm = Layout(
    name="Q",
    shape="Q",  # rank int64 values
    data="Q",  # a block, or a place in this record
    data_offset="Q",
    byte_size="Q",
    dtype="B",
    rank="B",
    memory_kind="B",
    is_shared="B",  # SHARED or CALLERS_OWN if someone else holds the block: do not write to it
    device_id="I",  # the start of a GPU's UUID, since its ordinal differs between processes
)

ErrorShm = Layout(code="B", kind="B", _="6x", message="Q", model_name="Q", traceback="Q")

# The host's answer to a stub that asks for room: buffer_count BufferShm, or an error.
GPUBuffersShm = Layout(success="B", _="3x", buffer_count="I", error="Q", buffers="Q")

# In a stub's request for room, `data` is 0.
BufferShm = Layout(data="Q", byte_size="Q", memory_kind="B", _="3x", device_id="I")

# Not in the arena: it follows the doorbell that announces a segment of device memory.
SlabShm = Layout(byte_size="Q", device_id="I", is_staged="B", _="3x", ipc_handle="64s")

# `value` is the number itself, or the handle of a string.
CorrelationIdShm = Layout(is_string="B", _="7x", value="Q")

# Followed by that many bytes of UTF-8.
StringShm = Layout(size="I")

# Not in the arena: one datagram on the socket, followed by the handles that it releases.
Doorbell = Layout(kind="B", _="3x", size="I", handle="Q", token="Q", value="Q")

# Not in the arena: the first datagram that a connected process gets. Its first two fields stay
# as they are in every wire version. After `is_refused`, the rest of the datagram says why.
Greeting = Layout(magic="4s", wire_version="I", is_refused="B", _="7x", arena_limit="Q")
GREETING_MAGIC = b"PBRT"

MEMORY_CPU = 0
MEMORY_GPU = 2
MEMORY_ANY = 255  # as a preference: none

SHARED = 1
CALLERS_OWN = 2  # from `runtime.empty`: the caller may change it once its call has ended

SEQUENCE_START = 1
SEQUENCE_END = 2
RELEASE_ALL = 1
RELEASE_RESCHEDULE = 2
