"""Sequences that expire, wait for a slot, are cancelled, or lose their process."""

import itertools
import os
import signal

import numpy as np
import pytest

from api.puppets import ADDER, PATIENCE, TWO_INSTANCES, busy, fails, orders, x
from pb_runtime import StubCrashed
from support import wait_until, write_model

LONG = "max_sequence_idle_microseconds: 60000000"
TIDY = (
    ADDER
    + """
    def sequence_expired(self, correlation_id):
        with open(Path(pb_utils.get_model_dir()) / "expired", "a") as file:
            print(repr(correlation_id), file=file)
"""
)
SUMS = """
class TritonPythonModel:
    def execute(self, requests):
        return [self.add(request) for request in requests]

    def add(self, request):
        total = pb_utils.get_input_tensor_by_name(request, "TOTAL").as_numpy()
        total += pb_utils.get_input_tensor_by_name(request, "X").as_numpy()
        return pb_utils.InferenceResponse([pb_utils.Tensor(n, total) for n in ("Y", "NEXT")])
"""
WIDTH = 10_000  # too wide to travel inside a message
STATE = f"""
max_batch_size: 4
output {{ name: "Y" data_type: TYPE_INT32 dims: -1 }}
sequence_batching {{
    {LONG} oldest {{ max_candidate_sequences: 4 }}
    state {{
        input_name: "TOTAL" output_name: "NEXT" data_type: TYPE_INT32 dims: -1
        initial_state {{ name: "start" data_type: TYPE_INT32 dims: {WIDTH} data_file: "start" }}
    }}
}}
"""
ids = itertools.count(1)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("sequences")


@pytest.fixture(scope="module")
def runtime(root, open_module_runtime):
    write_model(root, "brief", TIDY, "sequence_batching { max_sequence_idle_microseconds: 50000 }")
    write_model(root, "single", TIDY, f"sequence_batching {{ {LONG} }}")
    write_model(root, "pair", ADDER, f"sequence_batching {{ {LONG} }}" + TWO_INSTANCES)
    write_model(root, "wide", ADDER, f"max_batch_size: 2 sequence_batching {{ {LONG} }}")
    write_model(root, "callee", ADDER)
    ordered = f"sequence_batching {{ {LONG} oldest {{ preserve_ordering: true }} }}"
    write_model(root, "ordered", ADDER, ordered + TWO_INSTANCES)
    full = "direct { minimum_slot_utilization: 1 max_queue_delay_microseconds: 60000000 }"
    write_model(root, "full", ADDER, f"max_batch_size: 2 sequence_batching {{ {full} }}")
    folder = write_model(root, "sums", SUMS, STATE) / "initial_state"
    folder.mkdir()
    (folder / "start").write_bytes(np.full(WIDTH, 100, np.int32).tobytes())
    return open_module_runtime(root)


def send(runtime, model, sequence_id, flags="", inputs=None, **options):
    options.update(sequence_start="start" in flags, sequence_end="end" in flags, timeout=PATIENCE)
    return runtime.stream(model, inputs or x([0]), sequence_id=sequence_id, **options)


def step(*arguments, **options):
    return next(send(*arguments, **options))


def expired(root, model):
    file = root / model / "1/expired"
    return file.read_text().split() if file.exists() else []


def test_an_idle_sequence_expires_and_the_model_is_told(runtime, root):
    step(runtime, "brief", "ended", "start end")
    step(runtime, "brief", "idle", "start")
    assert wait_until(lambda: expired(root, "brief")) == ["'idle'"]
    with fails("this one expired after 0.05 s", "INVALID_ARG"):
        step(runtime, "brief", "idle")


def test_a_sequence_does_not_expire_while_its_request_runs(runtime, tmp_path):
    name = next(ids)
    with busy(runtime, "brief", tmp_path, sequence_id=name, sequence_start=True):
        with fails("timeout expired"):  # waits out the idle time, in the backlog
            runtime.infer("brief", x(0), sequence_id=next(ids), sequence_start=True, timeout=0.15)
        last = send(runtime, "brief", name, "end")
    assert next(last)["Y"].tolist() == [[1]]


def test_the_backlog_is_served_one_whole_sequence_at_a_time(runtime):
    names = [next(ids) for _ in range(3)]
    starts = [send(runtime, "single", name, "start") for name in names]
    ends = [send(runtime, "single", name, "end") for name in reversed(names)]
    turns = [next(stream).parameters["turn"] for stream in starts + ends]
    assert [turn - turns[0] for turn in turns] == [0, 2, 4, 5, 3, 1]


def test_a_direct_batch_waits_for_its_slot_utilization(runtime):
    streams = [send(runtime, "full", next(ids), "start end") for _ in range(2)]
    assert [next(stream).parameters["batch"] for stream in streams] == [2, 2]


def test_the_oldest_strategy_can_preserve_ordering_across_instances(runtime, tmp_path):
    whole = {"sequence_start": True, "sequence_end": True}
    with busy(runtime, "ordered", tmp_path, sequence_id=next(ids), **whole):
        given = orders(ordered={"mark": tmp_path / "ran"})
        held = send(runtime, "ordered", next(ids), "start end", parameters=given)
        wait_until((tmp_path / "ran").exists)
        with fails("timeout expired"):
            runtime.infer("ordered", x(0), sequence_id=next(ids), timeout=0.2, **whole)
    assert next(held)["Y"].tolist() == [[1]]


def test_cancelling_a_queued_request_cancels_the_rest_of_its_sequence(runtime, root, tmp_path):
    name = next(ids)
    with busy(runtime, "single", tmp_path, sequence_id=name, sequence_start=True):
        second, third = send(runtime, "single", name), send(runtime, "single", name)
        second.close()
        with fails("cancelled", "CANCELLED"):
            next(third)
    wait_until(lambda: str(name) in expired(root, "single"))
    with fails("this one was cancelled", "INVALID_ARG"):
        step(runtime, "single", name)


def test_a_crash_fails_the_sequences_of_that_instance_only(runtime):
    lost, spared = next(ids), next(ids)
    pids = [step(runtime, "pair", name, "start").parameters["pid"] for name in (lost, spared)]
    restarts = runtime.status()["models"]["pair"]["restarts"]
    os.kill(pids[0], signal.SIGKILL)
    wait_until(lambda: runtime.status()["models"]["pair"]["restarts"] > restarts)
    for _ in range(2):
        with fails(f"sequence {lost} lost its state", kind=StubCrashed):
            step(runtime, "pair", lost)
    assert step(runtime, "pair", lost, "start end").parameters["pid"] not in pids
    assert step(runtime, "pair", spared, "end").parameters["pid"] == pids[1]


def test_a_crash_fails_queued_steps_and_spares_a_queued_start(runtime, tmp_path):
    name, other = next(ids), next(ids)
    with busy(runtime, "single", tmp_path, sequence_id=name, sequence_start=True):
        fatal = send(runtime, "single", name, parameters=orders(single={"crash": 1}))
        orphan = send(runtime, "single", name, "end")
        fresh = [send(runtime, "single", each, "start end") for each in (name, other)]
    for stream in (fatal, orphan):
        with fails("single", kind=StubCrashed):
            next(stream)
    assert [next(stream).parameters["turn"] for stream in fresh] == [0, 1]


def test_state_is_private_to_its_sequence_and_safe_from_the_caller(runtime):
    def add(name, value, flags=""):
        total = step(runtime, "sums", name, flags, x([value]))["Y"]
        seen = np.unique(total).tolist()
        total[:] = -1
        return seen

    a, b = next(ids), next(ids)
    assert [add(a, 1, "start"), add(b, 10, "start"), add(a, 2)] == [[101], [110], [103]]
    assert [add(b, 10, "end"), add(a, 5, "start end")] == [[120], [105]]


def test_cancellation_reaches_the_calls_of_a_sequence_in_a_later_slot(runtime, tmp_path):
    step(runtime, "wide", next(ids), "start")
    watched = {"mark": tmp_path / "entered", "watch": tmp_path / "cancelled"}
    given = orders(wide={"call": "callee"}, callee=watched)
    stream = send(runtime, "wide", next(ids), "start", parameters=given)
    wait_until((tmp_path / "entered").exists)
    stream.close()
    wait_until((tmp_path / "cancelled").exists, 5)


def test_a_request_that_waits_for_a_slot_times_out_with_its_sequence(runtime, root):
    impatient = """
    import asyncio

    def call(flags, timeout=0):
        inputs = [pb_utils.Tensor("X", np.int32([[0]]))]
        return pb_utils.InferenceRequest("", "late", inputs, [], "single", -1, flags, timeout)

    async def execute(requests):
        waiting = await asyncio.gather(call(1).async_exec(), call(0, 50_000).async_exec())
        errors = [response.error().message() for response in (*waiting, call(0).exec())]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.array(errors, object))])]
    """
    write_model(root, "impatient", impatient)
    runtime.load("impatient")
    step(runtime, "single", seated := next(ids), "start")
    first, second, later = runtime.infer("impatient", {}, timeout=PATIENCE)["Y"]
    assert b"timeout of the corresponding sequence has been expired" in first
    assert second == first and b"START flag" in later and b"this one timed out" in later
    step(runtime, "single", seated, "end")
    step(runtime, "single", next(ids), "start end")
