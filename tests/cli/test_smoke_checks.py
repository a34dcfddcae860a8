"""What `pb-runtime smoke` sends, compares, measures and warns of.

Where the process makes no difference, a test passes --debug, which needs none.
"""

import base64
import json
from pathlib import Path

import numpy as np
import pytest

from pb_runtime.cli import main
from pb_runtime.cli.smoke import plan, progress
from support import write_model

ECHO = """
    class TritonPythonModel:
        def execute(self, requests):
            tensors = [pb_utils.Tensor("Y", r.inputs()[0].as_numpy()) for r in requests]
            return [pb_utils.InferenceResponse([tensor]) for tensor in tensors]
"""
ENSEMBLE = """platform: "ensemble" ensemble_scheduling { step { model_name: "caller"
    model_version: -1 input_map { key: "X" value: "X" } output_map { key: "Y" value: "Y" } } }"""


def declare(dtype="FP32", dims="-1", batch=0):
    tensor = f"data_type: TYPE_{dtype} dims: [{dims}]"
    return f'max_batch_size: {batch} input {{name: "X" {tensor}}} output {{name: "Y" {tensor}}}\n'


@pytest.fixture
def smoke(tmp_path, monkeypatch, capfd):
    """Returns the findings on the first model. `data` goes in the file of --input-data."""
    monkeypatch.chdir(tmp_path)

    def run(path, *flags, data=None, encoding="utf-8"):
        if data is not None:
            Path("data.json").write_text(
                data if isinstance(data, str) else json.dumps(data), encoding
            )
            flags += ("--input-data", "data.json")
        capfd.readouterr()
        status = main(["smoke", str(path), "--json", *flags])
        out, run.stderr = capfd.readouterr()
        found = json.loads(out)["models"][0]
        assert status == (not found["passed"])
        return found

    return run


def problem(found):
    return found["errors"][0]["message"]


def b64(data):
    return {"b64": base64.b64encode(data).decode()}


@pytest.mark.parametrize(
    ("config", "content", "shape", "values"),
    [
        (declare(dims="2, 2", batch=4), [1, 2, 3, 4], [1, 2, 2], [1, 2, 3, 4]),
        (declare(dims="-1, -1"), {"content": [1, 2], "shape": [2.0, 1]}, [2, 1], [1, 2]),
        (declare(dims="-1, -1"), [[1, 2]], [1, 2], [1, 2]),
        (declare("UINT64"), [2**64 - 1, 1.0], [2], [2**64 - 1, 1]),
        (declare("INT16"), b64(b"\1\0\2\0"), [2], [1, 2]),
        (declare("BF16"), [1.5], [1], [1.5]),
        (declare("STRING"), ["café"], [1], ["café"]),
        (declare("STRING"), {"content": b64(b"a file")}, [1], ["a file"]),
        (declare("STRING"), b64(b"\1\0\0\0a\1\0\0\0b"), [2], ["a", "b"]),
        ("", [True], [1], [True]),
    ],
)
def test_perf_analyzers_json_takes_the_declared_type(smoke, config, content, shape, values):
    data = {"data": [{"X": content}], "validation_data": [{"Y": content}]}
    found = smoke(write_model(".", "m", ECHO, config), "--debug", data=data, encoding="utf-16")
    [request] = found["requests"]
    assert (request["inputs"]["X"]["shape"], request["inputs"]["X"]["values"]) == (shape, values)
    assert request["as_expected"] == ["Y"]


@pytest.mark.parametrize(
    ("config", "content", "phrase"),
    [
        (declare("INT8"), [300], "300 is not a value of type INT8"),
        (declare("INT8"), [1.5], "1.5 is not a value of type INT8"),
        (declare("FP16"), [1e6], "is not a value of type FP16"),
        (declare(), [None], "null is not a value"),
        (declare(), [[1], [2, 3]], "differ in length"),
        (declare(dims="1, 2"), {"content": [[1], [2]], "shape": [1, 2]}, "nested as [2, 1]"),
        (declare(dims="3"), [1, 2], "2 values do not fill the shape [3]"),
        (declare(dims="-1, -1"), [1, 2], 'needs a "shape"'),
    ],
)
def test_a_value_that_does_not_fit_is_named(smoke, config, content, phrase):
    found = smoke(write_model(".", "m", ECHO, config), "--debug", data={"data": [{"X": content}]})
    assert "data.json: data[0].X: " in problem(found)
    assert phrase in problem(found)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ('{"data": [{"X": [1,]}]}', "is not JSON"),
        ("version https://git-lfs.github.com/spec/v1\n", "data.json: it is a Git LFS pointer"),
        ('{"X": [1]}', 'expected {"data"'),
        ('{"data": [{"X": [1], "X": [2]}]}', "'X' appears twice"),
        ('{"data": [{"X": {"b64": "!"}}]}', "data[0].X needs a list of values"),
        ('{"data": [{}], "validation_data": [{}, {}]}', "one entry for each"),
        ('{"data": [{}], "validation": [{}]}', 'use "validation_data"'),
    ],
)
def test_a_malformed_data_file_is_wrong_usage(smoke, capfd, text, phrase):
    with pytest.raises(SystemExit, match="2"):
        smoke(".", data=text)
    assert phrase in capfd.readouterr().err


def test_each_list_of_steps_is_a_sequence(smoke):
    source = ECHO.replace("r.inputs()[0].as_numpy()", "np.float32([r.flags()])")
    folder = write_model(".", "m", source, declare() + "sequence_batching {}")
    found = smoke(folder, "--debug", data={"data": [[{"X": [0]}] * 2, [{"X": [0]}]]})
    assert [r["responses"][0]["Y"]["values"] for r in found["requests"]] == [[1], [2], [3]]


def test_an_expected_output_is_compared_within_a_tolerance(smoke):
    folder = write_model(".", "m", ECHO, declare())
    np.save("x.npy", np.float32([1, 2]))
    np.save("near.npy", [1, 2.01])
    np.save("column.npy", [[1], [2]])
    flags = (folder, "--debug", "--input=X=x.npy")
    assert smoke(*flags, "--expect=Y=near.npy", "--atol=0.02")["passed"]
    assert "at [1] it is 2.0, but 2.01 was" in problem(smoke(*flags, "--expect=Y=near.npy"))
    assert "but [2, 1] was expected" in problem(smoke(*flags, "--expect=Y=column.npy"))
    turned = {"data": [{}], "validation_data": [{"Y": {"content": [[1], [2]], "shape": [1, 2]}}]}
    assert "nested as [2, 1]" in problem(smoke(*flags, data=turned))
    write_model(".", "m", ECHO, "")
    assert "'Z' was expected, but did not come" in problem(smoke(*flags, "--expect=Z=x.npy"))


def test_a_streams_responses_are_compared_end_to_end(smoke):
    main(["new", "words", "--kind", "stream"])
    data = {"data": [{"TEXT": ["a b"]}] * 2, "validation_data": [{"WORD": ["a", c]} for c in "bc"]}
    assert "request 2: output 'WORD' differs in 1" in problem(smoke("words", "--debug", data=data))


def test_shape_fills_variable_dims_and_strict_checks_outputs(smoke):
    config = declare(dims="-1, -1", batch=2).replace(
        '"Y" data_type: TYPE_FP32', '"Y" data_type: TYPE_INT8'
    )
    folder = write_model(".", "m", ECHO, config)
    found = smoke(folder, "--debug", "--shape=X:3,4")
    assert found["passed"]
    assert found["requests"][0]["inputs"]["X"]["shape"] == [1, 3, 4]
    assert "is declared INT8, but came as FP32" in problem(smoke(folder, "--debug", "--strict"))


def test_one_folder_brings_in_its_steps_and_callees_and_no_others(smoke):
    caller = """
        def execute(requests):
            inputs = requests[0].inputs()
            return [pb_utils.InferenceRequest("", 0, inputs, ["Y"], "callee").exec()]
    """
    write_model(".", "caller", caller)
    write_model(".", "callee", ECHO)
    write_model(".", "bystander", "print('the bystander was loaded')")
    Path("chain").mkdir()
    Path("chain/config.pbtxt").write_text(declare() + ENSEMBLE)
    found = smoke("chain", "--debug")
    assert found["passed"]
    assert "bystander" not in smoke.stderr
    assert found["on_triton"] == [
        "an ensemble needs a version folder too; create an empty folder named 1"
    ]


def test_a_request_that_hangs_fails_at_its_line(smoke, monkeypatch):
    monkeypatch.setattr(plan, "REQUEST_SECONDS", 0.5)
    write_model(".", "m", "import time\ndef execute(requests): time.sleep(600)", declare())
    [error] = smoke("m")["errors"]
    assert error["stage"] == "infer"
    assert "overran the --timeout of 0.5 s" in error["message"]
    assert "model.py" in error["message"]


def test_a_stream_that_is_never_ended_fails(smoke, monkeypatch):
    monkeypatch.setattr(plan, "REQUEST_SECONDS", 0.1)
    source = "kept = []\ndef execute(requests): kept.append(requests[0].get_response_sender())"
    found = smoke(write_model(".", "m", source, "model_transaction_policy { decoupled: true }"))
    assert "FINAL" in found["notes"][0]
    assert "pb_stub" not in problem(found)


def test_a_load_that_hangs_fails(smoke):
    [error] = smoke(write_model(".", "m", "import time; time.sleep(600)"), "--timeout=0.1")[
        "errors"
    ]
    assert error["stage"] == "load"
    assert "overran the --timeout of 0.1 s" in error["message"]


def test_repeats_show_the_models_share_and_a_leak_and_a_slow_load_shows_progress(
    smoke, monkeypatch
):
    monkeypatch.setattr(progress, "FIRST_NEWS_SECONDS", 0.001)
    source = """
        import time
        hoard = []

        @pb_utils.batched
        def execute(X):
            hoard.append(np.ones(2_000_000, np.uint8))
            time.sleep(0.002)
            return {"Y": X}
    """
    found = smoke(write_model(".", "m", source, declare()), "--repeat=10")
    [measured] = found["measurements"]
    assert measured["model_ms"] >= 2
    assert measured["latency_ms"] == pytest.approx(
        measured["model_ms"] + measured["runtime_ms"], abs=0.01
    )
    assert 15e6 < measured["memory_growth_bytes"] < 30e6
    assert "leak" in found["notes"][0]
    assert "s] loading m" in smoke.stderr


def test_parameters_go_with_every_request_in_their_types(smoke):
    source = """
        import json

        def execute(requests):
            given = json.loads(requests[0].parameters())
            assert repr(given) == repr(dict(k=5, p=0.5, on=False, id="5", text="a=b", empty=""))
            return [pb_utils.InferenceResponse([]) for _ in requests]
    """
    folder = write_model(".", "m", source, "sequence_batching {}")
    given = ("k=5", "p=0.5", "on=False", 'id="5"', "text=a=b", "empty=")
    found = smoke(folder, "--repeat=2", *(f"--parameter={each}" for each in given))
    assert (found["passed"], len(found["requests"])) == (True, 3)
    assert "--parameter NAME=VALUE" in smoke(folder, "--debug")["notes"][-1]


def test_what_triton_would_refuse_is_listed(smoke):
    source = """\
        def execute(requests: list[pb_utils.InferenceRequest]):
            requests[0].inputs()[0].as_numpy(copy=False), pb_utils.empty(1)
            return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.array(["text"]))])]
    """
    folder = write_model(".", "m", source, "\ufeff" + declare("STRING"))
    phrases = ["BOM", ":3: pb_utils.InferenceRequest", "`copy`", "empty", "class", "<U4"]
    found = smoke(folder)["on_triton"]
    assert [p for p, note in zip(phrases, found, strict=True) if p not in note] == []
    assert smoke(write_model(".", "portable", ECHO, declare()), "--debug")["on_triton"] == []


def test_a_breakpoint_without_debug_says_what_to_do(smoke, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    assert "smoke --debug" in problem(smoke(write_model(".", "m", "breakpoint()")))
