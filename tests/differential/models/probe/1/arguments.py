"""Passes every kind of value for every argument of the API, and reports what came of each."""

import asyncio
import contextlib
import json

import numpy as np

import triton_python_backend_utils as pb_utils

from . import bls, metrics
from .kinds import variants

GRID = np.arange(4, dtype=np.int32).reshape(2, 2)
CONFIG = {"name": "m", "max_batch_size": 0, "input": [], "output": []}
DECLARED = {"name": "X", "data_type": "TYPE_INT32", "dims": [1]}
GHOST = "ghost"
CPU = pb_utils.TRITONSERVER_MEMORY_CPU
LOGS = ("log", "log_info", "log_warn", "log_error", "log_verbose")


class Kinds(tuple):
    """The names of kinds of value, for a call that makes the values itself."""


received = []  # the request that `survey` is answering


def tensor():
    return pb_utils.Tensor("X", np.array([1], np.int32))


def request(**changes):
    arguments = {"model_name": "mirror", "inputs": [tensor()], "requested_output_names": ["Y"]}
    return pb_utils.InferenceRequest(**arguments | changes)


def show(found):
    if found is None:
        return None
    return found.name(), found.shape(), found.as_numpy().dtype.str, found.as_numpy().tolist()


def names(tensors):
    return [each.name() for each in tensors]


def version_served(version):
    call = request(model_name="versioned", model_version=version, requested_output_names=["REPORT"])
    return bls.summary(call.exec()).get("REPORT", {}).get("version")


def after(target, method, value, read):
    getattr(target, method)(value)
    return getattr(target, read)()


def configured(method, **arguments):
    config = pb_utils.ModelConfig(json.dumps(CONFIG))
    getattr(config, method)(**arguments)
    return json.dumps(config.as_dict(), sort_keys=True)


def family(name="kinds", description="d", kind=pb_utils.MetricFamily.GAUGE):
    metrics.families.append(pb_utils.MetricFamily(name=name, description=description, kind=kind))
    return metrics.families[-1]


def gauge(method, value):
    metric = family().Metric(labels={"n": str(len(metrics.families))})
    return after(metric, method, value, "value")


def histogram(buckets):
    histograms = family("kinds_seconds", kind=pb_utils.MetricFamily.HISTOGRAM)
    return histograms.Metric(labels={"n": str(len(metrics.families))}, buckets=buckets)


def prefers(**arguments):
    memory = pb_utils.PreferredMemory(**arguments)
    return bls.summary(request(preferred_memory=memory).exec())


def release(flags):
    try:
        return received[0].set_release_flags(flags)
    finally:
        received[0].set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_ALL)


def is_stream(outcome):
    return hasattr(outcome, "__next__")


async def is_async_stream(decoupled):
    return is_stream(await request().async_exec(decoupled=decoupled))


def load(model_name, **arguments):
    """A model that does not exist is quick to try: the error shows that the call was made."""
    try:
        pb_utils.load_model(model_name=model_name, **arguments)
    except pb_utils.TritonModelException as error:
        if "Failed to load model" not in str(error):
            raise
        return "not found"


def sent(argument, plain):
    """Only a decoupled model can send, so `sender` is told which kind of value to try."""

    def call(kind):
        asked = request(model_name="sender", parameters={"argument": argument, "kind": kind})
        (response,) = asked.exec(decoupled=True)
        if response.has_error():
            raise TypeError(response.error().message())
        return bls.summary(response)

    return Kinds(variants(plain)), call


# For each argument: a plain value, and a call that takes it and returns what it led to.
ARGUMENTS = {
    "Tensor.name": ("é", lambda v: show(pb_utils.Tensor(v, GRID))),
    "Tensor.numpy_array": (GRID, lambda v: show(pb_utils.Tensor("T", v))),
    "Tensor.from_dlpack.name": ("é", lambda v: show(pb_utils.Tensor.from_dlpack(v, tensor()))),
    # Triton 2.51 crashes on a NumPy array here.
    "Tensor.from_dlpack.tensor": (tensor(), lambda v: show(pb_utils.Tensor.from_dlpack("T", v))),
    "Tensor.__dlpack__.stream": (1, lambda v: type(tensor().__dlpack__(stream=v)).__name__),
    "InferenceRequest.request_id": ("é", lambda v: request(request_id=v).request_id()),
    "InferenceRequest.correlation_id": (7, lambda v: request(correlation_id=v).correlation_id()),
    "InferenceRequest.inputs": ([tensor()], lambda v: names(request(inputs=v).inputs())),
    "InferenceRequest.requested_output_names": (
        ["Y"],
        lambda v: request(requested_output_names=v).requested_output_names(),
    ),
    "InferenceRequest.model_name": ("mirror", lambda v: bls.summary(request(model_name=v).exec())),
    "InferenceRequest.model_version": (2, version_served),
    "InferenceRequest.flags": (1, lambda v: request(flags=v).flags()),
    "InferenceRequest.timeout": (9, lambda v: request(timeout=v).timeout()),
    "InferenceRequest.preferred_memory": (
        pb_utils.PreferredMemory(CPU),
        lambda v: request(preferred_memory=v).flags(),
    ),
    "InferenceRequest.trace": (request().trace(), lambda v: request(trace=v).trace().get_context()),
    "InferenceRequest.parameters": (
        {"a": 1},
        lambda v: json.loads(request(parameters=v).parameters()),
    ),
    "InferenceRequest.set_flags.flags": (1, lambda v: after(request(), "set_flags", v, "flags")),
    "InferenceRequest.set_release_flags.flags": (1, release),
    "InferenceRequest.exec.decoupled": (1, lambda v: is_stream(request().exec(decoupled=v))),
    "InferenceRequest.async_exec.decoupled": (1, lambda v: asyncio.run(is_async_stream(v))),
    "PreferredMemory.preferred_memory_type": (CPU, lambda v: prefers(preferred_memory_type=v)),
    "PreferredMemory.preferred_device_id": (
        1,
        lambda v: prefers(preferred_memory_type=CPU, preferred_device_id=v),
    ),
    "InferenceResponse.output_tensors": (
        [tensor()],
        lambda v: names(pb_utils.InferenceResponse(output_tensors=v).output_tensors()),
    ),
    "InferenceResponse.error": (
        pb_utils.TritonError("why"),
        lambda v: pb_utils.InferenceResponse(error=v).has_error(),
    ),
    "InferenceResponse.parameters": (
        {"a": 1},
        lambda v: json.loads(pb_utils.InferenceResponse(parameters=v).parameters()),
    ),
    "InferenceResponseSender.send.response": sent("response", pb_utils.InferenceResponse()),
    "InferenceResponseSender.send.flags": sent("flags", 1),
    "TritonError.message": ("é", lambda v: pb_utils.TritonError(message=v).message()),
    "TritonError.code": (
        pb_utils.TritonError.NOT_FOUND,
        lambda v: int(pb_utils.TritonError("why", code=v).code()),
    ),
    **{
        f"Logger.{log}.message": ("é", lambda v, log=log: getattr(pb_utils.Logger, log)(message=v))
        for log in LOGS
    },
    "Logger.log.level": (pb_utils.Logger.VERBOSE, lambda v: pb_utils.Logger.log("m", level=v)),
    "MetricFamily.name": ("kinds", lambda v: family(name=v).Metric().set(1)),
    "MetricFamily.description": ("d", lambda v: family(description=v).Metric().set(1)),
    "MetricFamily.kind": (pb_utils.MetricFamily.GAUGE, lambda v: family(kind=v).Metric().set(1)),
    "MetricFamily.Metric.labels": ({"a": "b"}, lambda v: family().Metric(labels=v).set(1)),
    "MetricFamily.Metric.buckets": ([1], lambda v: histogram(v).observe(1)),
    "Metric.increment.value": (2, lambda v: gauge("increment", v)),
    "Metric.set.value": (2, lambda v: gauge("set", v)),
    "Metric.observe.value": (2, lambda v: histogram([1]).observe(v)),
    "ModelConfig.model_config": ("{}", lambda v: pb_utils.ModelConfig(model_config=v).as_dict()),
    "ModelConfig.set_max_batch_size.max_batch_size": (
        2,
        lambda v: configured("set_max_batch_size", max_batch_size=v),
    ),
    "ModelConfig.add_input.input": (
        [1],
        lambda v: configured("add_input", input=DECLARED | {"dims": v}),
    ),
    "ModelConfig.add_output.output": (
        "é",
        lambda v: configured("add_output", output=DECLARED | {"name": v}),
    ),
    "ModelConfig.set_model_transaction_policy.transaction_policy_dict": (
        {"decoupled": 1},
        lambda v: configured("set_model_transaction_policy", transaction_policy_dict=v),
    ),
    "get_input_tensor_by_name.inference_request": (
        request(),
        lambda v: show(pb_utils.get_input_tensor_by_name(inference_request=v, name="X")),
    ),
    "get_input_tensor_by_name.name": (
        "X",
        lambda v: show(pb_utils.get_input_tensor_by_name(request(), name=v)),
    ),
    "get_output_tensor_by_name.inference_response": (
        pb_utils.InferenceResponse(),
        lambda v: pb_utils.get_output_tensor_by_name(inference_response=v, name="X"),
    ),
    "get_output_tensor_by_name.name": (
        "X",
        lambda v: show(
            pb_utils.get_output_tensor_by_name(pb_utils.InferenceResponse([tensor()]), name=v)
        ),
    ),
    "get_input_config_by_name.model_config": (
        {"name": "m"},
        lambda v: pb_utils.get_input_config_by_name(model_config=v, name="X"),
    ),
    "get_input_config_by_name.name": (
        "X",
        lambda v: pb_utils.get_input_config_by_name({"input": [DECLARED]}, name=v),
    ),
    "get_output_config_by_name.model_config": (
        {"name": "m"},
        lambda v: pb_utils.get_output_config_by_name(model_config=v, name="X"),
    ),
    "get_output_config_by_name.name": (
        "X",
        lambda v: pb_utils.get_output_config_by_name({"output": [DECLARED]}, name=v),
    ),
    "using_decoupled_model_transaction_policy.model_config": (
        {"name": "m"},
        lambda v: pb_utils.using_decoupled_model_transaction_policy(model_config=v),
    ),
    "triton_string_to_numpy.triton_type_string": (
        "TYPE_INT8",
        lambda v: np.dtype(pb_utils.triton_string_to_numpy(triton_type_string=v)).name,
    ),
    "triton_to_numpy_type.data_type": (
        2,
        lambda v: (found := pb_utils.triton_to_numpy_type(data_type=v)) and np.dtype(found).name,
    ),
    "numpy_to_triton_type.data_type": (
        np.dtype(np.int8),
        lambda v: pb_utils.numpy_to_triton_type(data_type=v),
    ),
    "serialize_byte_tensor.input_tensor": (
        GRID,
        lambda v: pb_utils.serialize_byte_tensor(input_tensor=v),
    ),
    "deserialize_bytes_tensor.encoded_tensor": (
        "\1\0\0\0a",
        lambda v: pb_utils.deserialize_bytes_tensor(encoded_tensor=v).tolist(),
    ),
    "load_model.model_name": (GHOST, load),
    "load_model.config": ("{}", lambda v: load(GHOST, config=v)),
    "load_model.files": ({"file:1/x": b"a"}, lambda v: load(GHOST, config="{}", files=v)),
    "unload_model.model_name": (GHOST, lambda v: pb_utils.unload_model(model_name=v)),
    "unload_model.unload_dependents": (
        1,
        lambda v: pb_utils.unload_model(GHOST, unload_dependents=v),
    ),
    "is_model_ready.model_name": ("mirror", lambda v: pb_utils.is_model_ready(model_name=v)),
    "is_model_ready.model_version": (
        "2",
        lambda v: pb_utils.is_model_ready("versioned", model_version=v),
    ),
}


def values_of(argument):
    plain, _ = ARGUMENTS[argument]
    return {kind: kind for kind in plain} if type(plain) is Kinds else variants(plain)


def kinds(model):
    return {argument: list(values_of(argument)) for argument in ARGUMENTS}


def survey(model, wanted):
    """For each argument, the `repr` of the result of each wanted kind that is accepted."""
    received[:] = [model.request]
    report = {argument: {} for argument in wanted}
    for argument, results in report.items():
        values, (_, call) = values_of(argument), ARGUMENTS[argument]
        for kind in wanted[argument]:
            with contextlib.suppress(Exception):
                results[kind] = repr(call(values[kind]))
    received.clear()
    return report
