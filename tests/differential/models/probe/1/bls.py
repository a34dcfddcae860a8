"""Cases that call other models."""

import asyncio
import itertools
import json
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import triton_python_backend_utils as pb_utils


def request(callee, x=(1,), case=None, outputs=("Y",), **options):
    if case is None:
        tensor = pb_utils.Tensor("X", np.array(x, np.int32))
    else:
        tensor = pb_utils.Tensor("CASE", np.array([case], dtype=object))
    return pb_utils.InferenceRequest(
        model_name=callee, inputs=[tensor], requested_output_names=list(outputs), **options
    )


def summary(response):
    if response.has_error():
        return {"error": response.error().message()}
    outputs = {tensor.name(): tensor.as_numpy() for tensor in response.output_tensors()}
    return {
        name: json.loads(array.item()) if name == "REPORT" else array.tolist()
        for name, array in outputs.items()
    }


def call(model, **options):
    return summary(request(**options).exec())


def iterate_twice(model, **options):
    responses = request(**options).exec(decoupled=True)
    return [[summary(response) for response in responses] for _ in range(2)]


def iterate_in_parts(model, parts, **options):
    """One loop for each part, which it leaves after that many responses."""
    responses = request(**options).exec(decoupled=True)
    return [
        [summary(response).get("Y", [None])[0] for response in itertools.islice(responses, part)]
        for part in parts
    ]


def await_in_turn(model):
    """`rendezvous` answers neither call until it has both."""

    async def calls():
        started = [request("rendezvous", x=[x]).async_exec(decoupled=True) for x in (1, 2)]
        return [summary(next(await call)) for call in started]

    return asyncio.run(asyncio.wait_for(calls(), 20))


def cancel_stream(model, folder):
    call = request("streamer", case="until_cancelled", parameters={"folder": folder})
    responses = call.exec(decoupled=True)
    next(responses)
    responses.cancel()


def with_memory_and_trace(model):
    memory = pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0)
    response = request("mirror", preferred_memory=memory, trace=model.request.trace()).exec()
    return [response.output_tensors()[0].is_cpu(), summary(response)]


def forward_input(model):
    tensor = pb_utils.get_input_tensor_by_name(model.request, "X")
    call = pb_utils.InferenceRequest(
        model_name="mirror", inputs=[tensor], requested_output_names=["Y"]
    )
    return [summary(call.exec()), summary(call.exec()), tensor.as_numpy().tolist()]


def add_one(value):
    return summary(request("mirror", x=[value]).exec())["Y"][0]


def from_threads(model, values):
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(add_one, values))


def from_forked_children(model, values):
    # Triton's stub ignores SIGTERM, so `terminate`, and with it a `with` block, would hang there.
    pool = multiprocessing.get_context("fork").Pool(2)
    try:
        return pool.map(add_one, values)
    finally:
        pool.close()
        pool.join()
