"""Records come back as they were sent, and damaged ones give WireError and nothing else."""

import dataclasses
import math
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pb_runtime import ArenaFull, DeadlineExceeded, InferenceError, StubCrashed
from pb_runtime.arena.arena import Arena
from pb_runtime.errors import Code
from pb_runtime.wire import codec, dtypes
from pb_runtime.wire.codec import RequestData, Response
from pb_runtime.wire.structs import WireError
from pb_runtime.wire.tensor import WireTensor

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)

BLOCK = Arena(1 << 20).allocate(4096)


def lend(tensor):
    return tensor.shared


def resolve(handle, size):
    if handle != BLOCK.handle or size > BLOCK.size:
        raise WireError("not on loan")
    return BLOCK


def unsigned(bits):
    return st.integers(0, (1 << bits) - 1)


text = st.text(max_size=12)
names = st.text(min_size=1, max_size=8)


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from(dtypes.NAMES[1:]))
    shape = tuple(draw(st.lists(st.integers(0, 3), max_size=3)))
    nbytes = math.prod(shape) * dtypes.ITEM_SIZE.get(dtype, 4)
    if draw(st.booleans()):
        place = (BLOCK, draw(st.integers(0, 1024)), draw(st.booleans()))
    else:
        place = (draw(st.binary(min_size=nbytes, max_size=nbytes)),)
    return WireTensor(draw(names), dtype, shape, nbytes, *place)


errors = st.builds(
    lambda kind, message, code, model, trace: kind(message, code, model=model, traceback=trace),
    st.sampled_from([InferenceError, StubCrashed, DeadlineExceeded, ArenaFull]),
    text,
    st.sampled_from(Code),
    text,
    text,
)
requests = st.builds(
    RequestData,
    model_name=text,
    inputs=st.lists(tensors(), max_size=3),
    outputs=st.lists(names, max_size=3).map(tuple),
    token=unsigned(64),
    parent_token=unsigned(64),
    model_version=st.integers(-1, (1 << 63) - 1),
    timeout=unsigned(64),
    flags=unsigned(32),
    is_decoupled=st.booleans(),
    is_blocking=st.booleans(),
    preferred_memory=st.sampled_from([0, 2]),
    preferred_device_id=unsigned(8),
    request_id=text,
    correlation_id=unsigned(64) | names,
    parameters=text,
    trace_context=text,
)
responses = st.builds(
    Response,
    outputs=st.lists(tensors(), max_size=3),
    last=st.booleans(),
    error=st.none() | errors,
    empty=st.booleans(),
    parameters=text,
    token=unsigned(64),
)

KINDS = {
    "requests": (
        requests,
        codec.encode_request,
        lambda message: codec.decode_requests(message, resolve, RequestData),
    ),
    "responses": (
        responses,
        codec.encode_response,
        lambda message: codec.decode_responses(message, resolve),
    ),
}
each_kind = pytest.mark.parametrize(("records", "encode", "decode"), KINDS.values(), ids=KINDS)


def plain(value):
    """What a record says, in a form that compares by value."""
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, InferenceError):
        return type(value), value.message, value.code, value.model, value.traceback
    if isinstance(value, WireTensor):
        place = (value.start, value.shared) if value.data is BLOCK else bytes(value.buffer())
        return value.name, value.dtype, value.shape, value.nbytes, place
    if dataclasses.is_dataclass(value):
        fields = (field.name for field in dataclasses.fields(value) if field.name != "offset")
        return {name: plain(getattr(value, name)) for name in fields}
    return value


def check_is_sound(records):
    """Damage can leave a valid record, whose tensors must then be safe to read."""
    for record in records:
        for tensor in record.outputs if isinstance(record, Response) else record.inputs:
            assert len(tensor.buffer()) == tensor.nbytes
            if tensor.dtype != "BYTES":
                assert tensor.to_array().shape == tensor.shape


@each_kind
@seeded
@given(data=st.data())
def test_a_message_makes_the_round_trip(records, encode, decode, data):
    sent = data.draw(st.lists(records, max_size=3))
    assert plain(decode(b"".join(encode(record, lend) for record in sent))) == plain(sent)


@each_kind
@settings(seeded, max_examples=20)
@given(data=st.data())
def test_a_record_cut_short_anywhere_is_refused(records, encode, decode, data):
    message = encode(data.draw(records), lend)
    for size in range(1, len(message)):
        with pytest.raises(WireError):
            decode(message[:size])


@each_kind
@settings(seeded, max_examples=25)
@given(data=st.data(), damage=st.binary(min_size=1, max_size=8))
def test_damage_anywhere_gives_a_wire_error_or_a_sound_record(
    records, encode, decode, data, damage
):
    message = encode(data.draw(records), lend)
    for start in range(len(message)):
        for patch in (damage, b"\xff" * 8, b"\0" * 4):
            with suppress(WireError):
                check_is_sound(decode(message[:start] + patch + message[start + len(patch) :]))


@each_kind
@seeded
@given(noise=st.binary(min_size=1, max_size=400))
def test_noise_gives_a_wire_error_or_a_sound_record(records, encode, decode, noise):
    with suppress(WireError):
        check_is_sound(decode(noise))


@pytest.mark.parametrize(
    ("shape", "nbytes", "start"),
    [((3,), 8, 0), ((-1, -2), 8, 0), ((0, 1 << 62), 0, 0), ((1,) * 33, 4, 0), ((2,), 8, 4090)],
    ids=["wrong size", "negative", "too many to describe", "too many axes", "past its block"],
)
def test_an_impossible_tensor_is_refused(shape, nbytes, start):
    response = Response([WireTensor("y", "FP32", shape, nbytes, BLOCK, start)])
    with pytest.raises(WireError):
        codec.decode_responses(codec.encode_response(response, lend), resolve)
