"""Clients' CUDA shared memory. This process is the client, and a real server opens its handles."""

import base64
import itertools
import os
import queue
from contextlib import closing

import numpy as np
import posix_ipc
import pytest
from tritonclient.utils import InferenceServerException, serialize_byte_tensor

from pb_runtime.gpu.driver import Allocation
from pb_runtime.wire.device_array import Span
from serving import PATIENCE, PROTOCOLS, Server, client_module, tensors

X = np.arange(6, dtype=np.float32)
SIZE = 2 << 20


class Memory:
    """What `tritonclient.utils.cuda_shared_memory` makes."""

    def __init__(self, driver):
        self._driver, self._allocation = driver, Allocation(0, SIZE)
        self.handle = base64.b64encode(driver.export(0, self._allocation.address))

    def put(self, array, offset=0):
        self._driver.copy(0, self._allocation.address + offset, array.ctypes.data, array.nbytes)
        self._driver.synchronize(0)

    def get(self, count, offset=0):
        return Span(self._allocation.address + offset, 0, (count,), "FP32", self).to_numpy()


@pytest.fixture(scope="module")
def server(device, tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    for name in ("gpu", "cpu_inputs", "stream"):
        device.write(root, name)
    with Server(root, "--allow-client-shm=true") as server:
        yield server


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param


@pytest.fixture
def client(server, protocol):
    return server.client(protocol)


@pytest.fixture
def memory(device, client):
    """Registered as "cuda". The simulator objects if it is still open when it is freed."""
    memory = Memory(device.driver)
    client.register_cuda_shared_memory("cuda", memory.handle, 0, 1024)
    yield memory
    client.unregister_cuda_shared_memory()
    client.unregister_system_shared_memory()


def placed(protocol, source=("cuda", 24, 0), target=("cuda", 24, 512), dtype="FP32", shape=(6,)):
    module = client_module(protocol)
    x, y = module.InferInput("X", list(shape), dtype), module.InferRequestedOutput("Y")
    x.set_shared_memory(*source)
    if target:
        y.set_shared_memory(*target)
    return {"inputs": [x], "outputs": [y]}


def test_a_region_is_listed_until_it_is_unregistered(server, client, memory):
    def listed(kind="cuda"):
        return server.request("GET", f"/v2/{kind}sharedmemory/status").json()

    assert listed() == [{"name": "cuda", "device_id": 0, "byte_size": 1024}]
    assert server.client("grpc").get_cuda_shared_memory_status().regions["cuda"].byte_size == 1024
    assert listed("system") == []
    with pytest.raises(InferenceServerException, match="already in manager"):
        client.register_cuda_shared_memory("cuda", memory.handle, 0, 1024)
    client.unregister_cuda_shared_memory("cuda")
    assert listed() == []


@pytest.mark.parametrize(("model", "do"), [("gpu", "add"), ("cpu_inputs", "as_numpy")])
def test_inputs_and_outputs_lie_in_a_region(client, protocol, memory, model, do):
    memory.put(X, 64)
    client.infer(model, **placed(protocol, ("cuda", 24, 64)), parameters={"do": do})
    assert np.array_equal(memory.get(6, 512), X + (do == "add"))
    assert np.array_equal(memory.get(6, 64), X)


@pytest.mark.parametrize("protocol", ["http"])
def test_a_handle_under_two_names_outlives_either(client, protocol, memory):
    memory.put(X)
    client.register_cuda_shared_memory("twin", memory.handle, 0, 1024)
    client.unregister_cuda_shared_memory("cuda")
    client.infer("gpu", **placed(protocol, ("twin", 24, 0), ("twin", 24, 512)))
    assert np.array_equal(memory.get(6, 512), X + 1)


def test_strings_are_read_from_a_region(client, protocol, memory):
    raw = np.frombuffer(serialize_byte_tensor(np.array([b"a", b"bc"], object)).item(), np.uint8)
    memory.put(raw)
    request = placed(protocol, ("cuda", raw.nbytes, 0), None, "BYTES", (2,))
    result = client.infer("gpu", **request, parameters={"do": "strings"})
    assert result.as_numpy("Y").tolist() == [b"a", b"bc"]


def test_cuda_and_system_regions_mix(client, protocol, memory):
    system = posix_ipc.SharedMemory(None, posix_ipc.O_CREX, size=1024)
    try:
        client.register_system_shared_memory("system", system.name, 1024)
        memory.put(X)
        client.infer("gpu", **placed(protocol, target=("system", 24, 0)))
        assert os.pread(system.fd, 24, 0) == (X + 1).tobytes()
        client.infer("gpu", **placed(protocol, ("system", 24, 0)), parameters={"do": "own"})
        assert np.array_equal(memory.get(6, 512), X + 2)
    finally:
        system.unlink()
        system.close_fd()


@pytest.mark.parametrize("size", [6, 100_000])
def test_a_device_output_with_no_region_comes_in_the_response(server, client, protocol, size):
    x = np.arange(size, dtype=np.float32)
    result = client.infer("gpu", tensors(protocol, {"X": x}), parameters={"do": "own"})
    assert np.array_equal(result.as_numpy("Y"), x + 1)


def test_a_device_output_comes_as_json(server):
    x = {"name": "X", "datatype": "INT32", "shape": [2], "data": [1, 2]}
    body = {"inputs": [x], "parameters": {"do": "own"}}
    reply = server.request("POST", "/v2/models/gpu/infer", body)
    assert reply.json()["outputs"][0]["data"] == [2, 3]


@pytest.mark.parametrize("protocol", ["grpc"])
def test_a_stream_uses_regions_and_outlives_a_failed_copy(server, device, protocol, memory):
    memory.put(X)
    replies = queue.Queue()
    with closing(server.new_client("grpc")) as client:
        client.start_stream(lambda result, error: replies.put(error))
        for target in (("cuda", 24, 512), None):
            with device.failing("memcpy", skip=1):
                client.async_stream_infer("gpu", **placed("grpc", target=target))
                assert "cannot copy 24 bytes" in replies.get(timeout=PATIENCE).message()
        client.async_stream_infer("gpu", **placed("grpc"))
        assert replies.get(timeout=PATIENCE) is None
    assert np.array_equal(memory.get(6, 512), X + 1)


@pytest.mark.parametrize("protocol", ["http"])
def test_a_fault_at_any_device_call_fails_at_most_its_own_request(client, device, protocol, memory):
    errors = 0
    for skip in itertools.count():
        memory.put(X + skip)
        with device.failing(skip=skip) as fault:
            try:
                client.infer("gpu", **placed(protocol))
                message = None
            except InferenceServerException as error:
                message = error.message()
        if message is None:
            assert np.array_equal(memory.get(6, 512), X + skip + 1), fault
        else:
            assert "cudaErrorUnknown" in message, fault
            errors += 1
        if fault["failed"] is None:
            break
    assert errors


@pytest.mark.parametrize("skip", [0, 1], ids=["input", "output"])
@pytest.mark.parametrize("target", [("cuda", 24, 512), None], ids=["region", "response"])
def test_a_failed_copy_is_the_requests_error(client, device, protocol, memory, skip, target):
    with (
        device.failing("memcpy", skip=skip),
        pytest.raises(InferenceServerException, match="cannot copy 24 bytes"),
    ):
        client.infer("gpu", **placed(protocol, target=target))


@pytest.mark.parametrize(
    ("where", "text"),
    [
        ({"source": ("cuda", 24, 1024)}, "Invalid offset for"),
        ({"source": ("cuda", 24, 1001)}, r"Invalid offset \+ byte size"),
        ({"target": ("cuda", 24, 1001)}, r"Invalid offset \+ byte size"),
        ({"target": ("cuda", 8, 0)}, "should be at least 24 bytes"),
        ({"source": ("other", 24, 0)}, "Unable to find shared memory region"),
    ],
)
def test_a_range_outside_its_region_is_refused(client, protocol, memory, where, text):
    with pytest.raises(InferenceServerException, match=text):
        client.infer("gpu", **placed(protocol, **where))


def test_a_bad_registration_is_refused_and_leaves_nothing_open(client, device):
    memory = Memory(device.driver)
    for handle, device_id, size, text in [
        (memory.handle, 0, SIZE + 1, f"has {SIZE} bytes, too few"),
        (memory.handle, 99, 8, "there is no GPU 99"),
        (base64.b64encode(b"short"), 0, 8, "has 5 bytes, not 64"),
        (base64.b64encode(bytes(64)), 0, 8, "cannot open an IPC handle"),
    ]:
        with pytest.raises(InferenceServerException, match=text):
            client.register_cuda_shared_memory("bad", handle, device_id, size)
    with (
        device.failing("cuMemGetAddressRange_v2"),
        pytest.raises(InferenceServerException, match="cannot measure an allocation"),
    ):
        client.register_cuda_shared_memory("bad", memory.handle, 0, 8)
    with pytest.raises(InferenceServerException, match="Unable to find cuda shared memory"):
        client.get_cuda_shared_memory_status("bad")
