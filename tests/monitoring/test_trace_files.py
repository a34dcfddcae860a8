"""Triton's own trace mode, and the trace settings of both faces."""

import json
from collections import defaultdict

import numpy as np
import pytest

from monitoring.pipeline import write_pipeline
from server import models
from serving import PROTOCOLS, Server, refused, tensors
from support import wait_until

AT_A_MODEL = [
    *("REQUEST_START", "QUEUE_START", "COMPUTE_START", "COMPUTE_INPUT_END"),
    *("COMPUTE_OUTPUT_START", "COMPUTE_END", "INFER_RESPONSE_COMPLETE", "REQUEST_END"),
]
READING = {"http": "HTTP_RECV", "grpc": "GRPC_WAITREAD"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_pipeline(tmp_path_factory.mktemp("traced"))
    anything = "def answer(request): return {t.name(): t.as_numpy() for t in request.inputs()}"
    models.write_model(root, "anything", models.source(anything))
    return root


def serve(root, file, *settings):
    return Server(root, *(f"--trace-config={each}" for each in (f"triton,file={file}", *settings)))


def infer(server, model="first", protocol="http", values=None, **options):
    given = tensors(protocol, values or {"IN": np.float32([1.5, 2])})
    return server.client(protocol).infer(model, given, **options)


def traces(file):
    """By id, with `times` by name and a list of `tensors`."""
    found = defaultdict(lambda: {"times": {}, "tensors": []})
    for record in json.loads(file.read_text()):
        trace = found[record["id"]]
        trace["times"] |= {each["name"]: each["ns"] for each in record.pop("timestamps", [])}
        if "tensor" in record:
            trace["tensors"].append((record.pop("activity"), record.pop("tensor")))
        trace |= record
    return list(found.values())


def stop(server):
    server.process.terminate()
    assert server.process.wait() == 0


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_one_trace_has_the_face_the_steps_and_the_calls(root, tmp_path, protocol):
    with serve(root, file := tmp_path / "trace.json", "level=TIMESTAMPS", "rate=1") as server:
        infer(server, "pipeline", protocol, request_id='"quoted"\\')
        stop(server)
    by_name = {trace["model_name"]: trace for trace in traces(file)}
    names = {trace["id"]: name for name, trace in by_name.items()}
    parents = {name: names.get(trace.get("parent_id")) for name, trace in by_name.items()}
    assert parents == {
        "pipeline": None,
        "first": "pipeline",
        "caller": "pipeline",
        "callee": "caller",
    }
    assert by_name["first"]["request_id"] == '"quoted"\\'
    outer, sending = by_name["pipeline"]["times"], f"{protocol.upper()}_SEND"
    in_order = [
        *(outer[f"{READING[protocol]}_{end}"] for end in ("START", "END")),
        outer["REQUEST_START"],
        *map(by_name["first"]["times"].get, AT_A_MODEL),
        *map(by_name["caller"]["times"].get, AT_A_MODEL[:4]),
        *map(by_name["callee"]["times"].get, AT_A_MODEL),
        *map(by_name["caller"]["times"].get, AT_A_MODEL[4:]),
        *map(outer.get, ("REQUEST_END", f"{sending}_START", f"{sending}_END")),
    ]
    assert in_order == sorted(in_order)
    assert [path.name for path in tmp_path.iterdir()] == ["trace.json"]


def test_a_call_from_a_thread_joins_the_request_that_it_names(root, tmp_path):
    source = """
        from concurrent.futures import ThreadPoolExecutor

        def relay(request):
            call = pb_utils.InferenceRequest(
                request.request_id(), 0, request.inputs(), [], "anything", trace=request.trace()
            )
            final = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            request.get_response_sender().send(call.exec(), final)

        def execute(requests, pool=ThreadPoolExecutor()):
            for request in requests:
                pool.submit(relay, request)
    """
    config = """
        max_batch_size: 4 model_transaction_policy { decoupled: true }
        input { name: "IN" data_type: TYPE_FP32 dims: 1 }
        dynamic_batching { max_queue_delay_microseconds: 100000000 }
    """
    relay = models.write_model(tmp_path, "relay", source, config)
    flags = f"--trace-file={tmp_path}/t", "--trace-level=TIMESTAMPS", "--trace-rate=2"
    with Server(relay, f"--model-repository={root / 'anything'}", *flags) as server:
        client, answers = server.client("grpc"), []
        client.start_stream(lambda result, error: answers.append(error))
        for name in "abcd":
            client.async_stream_infer(
                "relay", tensors("grpc", {"IN": np.float32([[1]])}), request_id=name
            )
        client.stop_stream()
        stop(server)
    found = {trace["id"]: trace for trace in traces(tmp_path / "t")}
    calls = [each for each in found.values() if "parent_id" in each]
    pairs = [(each["request_id"], found[each["parent_id"]]["request_id"]) for each in calls]
    assert answers == [None] * 4 and sorted(pairs) == [("b", "b"), ("d", "d")]


def test_tensors_are_written_as_they_were(root, tmp_path):
    values = {
        "F": np.float32([[0.1, 2], [-3, 1e20]]),
        "B": np.array([True, False]),
        "H": np.float16([1]),
        "S": np.array([b'a"\n', b"\xff"], object),
        "L": np.arange(10_000),
    }
    expected = {
        "F": ("FP32", "2,2", "0.1,2,-3,1e+20"),
        "B": ("BOOL", "2", "1,0"),
        "H": ("FP16", "1", ""),
        "S": ("BYTES", "2", '"a"\n","\\xff"'),
        "L": ("INT64", "10000", ",".join(map(str, range(10_000)))),
    }
    with serve(root, file := tmp_path / "trace.json", "level=TENSORS", "rate=1") as server:
        infer(server, "anything", values=values)
        wait_until(lambda: server.metric("pb_arena_used_bytes") < 80_000)
        stop(server)
    [trace] = traces(file)
    for wanted in ("TENSOR_QUEUE_INPUT", "TENSOR_BACKEND_OUTPUT"):
        found = [tensor for activity, tensor in trace["tensors"] if activity == wanted]
        assert {t["name"]: (t["dtype"], t["shape"], t["data"]) for t in found} == expected
    assert trace["times"] == {}


def test_rate_count_and_frequency_decide_what_goes_in_which_file(root, tmp_path):
    flags = "--trace-level=TIMESTAMPS", "--trace-rate=2", "--trace-count=5"
    flags += f"--trace-file={tmp_path}/t", "--trace-log-frequency=2"
    with Server(root / "first", *flags) as server:
        for number in range(1, 15):
            infer(server, request_id=str(number))
        wait_until((tmp_path / "t.2").exists)
        assert server.client("http").get_trace_settings()["trace_count"] == "0"
    ids = [[each["request_id"] for each in traces(file)] for file in sorted(tmp_path.iterdir())]
    assert ids == [["2", "4"], ["6", "8"], ["10"]]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_models_settings_lie_over_the_servers(root, tmp_path, protocol):
    with serve(root, file := tmp_path / "trace.json") as server:
        client = server.client(protocol)

        def update(model, **changes):
            client.update_trace_settings(model, changes)
            found = server.client("http").get_trace_settings(model)
            return found["trace_level"], found["trace_rate"]

        assert update("first", trace_level=["TIMESTAMPS"]) == (["TIMESTAMPS"], "1000")
        assert update(None, trace_rate="1") == (["OFF"], "1")
        infer(server, "first", request_id="traced")
        infer(server, "callee")
        assert update("first", trace_level=None) == (["OFF"], "1")
        infer(server, "first")
        for model, changes, phrase in [
            (None, {"trace_file": "elsewhere"}, "can not be updated"),
            (None, {"trace_rate": "5", "trace_level": ["OFF", "TENSORS"]}, "only one trace level"),
            (None, {"trace_level": ["ALL"]}, "takes a list from"),
            (None, {"trace_rate": "-1"}, "Unable to parse 'trace_rate'"),
            (None, {"trace_count": "-2"}, "Unable to parse 'trace_count'"),
            ("absent", {"trace_rate": "5"}, "unknown model"),
        ]:
            with refused(phrase):
                client.update_trace_settings(model, changes)
        assert server.client("grpc").get_trace_settings(as_json=True)["settings"] == {
            "trace_level": {"value": ["OFF"]},
            "trace_rate": {"value": ["1"]},
            "trace_count": {"value": ["-1"]},
            "log_frequency": {"value": ["0"]},
            "trace_file": {"value": [str(file)]},
            "trace_mode": {"value": ["triton"]},
        }
        stop(server)
    assert [each["request_id"] for each in traces(file)] == ["traced"]


def test_wrong_flags_and_a_lost_folder_cost_only_the_traces(root, tmp_path):
    with Server(
        root / "first", "--trace-config=level=TIMESTAMPS", "--trace-config=rate=x"
    ) as server:
        assert "nothing is traced: trace file name is not given" in server.log()
        assert "--trace-config=rate is ignored" in server.log()
        with refused("file name is not given"):
            server.client("http").update_trace_settings(None, {"trace_level": ["TIMESTAMPS"]})
    (folder := tmp_path / "gone").mkdir()
    with serve(root / "first", folder / "t", "level=TIMESTAMPS", "rate=1") as server:
        folder.rmdir()
        assert infer(server).as_numpy("OUT").tolist() == [3, 4]
        wait_until(lambda: "traces cannot be written" in server.log())
