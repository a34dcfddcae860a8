"""onnxruntime in forks, and its threads: in the built-in backend, and in a model's own session."""

import os
import signal

import numpy as np
import pytest

from backends.graphs import write_onnx
from pb_runtime.loading import pool_plan
from support import wait_until, write_model

SQUARE = "(float[256,256] X) => (float[256,256] Y) { Y = MatMul(X, X) }"
X = np.random.default_rng(0).integers(5, size=(256, 256)).astype(np.float32)  # worth dividing
HANG_SECONDS = 30
OWN_SESSION = """
import os, shutil, tempfile, types
import onnxruntime

GRAPH = os.path.join(os.path.dirname(__file__), "model.onnx")

def make():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = {own}
    {make}

class TritonPythonModel:
    def initialize(self, args):
        self.session = make()
        self.session.run(None, dict(X=np.ones((256, 256), np.float32)))

    def execute(self, requests):
        [y] = self.session.run(None, dict(X=requests[0].inputs()[0].as_numpy()))
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", y)])]
"""
USUAL = "return onnxruntime.InferenceSession(GRAPH)"
WITH_OPTIONS = "return onnxruntime.InferenceSession(GRAPH, options)"
NEW_PROVIDERS = """session = onnxruntime.InferenceSession(GRAPH)
session.set_providers(["CPUExecutionProvider"])
return session"""
ONLY_ONCE = {
    "file-gone": """with tempfile.TemporaryDirectory() as folder:
    return onnxruntime.InferenceSession(shutil.copy(GRAPH, folder))""",
    "file-reused": """path = shutil.copy(GRAPH, GRAPH + ".copy")
session = onnxruntime.InferenceSession(path)
with open(path, "w") as file:
    file.write("another graph")
return session""",
    "bound": """session = onnxruntime.InferenceSession(GRAPH)
binding = session.io_binding()
def run(_, inputs):
    binding.bind_cpu_input("X", inputs["X"])
    binding.bind_output("Y")
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()
return types.SimpleNamespace(run=run)""",
}
EITHER_KIND = pytest.mark.parametrize("make", [None, USUAL], ids=["backend", "own"])
PRELOADS = ["", "initialize", "import"]


@pytest.fixture(autouse=True)
def eight_cores_and_no_chosen_threads(monkeypatch):
    monkeypatch.setattr(pool_plan, "usable_cores", lambda: 8)
    for name in list(os.environ):
        if name.endswith("_THREADS"):
            monkeypatch.delenv(name)


@pytest.fixture
def start(tmp_path, open_runtime):
    """Load "m", beside a model that differs only in having no pool, to count threads against."""

    def write(name, make, count, own):
        config = f"instance_group [{{ kind: KIND_CPU count: {count} }}]"
        if make is None:
            own = f'parameters {{ key: "intra_op_thread_count" value {{ string_value: "{own}" }} }}'
            write_onnx(tmp_path, name, SQUARE, config + own)
        else:
            write_onnx(tmp_path, name, SQUARE)
            source = OWN_SESSION.format(own=own, make=make.replace("\n", "\n    "))
            write_model(tmp_path, name, source, f'backend: "python" {config}')

    def start(make, count=1, own=0, **options):
        write("m", make, count, own)
        write("poolless", make and WITH_OPTIONS, count, 1)
        options = {name: value for name, value in options.items() if value}
        return open_runtime(tmp_path, model_options=options | {"PB_LOAD_TIMEOUT": HANG_SECONDS})

    return start


def status(runtime, name="m"):
    return runtime.status()["models"][name]


def check_answers(runtime):
    for _ in range(4):
        np.testing.assert_array_equal(
            runtime.infer("m", {"X": X}, timeout=HANG_SECONDS)["Y"], X @ X
        )


def kill(runtime, *kinds):
    before = status(runtime)
    killed = {pid for kind in kinds for pid in before[kind]}
    for pid in killed:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: killed.isdisjoint(status(runtime)["pids"]))
    wait_until(lambda: status(runtime)["instances"] == before["instances"])


def check_threads(runtime, expected):
    def tasks(name):
        return [len(os.listdir(f"/proc/{pid}/task")) for pid in status(runtime, name)["pids"]]

    wait_until(lambda: [n + expected - 1 for n in tasks("poolless")] == tasks("m"))


@EITHER_KIND
@pytest.mark.parametrize("preload", PRELOADS)
def test_answers_and_chosen_threads_are_right_after_any_kill(start, make, preload):
    runtime = start(make, 2, PB_PRELOAD=preload, PB_THREADS=3)
    for victims in ([], ["pids"], ["template_pids", "pids"]):
        kill(runtime, *victims)
        check_answers(runtime)
        check_threads(runtime, 3)


@EITHER_KIND
@pytest.mark.parametrize(("preload", "threads"), [("", 4), ("import", 4), ("initialize", 1)])
def test_instances_divide_the_cores_unless_they_share_a_session(start, make, preload, threads):
    runtime = start(make, 2, PB_PRELOAD=preload)
    check_threads(runtime, threads)
    check_answers(runtime)


@pytest.mark.parametrize("make", [None, WITH_OPTIONS], ids=["backend", "own"])
@pytest.mark.parametrize("own", [1, 3])
def test_a_fork_has_the_count_that_the_model_gave(start, make, own):
    runtime = start(make, own=own, PB_PRELOAD="initialize", PB_THREADS=2)
    check_threads(runtime, own)
    check_answers(runtime)


@pytest.mark.parametrize("preload", PRELOADS)
def test_a_session_keeps_its_count_when_its_providers_are_set(start, preload):
    runtime = start(NEW_PROVIDERS, PB_PRELOAD=preload, PB_THREADS=5)
    check_threads(runtime, 5)
    check_answers(runtime)


@pytest.mark.parametrize("make", ONLY_ONCE.values(), ids=ONLY_ONCE)
def test_a_session_that_cannot_be_made_again_serves_with_one_thread(start, make):
    runtime = start(make, PB_PRELOAD="initialize", PB_THREADS=3)
    check_threads(runtime, 1)
    check_answers(runtime)
