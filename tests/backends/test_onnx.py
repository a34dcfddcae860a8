import numpy as np
import onnx
import onnxruntime
import pytest

from backends.batching import together
from backends.graphs import parse, write_onnx
from pb_runtime import InferenceError, Runtime
from support import write_model

DENSE = """
(float[N,3] X) => (float[N,2] Y, float[N] TOTAL)
<float[3,2] W = {0.1, -2, 3, 0.4, 5, 0.6}, int64[1] axis = {1}> {
    product = MatMul(X, W)
    Y = Tanh(product)
    TOTAL = ReduceSum<keepdims=0>(X, axis)
}"""
# ROWS tells each row how many rows ran together.
LOOKUP = """
(int64[N] INDEX) => (float[N] VALUE, int64[N] ROWS) <float[3] table = {10, 11, 12}> {
    VALUE = Gather(table, INDEX)
    shape = Shape(INDEX)
    ROWS = Expand(shape, shape)
}"""
TYPES = {
    "bool": bool, "float16": np.float16, "float": np.float32, "double": np.float64,
    **{name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
}  # fmt: skip
ASSORTED = f"""
({", ".join(f"{t}[2] in_{t}" for t in TYPES)}, string[A,B] TEXT, float SCALE, float[1] bias)
=> ({", ".join(f"{t}[2] out_{t}" for t in TYPES)}, string[A,B] TWICE, float SCALED, seq(float) LIST)
<float[1] bias = {{100}}> {{
    {" ".join(f"out_{t} = Identity(in_{t})" for t in TYPES)}
    TWICE = StringConcat(TEXT, TEXT)
    offset = Squeeze(bias)
    SCALED = Add(SCALE, offset)
    LIST = SequenceConstruct(SCALE)
}}"""
ASSORTED_INPUTS = {f"in_{name}": np.array([0, 1], dtype) for name, dtype in TYPES.items()} | {
    "TEXT": [["é", "a\0b"], ["", "東京"]],
    "SCALE": [2],
}
# Full batches of four, however slowly their requests come.
IN_FOURS = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 60000000 }"
X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def runtime(tmp_path_factory, open_module_runtime):
    root = tmp_path_factory.mktemp("onnx")
    write_onnx(root, "bare", DENSE)
    write_onnx(root, "assorted", ASSORTED)
    write_onnx(root, "lookup", LOOKUP, f'platform: "onnxruntime_onnx" {IN_FOURS}')
    write_onnx(root, "distinct", "(int64[N] X) => (int64[M] Y) { Y = Unique(X) }", IN_FOURS)
    write_onnx(
        root,
        "defaults",
        """(float[] X, float[1] B) => (float[N] Y, float[] TWICE) <float[1] B = {100}>
        { Y = Add(X, B) TWICE = Concat<axis=0>(X, X) }""",
        """input [{ name: "X" dims: -1 }, { name: "B" optional: true }]
        output [{ name: "Y" }, { name: "TWICE" dims: -1 }]""",
    )
    write_onnx(
        root,
        "sum",
        """(float[N,1] X, float[N,1] BEFORE, bool[N,1] START) => (float[N,1] SUM, float[N,1] AFTER)
        { more = Add(X, BEFORE) SUM = Where(START, X, more) AFTER = Identity(SUM) }""",
        """sequence_batching {
            max_sequence_idle_microseconds: 60000000
            control_input { name: "START" control { bool_false_true: [false, true] } }
            state { input_name: "BEFORE" output_name: "AFTER" data_type: TYPE_FP32 dims: 1 }
        }""",
    )

    folder = root / "external/1/net"
    folder.mkdir(parents=True)
    model = parse(DENSE)
    weights = model.graph.initializer[0]
    weights.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weights), "W"))
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, size_threshold=0)
    assert len(list(folder.iterdir())) == 2
    (root / "external/config.pbtxt").write_text("""
        backend: "onnxruntime" default_model_filename: "net" max_batch_size: 8
        input { name: "X" data_type: TYPE_FP32 dims: [1, 3] reshape { shape: 3 } }
        output { name: "Y" data_type: TYPE_FP32 dims: [2, 1] reshape { shape: 2 } }
        parameters { key: "intra_op_thread_count" value { string_value: "1" } }
        model_warmup {
            inputs { key: "X" value { data_type: TYPE_FP32 dims: [1, 3] zero_data: true } }
        }
    """)
    write_model(
        root,
        "caller",
        """
        def execute(requests):
            call = pb_utils.InferenceRequest(
                model_name="bare", inputs=requests[0].inputs(), requested_output_names=["Y"]
            )
            return [call.exec()]
        """,
    )
    return open_module_runtime(root, strict=True)


@pytest.fixture(scope="module")
def expected():
    session = onnxruntime.InferenceSession(parse(DENSE).SerializeToString())
    return dict(zip(("Y", "TOTAL"), session.run(None, {"X": X}), strict=True))


def test_a_bare_onnx_file_gives_onnxruntimes_own_answers(runtime, expected):
    result = runtime.infer("bare", {"X": X})
    np.testing.assert_array_equal(result["Y"], expected["Y"], strict=True)
    np.testing.assert_array_equal(result["TOTAL"], expected["TOTAL"][:, None], strict=True)


def test_the_completed_config_is_enforced(runtime):
    with pytest.raises(InferenceError, match=r"Expected \[-1,3\], got \[1,2\]"):
        runtime.infer("bare", {"X": [[1, 2]]})


def test_reshape_a_named_folder_and_external_weights(runtime, expected):
    result = runtime.infer("external", {"X": X[:, None]})
    np.testing.assert_array_equal(result["Y"], expected["Y"][:, :, None], strict=True)


def test_a_python_model_calls_an_onnx_one(runtime, expected):
    np.testing.assert_array_equal(runtime.infer("caller", {"X": X})["Y"], expected["Y"])


def test_every_type_and_scalars_cross_intact(runtime):
    result = runtime.infer("assorted", ASSORTED_INPUTS)
    for name in TYPES:
        np.testing.assert_array_equal(
            result[f"out_{name}"], ASSORTED_INPUTS[f"in_{name}"], strict=True
        )
    assert result["TWICE"].tolist() == [["éé".encode(), b"a\0ba\0b"], [b"", "東京東京".encode()]]
    assert result["SCALED"].tolist() == [102]
    assert "LIST" not in result


def test_a_string_that_is_not_utf8_is_refused_by_name(runtime):
    with pytest.raises(InferenceError, match="input 'TEXT' must be UTF-8") as caught:
        runtime.infer("assorted", ASSORTED_INPUTS | {"TEXT": [[b"\xff"]]})
    assert caught.value.code == "INVALID_ARG"


def test_an_optional_input_replaces_a_weight(runtime):
    assert runtime.infer("defaults", {"X": [1]})["Y"] == 101
    assert runtime.infer("defaults", {"X": [1], "B": [5]})["Y"] == 6


def test_one_element_of_an_input_of_unknown_rank_is_not_taken_for_a_scalar(runtime):
    assert runtime.infer("defaults", {"X": [7]})["TWICE"].tolist() == [7, 7]


def test_a_batch_runs_once_and_each_request_gets_its_own_rows_and_outputs(runtime):
    first, second, third = together(
        runtime,
        "lookup",
        ({"INDEX": [[2]]}, ["VALUE"]),
        ({"INDEX": [[0], [1]]}, ["VALUE", "ROWS"]),
        ({"INDEX": [[0]]}, ["ROWS"]),
    )
    assert {name: array.tolist() for name, array in first.items()} == {"VALUE": [[12]]}
    assert (second["VALUE"].tolist(), second["ROWS"].tolist()) == ([[10], [11]], [[4], [4]])
    assert {name: array.tolist() for name, array in third.items()} == {"ROWS": [[4]]}


def test_a_bad_request_does_not_fail_its_batch(runtime):
    bad, good = together(
        runtime, "lookup", ({"INDEX": [[7], [0]]}, ["VALUE"]), ({"INDEX": [[1], [2]]}, ["VALUE"])
    )
    assert (bad.code, "idx=7" in bad.message) == ("INVALID_ARG", True)
    assert good["VALUE"].tolist() == [[11], [12]]


def test_an_output_whose_rows_are_not_the_batchs_is_never_split(runtime):
    results = together(runtime, "distinct", ({"X": [[1], [1]]}, ["Y"]), ({"X": [[2], [3]]}, ["Y"]))
    assert [result["Y"].tolist() for result in results] == [[[1]], [[2], [3]]]


def test_sequences_keep_their_own_implicit_state(runtime):
    def add(sequence, x, **flags):
        result = runtime.infer("sum", {"X": [[x]]}, sequence_id=sequence, **flags)
        assert list(result) == ["SUM"]
        return result["SUM"].item()

    assert (add(1, 1, sequence_start=True), add(2, 10, sequence_start=True)) == (1, 10)
    assert (add(2, 20, sequence_end=True), add(1, 2, sequence_end=True)) == (30, 3)


def test_a_shared_input_is_read_in_place(tmp_path, open_runtime):
    write_onnx(tmp_path, "top", "(uint8[N] X) => (uint8[1] Y) { Y = ReduceMax(X) }")
    runtime = open_runtime(tmp_path)
    x = runtime.empty(128 << 20, np.uint8)
    x[:], x[-1] = 1, 9

    def peak():
        [pid] = runtime.status()["models"]["top"]["pids"]
        with open(f"/proc/{pid}/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))

    before = peak()
    assert runtime.infer("top", {"X": x})["Y"] == 9
    assert peak() - before < 1.5 * x.nbytes  # the arena's own pages count once


def test_a_config_that_contradicts_the_graph_fails_the_load(tmp_path):
    write_onnx(tmp_path, "m", DENSE, 'input { name: "X" data_type: TYPE_FP64 dims: [-1, 3] }')
    with pytest.raises(InferenceError, match=r"'m'.*input 'X' is TYPE_FP64 in the config, but"):
        Runtime(tmp_path)


def test_a_file_that_is_not_a_graph_is_named(tmp_path):
    file = write_onnx(tmp_path, "m", DENSE)
    file.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InferenceError, match=f"onnxruntime cannot load {file}"):
        Runtime(tmp_path)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    write_onnx(tmp_path / "models", "m", DENSE)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['onnxruntime'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(InferenceError, match=r"pip install 'pb-runtime\[onnx\]'"):
        Runtime(tmp_path / "models")
