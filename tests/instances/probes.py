"""A model that says which process it is and what has happened to it, and ways to ask it."""

import json
import os
import signal
import textwrap

from pb_runtime.linux import proportional_bytes
from support import is_running, wait_until, write_model

_PROBE = """
import json, os, time
from pathlib import Path

FOLDER = Path(__file__).parents[1]

def note(event):
    with open(FOLDER.parent / f"{FOLDER.name}.events", "a") as events:
        print(event, file=events)

def hold(gate):
    \"\"\"Say so, and wait until the test opens that gate.\"\"\"
    note(f"at {gate}")
    while not (FOLDER.parent / gate).exists():
        time.sleep(0.005)

def reply(value):
    text = np.array([json.dumps(value)], object)
    return pb_utils.InferenceResponse([pb_utils.Tensor("OUT", text)])

def call(model, expression):
    given = pb_utils.Tensor("IN", np.array([expression], object))
    response = pb_utils.InferenceRequest(
        model_name=model, inputs=[given], requested_output_names=["OUT"]
    ).exec()
    if response.has_error():
        raise pb_utils.TritonModelException(response.error().message())
    return json.loads(response.output_tensors()[0].as_numpy()[0])

note("import")

class Probe:
    def initialize(self, args):
        note("initialize")
        self.args = args
        self.prepare()

    def prepare(self):
        pass

    def after_fork(self, args):
        note("after_fork")
        self.own_args = args

    def answer(self, request):
        return reply(eval(request.inputs()[0].as_numpy()[0], globals() | locals()))

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def finalize(self):
        note("finalize")

class TritonPythonModel(Probe):
"""
_TENSORS = """
input { name: "IN" data_type: TYPE_STRING dims: 1 }
output { name: "OUT" data_type: TYPE_STRING dims: 1 }
"""


def config_of(count=1, more="", **parameters):
    lines = [_TENSORS, f"instance_group {{ kind: KIND_CPU count: {count} }}", more]
    for key, value in parameters.items():
        lines.append(f'parameters {{ key: "PB_{key}" value {{ string_value: "{value}" }} }}')
    return "\n".join(lines)


def write_probe(root, name="probe", body="pass", version=1, **config):
    """Its input is an expression, which it evaluates. `body` is the rest of its class."""
    source = _PROBE + textwrap.indent(textwrap.dedent(body), "    ")
    return write_model(root, name, source, config_of(**config), version)


def weighing(megabytes):
    """A body."""
    return f"def prepare(self): self.weights = np.ones({megabytes} << 20, np.uint8)"


def ask(runtime, expression="os.getpid()", name="probe", **options):
    return json.loads(runtime.infer(name, {"IN": [expression]}, **options)["OUT"][0])


def begin(runtime, expression, name="probe", **options):
    """Send it now. The function that this returns waits for the answer."""
    stream = runtime.stream(name, {"IN": [expression]}, **options)
    return lambda: json.loads(next(stream)["OUT"][0])


def occupy(runtime, root, count, gate, name="probe"):
    """Wait until that many requests are running at once. They answer with their pids."""
    pending = [begin(runtime, f"hold('{gate}') or os.getpid()", name) for _ in range(count)]
    wait_until(lambda: events(root, name).count(f"at {gate}") == count)
    return pending


def release(root, gate, pending):
    (root / gate).touch()
    return [answer() for answer in pending]


def events(root, name="probe"):
    file = root / f"{name}.events"
    return file.read_text().splitlines() if file.exists() else []


def status(runtime, name="probe"):
    return runtime.status()["models"][name]


def processes(runtime, name="probe"):
    model = status(runtime, name)
    return model["pids"] + model["template_pids"]


def memory(runtime, name="probe"):
    return sum(map(proportional_bytes, processes(runtime, name)))


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_running(pid))
