import os
import queue
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.utils.shared_memory as stock
from tritonclient.utils import InferenceServerException

from serving import PATIENCE, client_module, refused, tensors
from support import wait_until


def placed(protocol, region, count, offset=0, name="IN"):
    tensor = client_module(protocol).InferInput(name, [count], "FP32")
    tensor.set_shared_memory(region, 4 * count, offset)
    return [tensor]


def into(protocol, region, size, offset=0, name="OUT"):
    output = client_module(protocol).InferRequestedOutput(name)
    output.set_shared_memory(region, size, offset)
    return [output]


def registered(server):
    return {row["name"] for row in server.request("GET", "/v2/systemsharedmemory/status").json()}


def open_in(server, memory):
    folder = f"/proc/{server.process.pid}/fd"
    return any(memory.name in os.path.realpath(f"{folder}/{fd}") for fd in os.listdir(folder))


def test_the_stock_utilities_work(client, protocol):
    name, values = f"pb-test-stock-{os.getpid()}", np.arange(4, dtype="f4")
    handle = stock.create_shared_memory_region(name, f"/{name}", 32)
    try:
        stock.set_shared_memory_region(handle, [values])
        client.register_system_shared_memory(name, f"/{name}", 32)
        client.infer("echo", placed(protocol, name, 4), outputs=into(protocol, name, 16, 16))
        assert stock.get_contents_as_numpy(handle, np.float32, [4], 16).tolist() == [0, 1, 2, 3]
        client.unregister_system_shared_memory(name)
    finally:
        stock.destroy_shared_memory_region(handle)


@pytest.mark.parametrize("count", [5, 1_500_001])
def test_offsets_add_up_and_regions_mix_with_inline_tensors(client, protocol, shared, count):
    values, size = np.arange(1, count + 1, dtype="f4"), 4 * count
    memory = shared(2 * size + 200)
    client.register_system_shared_memory(memory.name, memory.key, 2 * size + 100, offset=7)
    memory.write(7 + 3, values)
    inline = tensors(protocol, {"before": np.int8([1]), "after": np.int8([2])})
    inputs = [inline[0], *placed(protocol, memory.name, count, 3), inline[1]]
    outputs = into(protocol, memory.name, size + 9, size + 50, "IN")
    outputs += map(client_module(protocol).InferRequestedOutput, ["before", "after"])
    result = client.infer("anything", inputs, outputs=outputs)
    assert (result.as_numpy("before"), result.as_numpy("after")) == ([1], [2])
    assert memory.read(size + 56, size + 2) == b"\0" + values.tobytes() + b"\0"


def test_a_stream_reads_and_writes_regions(server, shared):
    results = queue.SimpleQueue()
    with server.new_client("grpc") as client:
        memory = shared(8).register(client)
        memory.write(0, np.float32([7]))
        client.start_stream(lambda result, error: results.put(error))
        outputs = into("grpc", memory.name, 4, 4)
        client.async_stream_infer("echo", placed("grpc", memory.name, 1), outputs=outputs)
        assert results.get(timeout=PATIENCE) is None
    assert memory.read(4, 4) == np.float32([7]).tobytes()


def test_status_and_unregister_cover_one_region_or_all(server, client, shared):
    one, other = shared(8).register(client), shared(8).register(client)
    assert one.key in str(client.get_system_shared_memory_status(one.name))
    with refused("already in manager"):
        one.register(client)
    client.unregister_cuda_shared_memory()
    client.unregister_system_shared_memory(one.name)
    assert registered(server) & {one.name, other.name} == {other.name}
    assert (open_in(server, one), open_in(server, other)) == (False, True)
    client.unregister_system_shared_memory()
    assert not registered(server)


def test_an_unknown_region_is_told_which_ones_exist(client, protocol, shared):
    client.unregister_system_shared_memory()
    memory = shared(8).register(client)
    hint = "unregister without a name removes every client's regions"
    with refused(f"Unable to find shared memory region: 'ghost'.*{memory.name}.*{hint}"):
        client.infer("echo", placed(protocol, "ghost", 1))


@pytest.mark.parametrize(("offset", "size"), [(0, 17), (9, 8), (2**64 - 1, 2), (2**63, 2**63)])
def test_a_registration_must_lie_within_its_object(client, shared, offset, size):
    memory = shared(16)
    with refused("has 16 bytes, too few"):
        client.register_system_shared_memory(memory.name, memory.key, size, offset)


@pytest.mark.parametrize("key", ["/pb-test-absent", "/a/b", "", "/", "/a\0b"])
def test_a_key_must_name_shared_memory(client, key):
    with refused("Unable to open shared memory region"):
        client.register_system_shared_memory("r", key, 1)


@pytest.mark.parametrize("offset", [13, 16, 2**63 - 1, -4])
def test_a_tensor_must_lie_within_its_region(client, protocol, shared, offset):
    memory = shared(64)
    client.register_system_shared_memory(memory.name, memory.key, 16)
    with refused("Invalid offset|'shared_memory_offset' must be"):
        client.infer("echo", placed(protocol, memory.name, 1, offset))
    with refused("Invalid offset|'shared_memory_offset' must be"):
        outputs = into(protocol, memory.name, 4, offset)
        client.infer("echo", placed(protocol, memory.name, 1), outputs=outputs)


def test_a_small_output_region_is_told_the_size_and_left_alone(client, protocol, shared):
    memory = shared(64).register(client)
    inputs = tensors(protocol, {"IN": np.ones(3, "f4")})
    with refused(r"\(8 bytes\) should be at least 12 bytes"):
        client.infer("echo", inputs, outputs=into(protocol, memory.name, 8))
    assert memory.read(0, 64) == bytes(64)


def hold(server, protocol, memory, folder):
    """A request whose input is read, and whose output is due once `folder` has `open`."""

    def infer():
        with server.new_client(protocol) as client:
            client.infer(
                "held",
                placed(protocol, memory.name, 1),
                outputs=into(protocol, memory.name, 4, 4),
                parameters={"folder": str(folder)},
            )

    pool = ThreadPoolExecutor(1)
    held = pool.submit(infer)
    pool.shutdown(wait=False)
    wait_until((folder / "reached").exists)
    return held


def test_unregistering_during_a_request_is_safe(server, client, protocol, shared, tmp_path):
    memory, successor = shared(8).register(client), shared(8)
    memory.write(0, np.float32([7]))
    held = hold(server, protocol, memory, tmp_path)
    client.unregister_system_shared_memory(memory.name)
    client.register_system_shared_memory(memory.name, successor.key, 8)
    (tmp_path / "open").touch()
    held.result(PATIENCE)
    assert (memory.read(4, 4), successor.read(0, 8)) == (np.float32([7]).tobytes(), bytes(8))
    wait_until(lambda: not open_in(server, memory))


def test_a_region_that_shrinks_in_a_request_stays_so(server, client, protocol, shared, tmp_path):
    memory = shared(8).register(client)
    held = hold(server, protocol, memory, tmp_path)
    os.ftruncate(memory.fd, 0)
    (tmp_path / "open").touch()
    with refused("has shrunk"):
        held.result(PATIENCE)
    assert os.fstat(memory.fd).st_size == 0


def test_shrinking_or_unlinking_a_region_harms_nobody_else(client, protocol, shared):
    shrunk, unlinked, sound = (shared(1 << 20).register(client) for _ in range(3))
    os.ftruncate(shrunk.fd, 10)
    os.unlink(unlinked.path)
    for memory, phrase in ((shrunk, "has shrunk"), (unlinked, "was unlinked")):
        with refused(phrase):
            client.infer("echo", placed(protocol, memory.name, 1 << 18))
    assert client.infer("echo", placed(protocol, sound.name, 2)).as_numpy("OUT").tolist() == [0, 0]


def test_a_large_tensor_moves_between_odd_offsets_and_its_region_closes(server, shared):
    client, values = server.client("http"), np.arange(1_300_001, dtype="f4")
    size, memory = values.nbytes, shared(11 << 20)
    client.register_system_shared_memory(memory.name, memory.key, memory.size - 3, offset=3)
    memory.write(3 + 5, values)
    outputs = into("http", memory.name, size + 1, size + 6)
    client.infer("echo", placed("http", memory.name, len(values), 5), outputs=outputs)
    assert memory.read(3 + size + 5, size + 2) == b"\0" + values.tobytes() + b"\0"
    client.unregister_system_shared_memory(memory.name)
    wait_until(lambda: not open_in(server, memory))


def test_a_region_that_shrinks_during_large_copies_gives_answers_or_errors(server, shared):
    client, size = server.client("http"), 8 << 20
    memory = shared(2 * size).register(client)
    inputs, outputs = placed("http", memory.name, size // 4), into("http", memory.name, size, size)
    with ThreadPoolExecutor(1) as pool:
        for step in range(20):
            os.ftruncate(memory.fd, 2 * size)
            shrinking = pool.submit(shrink_later, memory, step / 1000, size + 4096)
            try:
                client.infer("echo", inputs, outputs=outputs)
            except InferenceServerException as error:
                assert "has shrunk" in error.message()
            shrinking.result()
    assert client.is_server_live()


def shrink_later(memory, seconds, size):
    time.sleep(seconds)  # any moment will do
    os.ftruncate(memory.fd, size)


def test_many_clients_register_infer_and_unregister_at_once(server, shared):
    """Threads are many, since on a busy machine a round trip is mostly waiting."""
    threads, rounds = 16, 128

    def run(number):
        protocol, memory = "http" if number % 4 else "grpc", shared(256)
        inputs = [client_module(protocol).InferInput(name, [1, 4], "INT64") for name in "ABC"]
        for index, tensor in enumerate(inputs):
            tensor.set_shared_memory(memory.name, 32, 8 + 40 * index)
        random, total = np.random.default_rng(number), 0
        with server.new_client(protocol) as client:
            for step in range(rounds):
                values = random.integers(1 << 40, size=(3, 4))
                for index, row in enumerate(values):
                    memory.write(8 + 40 * index, row)
                memory.register(client)
                client.infer(
                    "total",
                    inputs,
                    outputs=into(protocol, memory.name, 32, 200),
                    sequence_id=1000 + number,
                    sequence_start=step == 0,
                    sequence_end=step == rounds - 1,
                )
                client.unregister_system_shared_memory(memory.name)
                total += values.sum(axis=0)
                assert memory.read(200, 32) == total.tobytes()
        return memory

    with ThreadPoolExecutor(threads) as pool:
        memories = list(pool.map(run, range(threads)))
    wait_until(lambda: not any(open_in(server, memory) for memory in memories))
