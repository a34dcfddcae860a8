"""Sound messages, damaged at random: each decoder refuses them, or returns something sound."""

import struct
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from faults.effort import damaged, edits, effort
from pb_runtime import tensors
from pb_runtime.arena.arena import SMALLEST_LIMIT, Arena
from pb_runtime.errors import InferenceError
from pb_runtime.host.ledger import Ledger
from pb_runtime.wire import buffers, codec, strings
from pb_runtime.wire.codec import RequestData, Response
from pb_runtime.wire.structs import WireError


@pytest.fixture(scope="module")
def lent():
    """Tensors of each kind, and a ledger that has their blocks."""
    arena, ledger = Arena(SMALLEST_LIMIT), Ledger()
    arrays = [np.float32([[1, 2]]), np.array([b"ab", b""], object), np.zeros((3, 9000), np.int16)]
    sent = [tensors.from_array(arena, f"t{index}", array) for index, array in enumerate(arrays)]
    ledger.lend(sent[-1].data)
    yield sent, ledger
    arena.close()


def check_is_safe_to_read(received):
    for tensor in received:
        assert len(tensor.buffer()) == tensor.nbytes
        try:
            assert tensor.to_array().shape == tensor.shape
        except InferenceError:
            assert tensor.dtype == "BYTES"


@effort(200)
@given(edits)
def test_damaged_requests(lent, edits):
    sent, ledger = lent
    request = RequestData("m", sent, ("y",), request_id="id", correlation_id="c", parameters="{}")
    message = damaged(codec.encode_request(request, bool) * 2, edits)
    with suppress(WireError):
        for received in codec.decode_requests(message, ledger.resolve, RequestData):
            check_is_safe_to_read(received.inputs)


@effort(200)
@given(edits)
def test_damaged_responses(lent, edits):
    sent, ledger = lent
    responses = [Response(sent, parameters="{}"), Response([], error=InferenceError("no"))]
    message = damaged(b"".join(codec.encode_response(each, bool) for each in responses), edits)
    with suppress(WireError):
        for received in codec.decode_responses(message, ledger.resolve):
            check_is_safe_to_read(received.outputs)


@effort(50)
@given(edits)
def test_damaged_requests_for_room(edits):
    message = buffers.encode_wanted([(1 << 20, buffers.ON_CPU)] * 2)
    with suppress(WireError):
        assert all(size >= 0 for size, _ in buffers.decode_wanted(damaged(message, edits)))


@effort(200)
@given(st.lists(st.binary(max_size=5), min_size=1, max_size=4), st.sampled_from([1, 300]), edits)
def test_damaged_strings_are_refused_or_are_exactly_what_the_bytes_say(items, repeats, edits):
    def layout(elements):
        return b"".join(struct.pack("<I", len(element)) + element for element in elements)

    items = items * repeats  # long tensors have a decoder of their own
    data = damaged(layout(items), edits)
    try:
        elements = strings.deserialize(data, len(items))
    except ValueError:
        assert data != layout(items)
    else:
        assert len(elements) == len(items) and layout(elements) == data
