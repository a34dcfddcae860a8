"""The constants, functions and metrics of `triton_python_backend_utils`."""

import pytest

from differential.backends import Triton

CONSTANTS = {
    "TRITONSERVER_REQUEST_FLAG_SEQUENCE_START": 1,
    "TRITONSERVER_REQUEST_FLAG_SEQUENCE_END": 2,
    "TRITONSERVER_RESPONSE_COMPLETE_FINAL": 1,
    "TRITONSERVER_REQUEST_RELEASE_ALL": 1,
    "TRITONSERVER_REQUEST_RELEASE_RESCHEDULE": 2,
    "TRITONSERVER_MEMORY_GPU": 0,
    "TRITONSERVER_MEMORY_CPU": 1,
    "TritonError.UNKNOWN": 0,
    "TritonError.INTERNAL": 1,
    "TritonError.NOT_FOUND": 2,
    "TritonError.INVALID_ARG": 3,
    "TritonError.UNAVAILABLE": 4,
    "TritonError.UNSUPPORTED": 5,
    "TritonError.ALREADY_EXISTS": 6,
    "TritonError.CANCELLED": 7,
    "Logger.INFO": 0,
    "Logger.WARNING": 1,
    "Logger.ERROR": 2,
    "Logger.VERBOSE": 3,
    "MetricFamily.COUNTER": 0,
    "MetricFamily.GAUGE": 1,
    "MetricFamily.HISTOGRAM": 2,
}

# In the order of Triton's type numbers, which start at 1.
TYPES = {
    "TYPE_BOOL": "bool",
    "TYPE_UINT8": "uint8",
    "TYPE_UINT16": "uint16",
    "TYPE_UINT32": "uint32",
    "TYPE_UINT64": "uint64",
    "TYPE_INT8": "int8",
    "TYPE_INT16": "int16",
    "TYPE_INT32": "int32",
    "TYPE_INT64": "int64",
    "TYPE_FP16": "float16",
    "TYPE_FP32": "float32",
    "TYPE_FP64": "float64",
    "TYPE_STRING": "object",
}


@pytest.mark.parametrize(("name", "value"), CONSTANTS.items())
def test_constants_have_tritons_values(probe, name, value):
    assert probe("functions.constant", name=name) == value


def test_type_names_map_to_numpy(probe):
    names = probe("functions.type_names")
    assert {name: names[name] for name in TYPES} == {n: [t, t] for n, t in TYPES.items()}


def test_type_numbers_map_to_numpy_and_back(probe):
    expected = [[dtype, number] for number, dtype in enumerate(TYPES.values(), start=1)]
    assert probe("functions.type_numbers") == expected


def test_an_unknown_type_maps_to_none(probe):
    assert probe("functions.unknown_types") == [None, None]


@pytest.mark.parametrize(
    ("items", "dtype", "expected"),
    [
        ([["é"], [7]], "O", "02 00 00 00 c3 a9 01 00 00 00 37"),
        (["a", "bc"], "S", "01 00 00 00 61 02 00 00 00 62 63"),
    ],
)
def test_serialized_strings_are_length_prefixed_bytes(probe, items, dtype, expected):
    assert probe("functions.serialize", items=items, dtype=dtype) == expected


def test_deserialized_strings_are_an_object_array(probe):
    data = "01 00 00 00 61 00 00 00 00"
    assert probe("functions.deserialize", data=data) == ["object", "[b'a', b'']"]


def test_config_lookups_find_a_tensor_or_none(probe):
    assert probe("functions.config_lookups") == {
        "input": [2],
        "output": [-1],
        "absent_input": None,
        "absent_output": None,
        "decoupled": False,
    }


def test_a_counter_has_one_value_per_label_set(probe):
    assert probe("metrics.counter") == [2.5, 2.5, 0]


def test_a_gauge_moves_both_ways(probe):
    assert probe("metrics.gauge") == 7


def test_a_histogram_takes_observations(probe):
    assert probe("metrics.histogram") is None


@pytest.mark.parametrize(
    "name",
    [
        "tensor_of_list",
        "response_of_number",
        "error_as_text",
        "error_of_number",
        "request_without_inputs",
    ],
)
def test_an_argument_of_the_wrong_type_is_a_type_error(probe, name):
    assert probe("misuse.attempt", name=name)[0] == "TypeError"


@pytest.mark.parametrize(
    "name",
    [
        "unnamed_tensor",
        "complex_tensor",
        "dlpack_of_strings",
        "dlpack_of_number",
        "response_of_none",
        "input_of_none",
        "unnamed_output",
        "float_correlation_id",
        "number_as_parameter_key",
        "list_as_parameter",
        "load_unknown_model",
    ],
)
def test_other_misuse_is_a_triton_model_exception(probe, name):
    assert probe("misuse.attempt", name=name)[0] == "TritonModelException"


@pytest.mark.parametrize(
    "name",
    [
        "decrement_counter",
        "set_counter",
        "observe_counter",
        "counter_with_buckets",
        "labels_as_list",
        "histogram_without_buckets",
        "unsorted_buckets",
        "histogram_value",
        "increment_histogram",
        "family_of_two_kinds",
    ],
)
def test_a_misused_metric_is_a_triton_model_exception(backend, probe, name):
    if isinstance(backend, Triton):
        pytest.skip("Triton 2.51 raises the same, but now and then aborts with a lock_exception")
    assert probe("misuse.attempt", name=name)[0] == "TritonModelException"
