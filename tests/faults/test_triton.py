"""Where Triton fails a model's author or its caller: each case embedded, over HTTP and over gRPC.

Faults of the server alone (bad requests, client regions, signals) are tested in tests/server.
"""

import queue
import re
import sys

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from core.cases import pid_of, write_cases
from faults.test_limits import DECOUPLED
from pb_runtime import InferenceError
from serving import PATIENCE, PROTOCOLS, Server, tensors
from support import is_running, wait_until, write_model

CASES = """
import ctypes, resource

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
AT_IMPORT = pb_utils.Tensor("x", np.int32([3])).triton_dtype()

def call(model):
    inputs = [pb_utils.Tensor("x", np.int32([3]))]
    return pb_utils.InferenceRequest(model_name=model, inputs=inputs, requested_output_names=[])

def segfault(request):
    ctypes.string_at(0)

def cycle(request):
    return call("cases").exec()

def stumble(request):
    return 1 // 0  # this very line

def debug(request):
    breakpoint()

def big_endian(request):
    return answer(x=np.array([3], ">i4"))

def unicode(request):
    return answer(x=np.array(["é"]))

def dtype(request):
    return answer(x=[tensor(request).triton_dtype() == AT_IMPORT])

def speak(request):
    print("é" * 3)
    return forward(request)

execute_each = execute

def execute(requests):
    return None if requests[0].request_id() == "nothing" else execute_each(requests)
"""
DROPS = "def execute(requests): requests[0].get_response_sender()"
# One load for three cases: a BOM, BLS in initialize(), and an output that contradicts the config.
ODD = """
def initialize(args):
    global early
    early = call("cases").exec().output_tensors()[0].as_numpy().copy()

def contradict(request):
    return answer(y=early)
"""
ODD_CONFIG = """\ufeff
input { name: "x" data_type: TYPE_INT32 dims: 1 }
output { name: "y" data_type: TYPE_FP32 dims: 1 }
"""
X = {"x": np.int32([3])}
REFUSALS = (InferenceError, InferenceServerException)


def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_cases(root, CASES)
    write_model(root, "drops", DROPS, DECOUPLED)
    return root


class Embedded:
    def __init__(self, root, runtime, caplog):
        self.root, self.load, self._runtime = root, runtime.load, runtime
        self.log = lambda: caplog.text

    def infer(self, case, model="cases", output="x"):
        return self._runtime.infer(model, X, request_id=case)[output]

    def stream_error(self, model):
        with pytest.raises(InferenceError) as caught:
            list(self._runtime.stream(model, X))
        return str(caught.value)


class Served:
    def __init__(self, root, server, protocol):
        self.root, self.log, self.load = root, server.log, server.client(protocol).load_model
        self._server, self._protocol = server, protocol

    def infer(self, case, model="cases", output="x"):
        client, inputs = self._server.client(self._protocol), tensors(self._protocol, X)
        return client.infer(model, inputs, request_id=case).as_numpy(output)

    def stream_error(self, model):
        if self._protocol == "http":
            reply = self._server.request("POST", f"/v2/models/{model}/generate_stream", {})
            return reply.events()[0]["error"]
        errors = queue.SimpleQueue()
        with self._server.new_client("grpc") as client:
            client.start_stream(lambda result, error: errors.put(error))
            client.async_stream_infer(model, tensors("grpc", X))
            return str(errors.get(timeout=PATIENCE))


@pytest.fixture(scope="module")
def embedded(tmp_path_factory, open_module_runtime):
    root = repository(tmp_path_factory)
    return root, open_module_runtime(root)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = repository(tmp_path_factory)
    with Server(root, "--model-control-mode=explicit", "--load-model=*") as server:
        yield root, server
        assert "internal error" not in server.log()


@pytest.fixture(params=["embedded", *PROTOCOLS])
def face(request, caplog):
    if request.param == "embedded":
        return Embedded(*request.getfixturevalue("embedded"), caplog)
    return Served(*request.getfixturevalue("served"), request.param)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("segfault", r"SIGSEGV in execute\(\). Last frame"),
        ("nothing", "list.*None"),
        ("cycle", "would deadlock"),
        ("stumble", "1 // 0  # this very line"),
        ("debug", "smoke --debug"),
    ],
)
def test_a_fault_names_its_cause_and_the_model_goes_on(face, case, cause):
    with pytest.raises(REFUSALS, match=cause):
        face.infer(case)
    assert face.infer("forward") == 3


def test_a_dropped_sender_ends_its_stream(face):
    assert "FINAL" in face.stream_error("drops")


@pytest.mark.parametrize(
    ("case", "expected"), [("big_endian", 3), ("unicode", "é".encode()), ("dtype", True)]
)
def test_what_triton_refuses_is_served(face, case, expected):
    assert face.infer(case).tolist() == [expected]


def test_a_served_models_print_appears_at_once(served):
    face = Served(*served, "http")
    face.infer("speak")
    assert "ééé" in face.log()


def test_a_bom_and_bls_in_initialize_work_and_a_contradiction_is_logged(face, request):
    name = f"odd_{request.node.callspec.id}"
    write_cases(face.root, CASES + ODD, name, ODD_CONFIG)
    face.load(name)
    assert face.infer("contradict", name, "y").dtype == np.int32
    wait_until(lambda: any(name in line and "FP32" in line for line in face.log().splitlines()))


@pytest.mark.parametrize(
    ("source", "config", "cause"),
    [
        (None, 'backend: "python"', "model.py"),
        ("", "max_bach_size: 1", "max_bach_size.*max_batch_size"),
        ("import no_such_module", None, f"no_such_module.*{re.escape(sys.executable)}"),
    ],
    ids=["no_file", "typo", "no_module"],
)
def test_a_failed_load_names_its_cause(face, request, source, config, cause):
    name = request.node.callspec.id
    folder = write_model(face.root, name, source or "", config)
    if source is None:
        (folder / "1/model.py").unlink()
    with pytest.raises(REFUSALS, match=cause):
        face.load(name)


def test_an_abandoned_sequence_does_not_hold_up_close(tmp_path, open_runtime):
    config = "sequence_batching { max_sequence_idle_microseconds: 3600000000 }"
    runtime = open_runtime(write_cases(tmp_path, config=config))
    runtime.infer("cases", X, sequence_id=1, sequence_start=True)
    pid = pid_of(runtime)
    runtime.close(timeout=3600)
    assert not is_running(pid)
