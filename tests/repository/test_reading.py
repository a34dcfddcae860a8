"""A config reads the same however it was saved, and a mistake is named with its line."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from pb_runtime.errors import InferenceError
from pb_runtime.repository import (
    config_to_proto,
    discover,
    parameter,
    parse_config,
    read_config,
    unfilled_parameters,
)

PUBLIC_CONFIGS = Path(__file__).resolve().parents[3] / "shared" / "configs"

CLEAN = """# café
max_batch_size: 8
input [{ name: 'IN' data_type: TYPE_FP32 dims: [-1, 3] }]
parameters { key: "greeting" value { string_value: "é # not a comment" } }
"""


@pytest.fixture
def read(tree):
    def read(content=None, *, files=("1/model.py",), override=None):
        folder = tree("x/", *(f"x/{file}" for file in files)) / "x"
        if content is not None:
            data = content.encode() if isinstance(content, str) else content
            (folder / "config.pbtxt").write_bytes(data)
        return read_config(discover(folder)["x"], override)

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_encoding_and_line_ends_make_no_difference(read, encoding, newline):
    config = read(CLEAN.replace("\n", newline).encode(encoding))
    assert config["max_batch_size"] == 8
    assert config["input"][0]["dims"] == [-1, 3]
    assert parameter(config, "greeting") == "é # not a comment"
    assert parameter(config, "absent") is None
    with pytest.raises(InferenceError, match=r"config.pbtxt:5: unknown field"):
        read((CLEAN + "typo: 1").replace("\n", newline).encode(encoding))


def test_legacy_code_page_is_harmless_in_a_comment_and_refused_in_a_value(read):
    assert read("# café\nmax_batch_size: 8".encode("cp1252"))["max_batch_size"] == 8
    with pytest.raises(InferenceError, match=r":4: this line is not UTF-8"):
        read(CLEAN.encode("cp1252"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nmax_batchsize: 8", ':2: unknown field "max_batchsize"; did you mean "max_batch_size"?'),
        ("input {\n\n dim: 1 }", ':3: unknown field "dim"; did you mean "dims"?'),
        ("parameters { zzz: 1 }", ':1: unknown field "zzz"; expected one of key, value'),
        ("input {\ndata_type: TYPE_FLOAT32\n}", ':2: unknown value "TYPE_FLOAT32"; did you mean '),
        ("input { data_type: BYTES }", 'did you mean "TYPE_STRING"?'),
        ("instance_group { kind: cpu }", 'did you mean "KIND_CPU"?'),
        ('input { data_type: "TYPE_FP32" }', ":1: write TYPE_FP32 without quotes"),
        ("# ${no}\nmax_batch_size: ${size}", ":2: unfilled placeholder ${size}"),
        ('backend: "${backend}"', ": unfilled placeholder ${backend} in backend"),
        ('name: "y"', 'name "y" differs from the name of the model\'s folder, "x"'),
        ("name: \u201cx\u201d", ":1: typographic quote"),
        ("\n// batching\n", ":2: // does not start a comment"),
        ('{"name": "x"}', "suggests JSON"),
        ("\ninput {\n dims: 1\n", ':2: "{" is never closed'),
        ("input [\n{ dims: 1\n]", ':3: "]" does not match the "{" of line 2'),
        ("\nmax_batch_size: eight", ":2: "),
    ],
)
def test_mistake_is_named(read, text, message):
    with pytest.raises(InferenceError) as caught:
        read(text)
    assert "x/config.pbtxt:" in caught.value.message
    assert message in caught.value.message
    assert caught.value.code == "INVALID_ARG"


def test_placeholder_in_a_parameter_loads_and_can_be_reported(read):
    config = read(CLEAN + 'parameters { key: "dir" value { string_value: "/m/${name}" } }')
    assert unfilled_parameters(config) == {"dir": "${name}"}


def test_a_key_that_a_map_has_twice_gets_a_warning(read, caplog):
    def steps(last_key):
        first = 'step { output_map { key: "Y" value: "a" } }'
        maps = f'output_map [{{ key: "Y" value: "b" }}, {{ value: "c" key: "{last_key}" }}]'
        config = read(f"ensemble_scheduling {{ {first} step {{ {maps} }} }}")
        return config["ensemble_scheduling"]["step"]

    assert steps("Z")[1]["output_map"] == {"Y": "b", "Z": "c"}
    assert not caplog.text
    assert steps("Y")[1]["output_map"] == {"Y": "c"}
    assert 'ensemble_scheduling.step[1].output_map has the key "Y" twice' in caplog.text
    read(CLEAN + CLEAN.splitlines()[-1])
    assert 'config.pbtxt: parameters has the key "greeting" twice' in caplog.text


def test_no_config_reads_like_an_empty_one(read):
    assert json.dumps(read()) == json.dumps(read(""))


@pytest.mark.parametrize(
    ("text", "files", "backend", "platform"),
    [
        (None, ["1/model.py"], "python", ""),
        (None, ["1/model.onnx"], "onnxruntime", "onnxruntime_onnx"),
        (None, ["1/model.onnx", "1/model.py"], "python", ""),
        ('platform: "onnxruntime_onnx"', [], "onnxruntime", "onnxruntime_onnx"),
        ('default_model_filename: "net.onnx"', [], "onnxruntime", "onnxruntime_onnx"),
        ('backend: "vllm"', ["1/model.py"], "vllm", ""),
        ("ensemble_scheduling {}", [], "", "ensemble"),
    ],
)
def test_omitted_name_and_backend_are_filled_in(read, text, files, backend, platform):
    config = read(text, files=files)
    assert (config["name"], config["backend"], config["platform"]) == ("x", backend, platform)


def test_override_replaces_the_file(read):
    config = read(CLEAN, override='{"maxBatchSize": 2, "output": [{"name": "O", "dims": ["4"]}]}')
    assert (config["name"], config["max_batch_size"], config["input"]) == ("x", 2, [])
    assert config["output"][0]["dims"] == [4]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("{", "not valid JSON"),
        ('{"input": [,]}', "not valid JSON"),
        ('{"name": "x', "not valid JSON"),
        ("[]", "expected a JSON object"),
        ('{"max_batchsize": 1}', 'did you mean "max_batch_size"'),
        ('{"input": [{"data_type": "FP32"}]}', 'did you mean "TYPE_FP32"'),
        ('{"input": [3]}', "input"),
    ],
)
def test_bad_override_is_named(read, override, message):
    with pytest.raises(InferenceError, match=f"config override of model 'x': .*{message}"):
        read(override=override)


def test_numbers_stay_numbers():
    text = """sequence_batching {
        max_sequence_idle_microseconds: 18446744073709551615
        direct { minimum_slot_utilization: 0.1 }
    }"""
    batcher = parse_config(text, "test")["sequence_batching"]
    assert batcher["max_sequence_idle_microseconds"] == 2**64 - 1
    assert batcher["direct"]["minimum_slot_utilization"] == 0.1


@pytest.mark.skipif(not PUBLIC_CONFIGS.is_dir(), reason="no collection of public configs")
def test_public_configs_parse_and_lose_nothing():
    pytest.importorskip("grpc")
    from google.protobuf import text_format
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    files = sorted(PUBLIC_CONFIGS.glob("*.pbtxt"))
    assert len(files) >= 121
    for file in files:
        text = file.read_text("utf-8")
        config = json.loads(json.dumps(parse_config(text, file.name)))
        ours = ModelConfig.FromString(config_to_proto(config).SerializeToString())
        assert ours == text_format.Parse(text, ModelConfig()), file.name


def run_fresh(code, *args):
    subprocess.run([sys.executable, "-c", code, *map(str, args)], check=True)


def test_model_without_a_config_never_imports_protobuf(tree):
    code = """
import sys
from pb_runtime.repository import *
config = read_config(discover(sys.argv[1])["echo"])
assert complete_config(config) == complete_config(add_defaults(config))
assert "google.protobuf" not in sys.modules
"""
    run_fresh(code, tree("echo.py") / "echo.py")


@pytest.mark.parametrize("client_first", [True, False])
@pytest.mark.parametrize("implementation", ["upb", "python"])
def test_schema_loads_without_grpc_and_beside_the_client(client_first, implementation, monkeypatch):
    pytest.importorskip("grpc")
    monkeypatch.setenv("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", implementation)
    run_fresh(f"""
import sys
if {client_first}:
    import tritonclient.grpc
from pb_runtime.repository import config_to_proto, parse_config
from pb_runtime.server.grpc.schema import service_pb2 as ours
message = config_to_proto(parse_config("max_batch_size: 3", "test"))
assert ("grpc" in sys.modules) == {client_first}
from tritonclient.grpc import service_pb2 as theirs
reply = ours.ModelConfigResponse(config=message).SerializeToString()
assert theirs.ModelConfigResponse.FromString(reply).config.max_batch_size == 3
assert ours.LogSettingsResponse.SettingValue(bool_param=True).bool_param
""")
