"""Ensembles: branches, streams, failures, and the checks at load."""

import numpy as np
import pytest

from api.puppets import ADDER, COUNTER, DECOUPLED, PATIENCE, fails, orders, write_ensemble, x
from pb_runtime import StubCrashed
from support import wait_until, write_model

ECHO = """
class TritonPythonModel:
    def execute(self, requests):
        views = [request.inputs()[0].as_numpy(copy=False) for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", view)]) for view in views]
"""
SUM = """
class TritonPythonModel:
    def execute(self, requests):
        total = sum(tensor.as_numpy()[:1] for tensor in requests[0].inputs())
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", total)])]
"""
TYPED = """
input { name: "X" data_type: TYPE_INT32 dims: -1 }
input { name: "EXTRA" data_type: TYPE_INT32 dims: -1 optional: true }
output { name: "Y" data_type: TYPE_INT32 dims: -1 }
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("ensembles")


@pytest.fixture(scope="module")
def runtime(root, open_module_runtime):
    write_model(root, "left", ADDER, TYPED)
    write_model(root, "right", ADDER)
    write_model(root, "echo", ECHO)
    write_model(root, "sum", SUM)
    write_model(root, "floats", ECHO, TYPED.replace("INT32", "FP32"))
    write_model(root, "counter", COUNTER, DECOUPLED)
    branches = [("left", "T", "Y"), ("right", "T", "Z")]
    write_ensemble(root, "fork", [("echo", "X", "T"), *branches], outputs="TYZ")
    write_ensemble(root, "nested", [("fork", "X", "T"), ("fork", "T", "Y")])
    write_ensemble(root, "through", [("echo", "X", "A"), ("echo", "A", "B"), ("echo", "B", "Y")])
    joined = ("sum", {"A": "T", "B": "U"}, "Y")
    write_ensemble(root, "join", [("counter", "X", "T"), ("left", "X", "U"), joined])
    write_ensemble(root, "twice", [("counter", "X", "T"), ("counter", "T", "Y")])
    return open_module_runtime(root)


def test_branches_run_at_the_same_time(runtime, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    given = orders(left={"mark": a, "gate": b}, right={"mark": b, "gate": a})
    assert sorted(runtime.infer("fork", x(1), parameters=given, timeout=PATIENCE)) == list("TYZ")


def test_no_branch_sees_anothers_writes_to_a_large_tensor(runtime):
    array = runtime.empty(100_000, np.int32)
    array[:] = 5
    for given in (array, array.copy()):
        result = runtime.infer("fork", {"X": given})
        seen = [np.unique(each).tolist() for each in (given, *(result[name] for name in "TYZ"))]
        assert seen == [[5], [5], [6], [6]]


def test_a_tensor_passes_through_three_steps_by_handle(runtime):
    array = runtime.empty(1 << 18, np.int32)
    assert np.shares_memory(runtime.infer("through", {"X": array})["Y"], array)


def test_many_requests_share_a_nested_ensemble(runtime):
    streams = [runtime.stream("nested", x(value), timeout=PATIENCE) for value in range(50)]
    assert [next(stream)["Y"].item() for stream in streams] == list(range(2, 52))


@pytest.mark.parametrize("count", [0, 40])
def test_a_plain_tensor_joins_every_response_of_a_stream(runtime, count):
    parts = runtime.stream("join", x(count, 1), timeout=PATIENCE)
    assert [part["Y"].item() for part in parts] == [index + count + 1 for index in range(count)]


def test_one_instance_can_serve_a_stream_and_the_step_that_reads_it(runtime):
    parts = runtime.stream("twice", x(60, 20_000), timeout=PATIENCE)
    assert [part["Y"][0] for part in parts] == [i for count in range(60) for i in range(count)]


def test_a_decoupled_step_makes_the_ensemble_decoupled(runtime):
    with fails("use stream()", "UNSUPPORTED"):
        runtime.infer("join", x(1, 1))


def test_a_crashed_branch_fails_the_request_and_cancels_the_other(runtime, tmp_path):
    entered, cancelled = tmp_path / "entered", tmp_path / "cancelled"
    given = orders(left={"mark": entered, "watch": cancelled}, right={"gate": entered, "crash": 1})
    with fails("in ensemble 'fork', model 'right'", kind=StubCrashed):
        runtime.infer("fork", x(1), parameters=given)
    wait_until(cancelled.exists)
    assert runtime.infer("fork", x(1))["Z"].tolist() == [2]


@pytest.mark.parametrize(
    ("steps", "phrase"),
    [
        ([("left", {"Q": "X"}, "Y")], "X is mapping to non-existing input Q in model left"),
        ([("left", "X", {"Q": "Y"})], "Y is mapping to non-existing output Q in model left"),
        ([("left", {"EXTRA": "X"}, "Y")], "input X in model left is not mapped"),
        ([("floats", "X", "Y")], "TYPE_INT32 is inferred from model bad while TYPE_FP32"),
        (
            [("left", "X", "A"), ("floats", "A", "B"), ("right", "B", "Y")],
            "TYPE_INT32 is inferred from model left while TYPE_FP32 is inferred from model floats",
        ),
        ([("bad", "X", "Y")], "the ensemble contains itself: bad -> bad"),
    ],
    ids=["input", "output", "unmapped", "own_dtype", "step_dtype", "itself"],
)
def test_an_ensemble_that_does_not_fit_its_steps_fails_to_load(runtime, root, steps, phrase):
    write_ensemble(root, "bad", steps)
    with fails(phrase, "INVALID_ARG"):
        runtime.load("bad")
    assert runtime.status()["models"]["bad"]["state"] == "UNAVAILABLE"


def test_a_response_passes_a_step_by_only_if_it_has_none_of_its_inputs(runtime, root):
    gaps = """
    def execute(requests):
        sender = requests[0].get_response_sender()
        for n in range(4):
            tensors = [pb_utils.Tensor(name, np.int32([n])) for name in "AB"[: 1 + n % 2]]
            sender.send(pb_utils.InferenceResponse(tensors))
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """
    write_model(root, "gaps", gaps, DECOUPLED)
    steps = [("gaps", "X", {"A": "A", "B": "B"}), ("left", "B", "Y")]
    write_ensemble(root, "gappy", steps, outputs="AY")
    runtime.load("gappy")
    parts = [{name: a.item() for name, a in part.items()} for part in runtime.stream("gappy", x(0))]
    assert parts == [{"A": 0}, {"A": 1, "Y": 2}, {"A": 2}, {"A": 3, "Y": 4}]

    steps[1] = ("left", {"EXTRA": "A", "X": "B"}, "Y")
    write_ensemble(root, "gappy", steps)
    runtime.load("gappy")
    with fails("missing required input(s) ['X']", "INVALID_ARG"):
        list(runtime.stream("gappy", x(0)))


def test_an_ensemble_is_warmed_up_through_its_steps(runtime, root):
    sample = """model_warmup { name: "sample" count: 3
        inputs { key: "X" value { data_type: TYPE_INT32 dims: 1 zero_data: true } } }"""
    write_model(root, "fresh", ADDER)
    write_ensemble(root, "warm", [("fresh", "X", "Y")], extra=sample)
    runtime.load("warm")
    assert runtime.infer("warm", x(1)).parameters["turn"] == 3
    write_model(root, "icy", ADDER + "\n    def obey(self, request): raise OSError('icy')")
    write_ensemble(root, "cold", [("icy", "X", "Y")], extra=sample)
    with fails("failed to run warmup sample 'sample': in ensemble 'cold'"):
        runtime.load("cold")


def test_an_ensemble_reports_the_queue_and_compute_times_of_its_steps(runtime, root):
    write_model(root, "timed", ADDER)
    write_ensemble(root, "inner", [("timed", "X", "A"), ("timed", "A", "Y")])
    write_ensemble(root, "outer", [("inner", "X", "Y")])
    runtime.load("outer")
    for stream in [runtime.stream("outer", x(n)) for n in range(20)]:
        next(stream)
    models = runtime._engine.snapshot()
    step, outer = (models[name].versions[0].statistics for name in ("timed", "outer"))
    assert outer.queue_ns == step.queue_ns > 0
    assert outer.success.ns >= outer.compute_ns >= step.compute_ns > 0
