"""What a connected process can do: all that the host's own callers can."""

import asyncio
import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pb_runtime
import triton_python_backend_utils as pb_utils
from core.cases import LARGE, MIB, SMALL
from faults import traffic
from pb_runtime import ArenaFull, DeadlineExceeded, InferenceError, StubCrashed
from support import wait_until


class Mirror:
    """Returns its inputs by handle, with what it was told of the request."""

    def execute(self, requests):
        [request] = requests
        seen = {"id": request.request_id(), "parameters": request.parameters()}
        return [pb_utils.InferenceResponse(request.inputs(), parameters=seen)]


def wait_for(GATE):
    wait_until(lambda: os.path.exists(GATE.item()))
    return {"Y": [1]}


def endless(PAD):
    for step in range(1 << 60):
        yield {"STEP": step, "PAD": PAD}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("s") / "pb.sock"


@pytest.fixture(scope="module")
def host(open_module_runtime, tmp_path_factory, path):
    models = traffic.write_models(tmp_path_factory.mktemp("models"))
    host = open_module_runtime(models, listen=path, arena_limit=64 * MIB)
    for name, model in {"mirror": Mirror, "wait": wait_for, "endless": endless}.items():
        host.add(name, model)
    return host


@pytest.fixture
def connection(host, path):
    with pb_runtime.connect(path) as connection:
        yield connection


def pending(host, model):
    return host.status()["models"][model]["pending"]


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("kind", traffic.KINDS)
def test_every_kind_of_request_gets_its_answer(connection, kind, size):
    kind(connection, traffic.payload(8, size))


def test_threads_and_event_loops_share_a_connection(connection):
    def call(n):
        traffic.KINDS[n % 8](connection, traffic.payload(n, LARGE if n % 3 else SMALL))

    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(call, range(400)))) == 400


def test_more_requests_at_once_than_the_outbox_holds(path, host):
    async def call_all():
        async with pb_runtime.connect(path) as connection:
            calls = (
                connection.ainfer("batched", {"x": traffic.payload(n, 1000)}) for n in range(2000)
            )
            return [result["y"][0, 0] for result in await asyncio.gather(*calls)]

    assert asyncio.run(call_all()) == list(range(1, 2001))


def test_the_keywords_and_tensors_arrive_whole(connection):
    inputs = {f"T{n}": np.full(4000, n, np.float32) for n in range(40)}  # more than an outbox
    inputs["TEXT"] = np.array([b"a\0", b"b" * 100_000], object)
    result = connection.infer(
        "mirror", inputs, outputs=["TEXT", "T39"], request_id="é", parameters={"k": 1}
    )
    assert (result.id, result.parameters) == ("é", {"id": "é", "parameters": '{"k":1}'})
    assert {name: array.tolist() for name, array in result.items()} == {
        name: inputs[name].tolist() for name in ("TEXT", "T39")
    }


def test_python_values_take_the_declared_type_also_after_a_reload(host, connection):
    for declared, dtype in (("TYPE_FP16", np.float16), ("TYPE_INT8", np.int8)):
        config = {"input": [{"name": "X", "data_type": declared, "dims": [1]}]}
        host.add("typed", lambda X: {"Y": X}, config=config)
        assert connection.infer("typed", {"X": [1]})["Y"].dtype == dtype


def test_an_array_from_empty_goes_and_comes_back_by_handle(connection):
    frame = connection.empty(MIB, np.uint8)
    frame[:] = 7
    assert np.shares_memory(connection.infer("mirror", {"X": frame})["X"], frame)


def test_a_model_cannot_write_to_its_callers_array_and_results_are_private(host, connection):
    host.add("scribbler", lambda X: {"Y": np.add(X, 1, out=X)})
    frame = connection.empty(MIB, np.uint8)
    frame[:] = 7
    results = [connection.infer("scribbler", {"X": frame})["Y"] for _ in range(2)]
    results[0][:] = 0
    again = connection.infer("scribbler", {"X": results[1]})["Y"]
    assert [set(each.tolist()) for each in (frame, *results, again)] == [{7}, {0}, {8}, {9}]


@pytest.mark.parametrize(
    "call",
    [
        lambda runtime: runtime.infer("nothing", {}),
        lambda runtime: runtime.stream("nothing", {}),
        lambda runtime: runtime.infer("plain", {"x": np.zeros((1, 2))}),
        lambda runtime: runtime.infer("plain", {}),
        lambda runtime: runtime.infer("plain", {"x": traffic.payload(0)}, version=2),
        lambda runtime: runtime.infer("stream", {"x": traffic.payload(0)}),
        lambda runtime: runtime.infer("summer", {"x": traffic.payload(0)}),
        lambda runtime: runtime.infer("wait", {"GATE": [1, 2]}),
        lambda runtime: runtime.empty(1 << 40, np.uint8),
    ],
)
def test_errors_are_those_of_the_host(host, connection, call):
    def error_of(runtime):
        with pytest.raises(InferenceError) as raised:
            call(runtime)
        error = raised.value
        return type(error), error.code, error.message.split(" in use")[0][:90], error.traceback

    assert error_of(connection) == error_of(host)


def test_a_crash_is_the_callers_error_and_the_connection_goes_on(host, connection):
    host.add("fragile", lambda X: os.kill(os.getpid(), signal.SIGKILL) if X else {"Y": X})
    with pytest.raises(StubCrashed, match="SIGKILL"):
        connection.infer("fragile", {"X": 1})
    assert connection.infer("fragile", {"X": 0})["Y"] == 0


def test_a_timeout_and_a_cancelled_task_leave_the_queue(host, connection, tmp_path):
    inputs = {"GATE": str(tmp_path / "gate")}

    async def cancel_one():
        task = asyncio.ensure_future(connection.ainfer("wait", inputs))
        await asyncio.to_thread(wait_until, lambda: pending(host, "wait") == 1)
        task.cancel()

    running = connection.stream("wait", inputs)
    with pytest.raises(DeadlineExceeded):
        connection.infer("wait", inputs, timeout=0.05)
    wait_until(lambda: pending(host, "wait") == 0)
    asyncio.run(cancel_one())
    wait_until(lambda: pending(host, "wait") == 0)
    (tmp_path / "gate").touch()
    assert next(running)["Y"] == [1]


def test_priority_holds(host, connection, tmp_path):
    turns = [2, 1, 0]

    def numbered(GATE):
        return wait_for(GATE) | {"TURN": [turns.pop()]}

    levels = {"priority_levels": 2, "default_priority_level": 2}
    host.add("ranked", numbered, config={"max_batch_size": 1, "dynamic_batching": levels})
    inputs = {"GATE": [str(tmp_path / "gate")]}
    streams = [connection.stream("ranked", inputs, priority=level) for level in (2, 2, 1)]
    (tmp_path / "gate").touch()
    assert [next(each)["TURN"].item() for each in streams] == [0, 2, 1]


def test_an_unread_stream_holds_back_only_itself(host, connection):
    stream = connection.stream("endless", {"PAD": np.zeros(MIB, np.uint8)})
    time.sleep(0.5)  # enough to fill the arena several times
    traffic.large(connection, traffic.payload(8))
    assert [next(stream)["STEP"] for _ in range(200)] == list(range(200))
    stream.close()
    assert next(host.stream("endless", {"PAD": 0}, timeout=60))["STEP"] == 0


def test_requests_of_all_connections_share_batches(host, path):
    config = {"max_batch_size": 3, "dynamic_batching": {"max_queue_delay_microseconds": 10**8}}
    host.add("sum", lambda X: {"Y": np.full_like(X, X.sum())}, config=config)
    with pb_runtime.connect(path) as one, pb_runtime.connect(path) as two:
        streams = [each.stream("sum", {"X": [10**n]}) for n, each in enumerate((one, two, host))]
        assert [next(each)["Y"].item() for each in streams] == [111] * 3


def test_dropped_arrays_go_back_even_while_the_client_is_idle(host, connection):
    def used():
        return host.status()["arena"]["used"]

    kept = [connection.empty(24 * MIB, np.uint8) for _ in range(2)]
    with pytest.raises(ArenaFull):
        connection.empty(24 * MIB, np.uint8)
    kept.pop()
    kept.append(connection.empty(24 * MIB, np.uint8))
    kept.clear()
    wait_until(lambda: used() < 24 * MIB)


def test_results_outlive_their_connection_and_then_go_back(host, path):
    with pb_runtime.connect(path) as connection:
        result = connection.infer("mirror", {"X": np.ones(20 * MIB, np.uint8)})["X"]
    with pytest.raises(InferenceError, match="the connection is closed"):
        connection.infer("mirror", {})
    wait_until(lambda: host.status()["connections"] == 0)
    host.empty(20 * MIB, np.uint8)[:] = 0
    assert result.all()
    del result
    wait_until(lambda: host.status()["arena"]["used"] < 20 * MIB)


def test_a_dropped_connection_leaves_no_thread(host, path):
    traffic.plain(host, traffic.payload(0))
    before = set(threading.enumerate())
    traffic.plain(pb_runtime.connect(path), traffic.payload(0))
    gc.collect()
    wait_until(lambda: host.status()["connections"] == 0)
    wait_until(lambda: {t.name for t in threading.enumerate()} <= {t.name for t in before})


def test_status_is_the_hosts(host, connection):
    theirs = connection.status()
    assert theirs["connections"] >= 1
    assert theirs["models"]["plain"]["pids"] == host.status()["models"]["plain"]["pids"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_gets_a_connection_and_arrays_of_its_own(connection):
    frame = connection.empty(MIB, np.uint8)
    frame[:] = 1
    if not (child := os.fork()):
        status = 1
        try:
            frame += 1
            status = 0 if (connection.infer("mirror", {"X": frame})["X"] == 2).all() else 2
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert (connection.infer("mirror", {"X": frame})["X"] == 1).all()
