"""Wrong calls, by name. The case reports the exception that one raises."""

import numpy as np

import triton_python_backend_utils as pb_utils

from .metrics import family


def request(**changes):
    arguments = {"model_name": "m", "inputs": [], "requested_output_names": []}
    return pb_utils.InferenceRequest(**{**arguments, **changes})


def counters():
    return family("misused_total", "COUNTER")


def histograms():
    return family("misused_seconds", "HISTOGRAM")


CALLS = {
    "unnamed_tensor": lambda: pb_utils.Tensor("", np.ones(1)),
    "tensor_of_list": lambda: pb_utils.Tensor("T", [1]),
    "complex_tensor": lambda: pb_utils.Tensor("T", np.ones(1, complex)),
    "dlpack_of_strings": lambda: pb_utils.Tensor("T", np.array([b"a"], object)).to_dlpack(),
    "dlpack_of_number": lambda: pb_utils.Tensor.from_dlpack("T", 5),
    "response_of_number": lambda: pb_utils.InferenceResponse([5]),
    "response_of_none": lambda: pb_utils.InferenceResponse([None]),
    "error_as_text": lambda: pb_utils.InferenceResponse([], error="why"),
    "error_of_number": lambda: pb_utils.TritonError(5),
    "request_without_inputs": lambda: pb_utils.InferenceRequest(model_name="m"),
    "input_of_none": lambda: request(inputs=[None]),
    "unnamed_output": lambda: request(requested_output_names=[""]),
    "float_correlation_id": lambda: request(correlation_id=1.5),
    "number_as_parameter_key": lambda: request(parameters={1: 1}),
    "list_as_parameter": lambda: request(parameters={"a": [1]}),
    "decrement_counter": lambda: counters().Metric().increment(-1),
    "set_counter": lambda: counters().Metric().set(1),
    "observe_counter": lambda: counters().Metric().observe(1),
    "counter_with_buckets": lambda: counters().Metric(buckets=[1]),
    "labels_as_list": lambda: counters().Metric(labels=["a"]),
    "histogram_without_buckets": lambda: histograms().Metric(),
    "unsorted_buckets": lambda: histograms().Metric(buckets=[2, 1]),
    "histogram_value": lambda: histograms().Metric(buckets=[1]).value(),
    "increment_histogram": lambda: histograms().Metric(buckets=[1]).increment(1),
    "family_of_two_kinds": lambda: [family("misused", kind) for kind in ("COUNTER", "GAUGE")],
    "load_unknown_model": lambda: pb_utils.load_model("ghost"),
}


def attempt(model, name):
    call = CALLS[name]
    try:
        call()
    except Exception as error:
        return [type(error).__name__, str(error)]
    return ["nothing raised", ""]
