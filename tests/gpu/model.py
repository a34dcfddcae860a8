"""The model of most tests here. A request's `do` parameter names the function that answers it."""

import ctypes
import json
import os
import signal

import numpy as np

import triton_python_backend_utils as pb_utils
from pb_runtime.gpu import driver

kept = {}


class TritonPythonModel:
    def initialize(self, args):
        global xp
        if visible := json.loads(args["model_config"])["parameters"].get("visible"):
            os.environ["CUDA_VISIBLE_DEVICES"] = visible["string_value"]
        xp = driver.current().framework
        kept["args"] = args
        self.decoupled = "model_transaction_policy" in args["model_config"]

    def execute(self, requests):
        if self.decoupled:
            return stream(requests[0])
        return [answer(request) for request in requests]


def answer(request):
    options = json.loads(request.parameters())
    x = pb_utils.get_input_tensor_by_name(request, "X")
    result = globals()[options.pop("do", "add")](x, **options)
    if isinstance(result, pb_utils.InferenceResponse):
        return result
    if isinstance(result, dict):
        return pb_utils.InferenceResponse([], parameters=result)
    return pb_utils.InferenceResponse([pb_utils.Tensor.from_dlpack("Y", result)])


def stream(request):
    """Sends one buffer `count` times, and changes it in between."""
    sender, buffer = request.get_response_sender(), xp.array(np.zeros(4, np.float32))
    for _ in range(json.loads(request.parameters()).get("count", 3)):
        xp.add(buffer, 1)
        sender.send(pb_utils.InferenceResponse([pb_utils.Tensor.from_dlpack("Y", buffer)]))
    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def values_of(x):
    return x.as_numpy() if x.is_cpu() else xp.get(xp.wrap(x))


def nothing(x, count):
    return {}


def untouched(x):
    return x


def add(x):
    array = xp.wrap(x.to_dlpack())
    xp.add(array, 1)
    return array


def tail(x):
    return xp.wrap(x)[1:]


def strided(x):
    return xp.wrap(x)[::2]


def read_only(x):
    return xp.wrap(x, copy=False)


def own(x, device=0):
    array = xp.array(values_of(x), device)
    xp.add(array, 1)
    return array


def capsule(x):
    return own(x).__dlpack__()


def mixed(x):
    large = np.arange(10_000, dtype=np.float32)
    tensors = [pb_utils.Tensor.from_dlpack("Y", own(x)), pb_utils.Tensor("CPU", large)]
    return pb_utils.InferenceResponse([*tensors, pb_utils.Tensor.from_dlpack("Z", own(x))])


def describe(x):
    facts = {"is_cpu": x.is_cpu(), "device": str(x.__dlpack_device__()), "repr": repr(x)}
    return facts | {"values": str(values_of(x).tolist())}


def as_numpy(x):
    return x.as_numpy()


def to_numpy(x):
    values = pb_utils.to_numpy(x)
    values += values.dtype.type(1)
    return pb_utils.InferenceResponse([pb_utils.Tensor("Y", values), x])


def call_and_read(x):
    (y,) = call(x, there="own").output_tensors()
    return {"is_cpu": y.is_cpu(), "values": str(pb_utils.to_numpy(y).tolist())}


def contexts(x):
    """The GPUs on which this process has a context."""
    libcuda, flags, active = driver.current().libcuda(), ctypes.c_uint(), ctypes.c_int()
    results = ctypes.pointer(flags), ctypes.pointer(active)
    found = [i for i in (0, 1) if not libcuda.cuDevicePrimaryCtxGetState(i, *results) and active]
    return {"on": str(found)}


def strings(x):
    return pb_utils.InferenceResponse([pb_utils.Tensor("Y", x.as_numpy())])


def placement(x):
    args = kept["args"]
    return {"is": f"{args['model_instance_kind']} {args['model_instance_device_id']}"}


def scribble(x):
    """Leaves a kernel pending on an input that it lets go of."""
    xp.add(xp.wrap(x), 100)
    return {}


def keep_array(x):
    kept["x"] = xp.wrap(x)
    return kept["x"]


def keep_tensor(x):
    kept["x"] = pb_utils.Tensor.from_dlpack("renamed", x)
    return {}


def add_to_kept(x):
    return add(pb_utils.Tensor.from_dlpack("X", kept.pop("x")))


def crash(x):
    kept["x"] = xp.wrap(x)
    os.kill(os.getpid(), signal.SIGKILL)


def illegal_access(x, then):
    array = xp.array([1.0])
    xp.break_context(array)
    if then == "return":
        return array
    try:
        xp.get(array)
    except RuntimeError as error:
        if then == "raise":
            raise
        return pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error)))


def call(x, callee="gpu", there="add", prefer="", device=0, report=False):
    memory = prefer and getattr(pb_utils, f"TRITONSERVER_MEMORY_{prefer}")
    response = pb_utils.InferenceRequest(
        model_name=callee,
        inputs=[x],
        requested_output_names=["Y"],
        parameters={"do": there},
        preferred_memory=pb_utils.PreferredMemory(memory, device) if prefer else None,
    ).exec()
    return describe(response.output_tensors()[0]) if report else response


def call_with_own(x):
    return call(pb_utils.Tensor.from_dlpack("X", own(x)))


def call_stream(x):
    request = pb_utils.InferenceRequest(model_name="stream", inputs=[], requested_output_names=[])
    parts = [r.output_tensors()[0] for r in request.exec(decoupled=True) if r.output_tensors()]
    return {"seen": str([(part.is_cpu(), int(values_of(part)[0])) for part in parts])}
