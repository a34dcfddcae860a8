"""Ragged inputs, `batch_input` and `batch_output`, through ONNX models."""

import re

import numpy as np
import pytest

from backends.batching import together
from backends.graphs import write_onnx
from pb_runtime import InferenceError, repository
from support import write_model

KINDS = {
    "COUNT": ("BATCH_ELEMENT_COUNT", "INT32"),
    "ENDS": ("BATCH_ACCUMULATED_ELEMENT_COUNT", "FP32"),
    "EDGES": ("BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO", "INT32"),
    "MOST": ("BATCH_MAX_ELEMENT_COUNT_AS_SHAPE", "INT32"),
    "ITEMS": ("BATCH_ITEM_SHAPE", "INT32"),
    "FLAT": ("BATCH_ITEM_SHAPE_FLATTEN", "INT32"),
}
# Each output repeats, in every row, the whole of one input that the graph was given.
REPORT = f"""
(int32[E] X, int32[A] COUNT, float[A] ENDS, int32[B] EDGES, int32[C] MOST, int32[R,1] ITEMS,
 int32[R] FLAT)
=> (int32[R,E] of_X, int32[R,A] of_COUNT, float[R,A] of_ENDS, int32[R,B] of_EDGES,
    int32[R,C] of_MOST, int32[R,R] of_ITEMS, int32[R,R] of_FLAT) {{
    rows = Shape(ITEMS)
    items = Transpose(ITEMS)
    of_ITEMS = Expand(items, rows)
    {" ".join(f"of_{name} = Expand({name}, rows)" for name in ("X", *KINDS) if name != "ITEMS")}
}}"""
LOOKUP = """(int32[E] X) => (float[F] Y, int64[G] DISTINCT)
<float[3,2] table = {0, 1, 10, 11, 20, 21}, int64[1] flat = {-1}> {
    pairs = Gather(table, X)
    Y = Reshape(pairs, flat)
    wide = Cast<to = 7>(X)
    DISTINCT = Unique(wide)
}"""
# Full batches of three rows, however slowly their requests come.
IN_THREES = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 60000000 }"
X = 'input { name: "X" data_type: TYPE_INT32 dims: -1 allow_ragged_batch: true }'
Y = 'output { name: "Y" data_type: TYPE_FP32 dims: [-1, 2] }'


def batch_input(name="N", kind="BATCH_ELEMENT_COUNT", data_type="INT32", source='"X"'):
    return f"""batch_input {{
        target_name: "{name}" kind: {kind} data_type: TYPE_{data_type} source_input: {source}
    }}"""


def batch_output(name="Y", source='"X"'):
    return f'batch_output {{ target_name: "{name}" source_input: {source} }}'


@pytest.fixture(scope="module")
def runtime(tmp_path_factory, open_module_runtime):
    root = tmp_path_factory.mktemp("ragged")
    extras = " ".join(batch_input(name, *entry) for name, entry in KINDS.items())
    write_onnx(root, "report", REPORT, f"{IN_THREES} {X} {extras}")
    write_onnx(
        root,
        "lookup",
        LOOKUP,
        f"""{IN_THREES} {X} {Y} {batch_output()} {batch_output("DISTINCT")}
        output {{ name: "DISTINCT" data_type: TYPE_INT64 dims: -1 }}""",
    )
    write_onnx(
        root,
        "words",
        "(string[E] X) => (string[E] Y, int64[E] ALL) { Y = StringConcat(X, X) n = Shape(X)"
        " ALL = Expand(n, n) }",
        f"""{IN_THREES} {X.replace("INT32", "STRING")} {batch_output()} {batch_output("ALL")}
        output [{{ name: "Y" dims: -1 }}, {{ name: "ALL" dims: -1 }}]""",
    )
    write_model(
        root,
        "python",
        """
        def execute(requests):
            return [pb_utils.InferenceResponse(request.inputs()) for request in requests]
        """,
        f"{X} {batch_input(source='[]', data_type='BOOL')} {batch_output('absent')}",
    )
    return open_module_runtime(root, strict=True)


def test_the_graph_gets_the_batch_flat_with_every_kind_of_batch_input(runtime):
    first, second = together(
        runtime, "report", ({"X": [[1, 2, 3], [4, 5, 6]]}, None), ({"X": [[7, 8, 9, 10]]}, None)
    )
    given = {
        "of_X": list(range(1, 11)),
        "of_COUNT": [6, 4],
        "of_ENDS": [6, 10],
        "of_EDGES": [0, 6, 10],
        "of_MOST": [0] * 6,
        "of_ITEMS": [3, 3, 4],
        "of_FLAT": [3, 3, 4],
    }
    for result, rows in ((first, 2), (second, 1)):
        assert {name: array.tolist() for name, array in result.items()} == {
            name: [values] * rows for name, values in given.items()
        }


def test_a_lone_request_is_flat_too(runtime):
    result = runtime.infer("report", {"X": [[1], [2], [3]]})
    assert (result["of_X"][0].tolist(), result["of_EDGES"][0].tolist()) == ([1, 2, 3], [0, 3])
    assert runtime.infer("lookup", {"X": [[2], [0], [1]]})["Y"].shape == (3, 1, 2)


def test_a_batch_output_takes_each_requests_shape(runtime):
    inputs = ([[2, 0]], np.empty((1, 0), np.int32), [[1]])
    results = together(runtime, "lookup", *(({"X": x}, ["Y"]) for x in inputs))
    assert [result["Y"].shape for result in results] == [(1, 2, 2), (1, 0, 2), (1, 1, 2)]
    assert [result["Y"].ravel().tolist() for result in results] == [[20, 21, 0, 1], [], [10, 11]]


def test_a_batch_output_of_the_wrong_size_fails_only_its_request(runtime):
    bad, good = together(
        runtime, "lookup", ({"X": [[1, 1]]}, ["DISTINCT"]), ({"X": [[0], [2]]}, ["DISTINCT"])
    )
    assert "output 'DISTINCT' has 1 elements, but its batch_output needs 2" in bad.message
    assert good["DISTINCT"].tolist() == [[0], [2]]


def test_the_rest_of_a_batch_runs_together_without_a_request_that_cannot_be_read(runtime):
    first, bad, last = together(
        runtime, "words", *(({"X": [x]}, None) for x in (["a", "é"], [b"\xff"], ["c"]))
    )
    assert (bad.code, "must be UTF-8" in bad.message) == ("INVALID_ARG", True)
    assert (first["Y"].tolist(), last["Y"].tolist()) == ([[b"aa", "éé".encode()]], [[b"cc"]])
    assert last["ALL"].tolist() == [[3]]


def test_a_python_model_loads_whatever_these_fields_hold(runtime):
    assert runtime.infer("python", {"X": [1, 2]})["X"].tolist() == [1, 2]


def config_of(text, backend="onnxruntime"):
    text = f'name: "m" backend: "{backend}" max_batch_size: 4 {text}'
    return repository.complete_config(repository.parse_config(text, "config"))


@pytest.mark.parametrize(
    ("backend", "ignored"),
    [("onnxruntime", []), ("pytorch", []), ("python", ["batch_input", "batch_output"])],
)
def test_the_fields_are_ignored_only_where_no_batch_is_joined(backend, ignored):
    config = config_of(f"{X} {Y} {batch_input()} {batch_output()}", backend)
    assert sorted(repository.ignored_fields(config)) == ignored


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (batch_input(data_type="INT64"), "'N' needs the data_type TYPE_INT32 or TYPE_FP32"),
        (batch_input(source='"Z"'), "'N' needs exactly one source_input out of ['X'], got ['Z']"),
        (batch_input(source='["X", "X"]'), "'N' needs exactly one source_input"),
        (batch_input(kind="17"), "'N' has the unknown kind 17"),
        (batch_input(""), "each batch_input must specify 'target_name'"),
        (batch_input("X"), "batch_input 'X' has the name of another input"),
        (batch_input() * 2, "batch_input 'N' has the name of another input"),
        (batch_output("Z"), "batch_output 'Z' must be one of the outputs, ['Y']"),
        (batch_output(source="[]"), "batch_output 'Y' needs exactly one source_input"),
        (batch_output() * 2, "batch_output 'Y' is named more than once"),
        (
            'output { name: "Z" data_type: TYPE_FP32 dims: [2, -1] }' + batch_output("Z"),
            "'Z' takes each -1 of its dims [2, -1] from the same axis of input 'X'",
        ),
        (X.replace('"X"', '"W" optional: true'), "'W' has allow_ragged_batch, so cannot be"),
    ],
)
def test_a_bad_config_names_the_cause(text, message):
    with pytest.raises(InferenceError, match=re.escape(message)):
        config_of(f"{X} {Y} {text}")
