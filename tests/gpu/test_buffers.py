"""The rules of GPUBuffersShm's builder, and what the host refuses to believe about a device."""

import pytest

from pb_runtime import ArenaFull, InferenceError
from pb_runtime.arena.arena import Arena
from pb_runtime.wire import codec
from pb_runtime.wire.buffers import BuffersBuilder, decode_buffers, decode_wanted, encode_wanted
from pb_runtime.wire.structs import BufferShm, GPUBuffersShm, WireError
from pb_runtime.wire.tensor import WireTensor


@pytest.fixture
def arena(device):
    return Arena(32 << 20)


def test_buffers_arrive_in_order_and_say_where_they_lie(arena, device):
    builder, blocks, lent = BuffersBuilder(), [arena.devices.allocate(8, 0), arena.allocate(9)], []
    for block in blocks:
        builder.add(block)
    record = builder.complete(lent.append)
    assert lent == blocks
    assert GPUBuffersShm.unpack_from(record) == (1, 2, 0, GPUBuffersShm.size)
    assert list(BufferShm.iter_unpack(record[GPUBuffersShm.size :])) == [
        (blocks[0].handle, 8, 2, device.driver.keys()[0]),
        (blocks[1].handle, 9, 0, 0),
    ]


def test_the_first_error_wins_and_gives_the_buffers_back(arena):
    builder, lent = BuffersBuilder(), []
    builder.add(arena.devices.allocate(8, 0))
    builder.fail(ArenaFull("first"))
    builder.fail(InferenceError("second"))
    builder.add(arena.devices.allocate(8, 0))
    error = decode_buffers(builder.complete(lent.append), None)
    assert (type(error), error.message, lent, arena.devices.used()) == (ArenaFull, "first", [], 0)


def test_a_completed_builder_takes_nothing_more(arena):
    builder = BuffersBuilder()
    builder.complete(print)
    for method, argument in (("complete", print), ("add", arena.allocate(1)), ("fail", None)):
        with pytest.raises(RuntimeError, match="already been completed"):
            getattr(builder, method)(argument)


def test_nonsense_about_a_device_is_a_wire_error(arena):
    on_gpu, on_cpu = arena.devices.allocate(8, 0), arena.allocate(8)
    for dtype, said, found in (
        ("FP32", on_gpu, on_cpu),
        ("FP32", on_cpu, on_gpu),
        ("BYTES", on_gpu, on_gpu),
    ):
        response = codec.Response([WireTensor("Y", dtype, (2,), 8, said)])
        with pytest.raises(WireError, match="memory"):
            codec.decode_responses(codec.encode_response(response, bool), lambda *_, b=found: b)
    with pytest.raises(WireError, match="no buffer can lie"):
        decode_wanted(encode_wanted([(8, (7, 0))]))
