"""Models whose metrics are known beforehand, and ways to call them and to read those metrics."""

import threading
from contextlib import contextmanager

from prometheus_client.parser import text_string_to_metric_families

from support import write_model

ALL_METRICS = tuple(f"--metrics-config={kind}_latencies=true" for kind in ("summary", "histogram"))
SLOW_SECONDS = 0.06
TAG = 'a"} 1\n\\'

TENSORS = """
input { name: "X" data_type: TYPE_FP32 dims: -1 }
output { name: "Y" data_type: TYPE_FP32 dims: -1 }
"""
ECHO = """
import time

def answer(request):
    x = pb_utils.get_input_tensor_by_name(request, "X").as_numpy()
    if x.min() < 0:
        raise ValueError("negative")
    return pb_utils.InferenceResponse([pb_utils.Tensor("Y", x)])

def execute(requests):
    return [answer(request) for request in requests]
"""
_SOMETIMES_SLOW = f"""{ECHO}
calls = 0

def execute(requests):
    global calls
    calls += 1
    if calls % 50 == 0:
        time.sleep({SLOW_SECONDS})
    return [answer(request) for request in requests]
"""
_STREAM = f"""{ECHO}
def execute(requests):
    sender = requests[0].get_response_sender()
    sender.send(answer(requests[0]))
    time.sleep({SLOW_SECONDS})
    sender.send(answer(requests[0]), pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
_CALLER = """
def execute(requests):
    call = pb_utils.InferenceRequest(
        model_name="callee", inputs=requests[0].inputs(), requested_output_names=["Y"]
    )
    call.exec()
    return [pb_utils.InferenceResponse(call.exec().output_tensors())]
"""
_PIPELINE = """
platform: "ensemble"
ensemble_scheduling {
  step {
    model_name: "prepare" model_version: -1
    input_map { key: "X" value: "X" } output_map { key: "Y" value: "prepared" }
  }
  step {
    model_name: "score" model_version: -1
    input_map { key: "X" value: "prepared" } output_map { key: "Y" value: "Y" }
  }
}
"""
_TAGGED = r"""
max_batch_size: 6
parameters { key: "PB_PRELOAD" value { string_value: "initialize" } }
instance_group { count: 2 kind: KIND_CPU }
metric_tags { key: "team" value: "a\"} 1\n\\" }
metric_tags { key: "_name__" value: "reserved" }
metric_tags { key: "cost-center" value: "7" }
model_metrics {
  metric_control {
    metric_identifier { family: "nv_inference_first_response_histogram_ms" }
    histogram_options { buckets: [ 1e6, 0.001, 1e6 ] }
  }
  metric_control {
    metric_identifier { family: "misspelled" }
    histogram_options { buckets: [ 1 ] }
  }
}
"""


def write_pipeline(root):
    """An ensemble whose second step is slow on every 50th call."""
    write_model(root, "prepare", ECHO, TENSORS)
    write_model(root, "score", _SOMETIMES_SLOW, TENSORS)
    (root / "pipeline/1").mkdir(parents=True)
    (root / "pipeline/config.pbtxt").write_text(TENSORS + _PIPELINE)


def write_all(root):
    write_pipeline(root)
    write_model(root, "stream", _STREAM, TENSORS + "model_transaction_policy { decoupled: true }")
    write_model(root, "caller", _CALLER, TENSORS)
    write_model(root, "callee", ECHO, TENSORS)
    write_model(root, "tagged", ECHO, TENSORS + _TAGGED)


def infer(server, model, shape=(1,), value=1):
    tensor = {"name": "X", "datatype": "FP32", "shape": shape, "data": [value] * shape[0]}
    return server.request("POST", f"/v2/models/{model}/infer", {"inputs": [tensor]})


@contextmanager
def traffic(server, model):
    """Requests, one after another, for as long as the block runs."""
    stop = threading.Event()

    def send():
        while not stop.wait(0.002):
            infer(server, model)

    thread = threading.Thread(target=send)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


class Scrape:
    def __init__(self, server):
        self.text = server.request("GET", "/metrics", port="metrics").body.decode()
        families = text_string_to_metric_families(self.text)
        self._samples = [sample for family in families for sample in family.samples]

    def samples(self, name, **labels):
        """The parser adds `_total` to the name of each counter."""
        return [
            sample
            for sample in self._samples
            if sample.name in (name, f"{name}_total") and labels.items() <= sample.labels.items()
        ]

    def value(self, name, **labels):
        [sample] = self.samples(name, **labels)
        return sample.value

    def by(self, label, name, **labels):
        return {sample.labels[label]: sample.value for sample in self.samples(name, **labels)}
