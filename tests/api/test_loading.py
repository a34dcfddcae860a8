"""Loading side by side, reloading under traffic, unloading, and warming up."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from api.puppets import (
    ADDER,
    COUNTER,
    DECOUPLED,
    PATIENCE,
    busy,
    fails,
    orders,
    write_ensemble,
    x,
)
from support import IMPORTS, is_running, wait_until, write_model

SEQUENCES = "max_batch_size: 4 sequence_batching { max_sequence_idle_microseconds: 60000000 }"
WARMUP = """
model_warmup {{ name: "sample" count: 2 inputs {{ key: "X" value {{
    data_type: TYPE_INT32 dims: 1 {data} }} }} }}
"""
ZEROS = WARMUP.format(data="zero_data: true")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("loading")


@pytest.fixture(scope="module")
def runtime(root, open_module_runtime):
    write_model(root, "adder", ADDER)
    write_model(root, "caller", ADDER)
    write_ensemble(root, "pipeline", [("adder", "X", "Y")])
    return open_module_runtime(root)


def status(runtime, model):
    return runtime.status()["models"][model]


def test_models_and_their_instances_load_side_by_side(tmp_path, open_runtime):
    meeting = tmp_path / ".meeting"
    meeting.mkdir()
    waits_for_all = f"""
    def initialize(self, args):
        Path({str(meeting)!r}, args["model_instance_name"]).touch()
        pause_until(lambda: len(os.listdir({str(meeting)!r})) == 3)
    """
    write_model(tmp_path, "one", ADDER + waits_for_all)
    write_model(
        tmp_path, "two", ADDER + waits_for_all, "instance_group { count: 2 kind: KIND_CPU }"
    )
    models = open_runtime(tmp_path).status()["models"]
    assert [len(models[name]["pids"]) for name in ("one", "two")] == [1, 2]


def test_a_reload_under_traffic_fails_no_request(runtime):
    stop = threading.Event()

    def traffic(model, parameters):
        while not stop.is_set():
            assert runtime.infer(model, x(1), parameters=parameters, timeout=PATIENCE)["Y"] > 1

    (old,) = status(runtime, "adder")["pids"]
    routes = [("adder", {}), ("pipeline", {}), ("caller", orders(caller={"call": "adder"}))]
    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(traffic, *route) for route in routes]
        try:
            runtime.load("adder")
            runtime.load("pipeline")
            wait_until(lambda: not is_running(old))
        finally:
            stop.set()
    assert [client.exception() for client in clients] == [None] * 3


def test_a_replaced_model_finishes_what_it_has_queued(runtime, tmp_path):
    (old,) = status(runtime, "adder")["pids"]
    with busy(runtime, "adder", tmp_path):
        queued = runtime.stream("adder", x(1))
        runtime.load("adder")
        assert runtime.infer("adder", x(1)).parameters["pid"] != old
    assert next(queued).parameters["pid"] == old


def test_a_sequence_stays_with_its_model_across_a_reload_until_it_restarts(runtime, root):
    def step(sequence_id, **flags):
        return runtime.infer("chat", x([1]), sequence_id=sequence_id, **flags).parameters["pid"]

    write_model(root, "chat", ADDER, SEQUENCES)
    runtime.load("chat")
    old = step(1, sequence_start=True)
    step(2, sequence_start=True)
    runtime.load("chat")
    new = step(2, sequence_start=True)
    assert new != old
    assert [step(2), step(1), step(1, sequence_end=True)] == [new, old, old]
    wait_until(lambda: not is_running(old))


def test_a_failed_reload_leaves_the_old_model_serving(runtime, root):
    before = status(runtime, "caller")
    write_model(
        root, "caller", ADDER + "\n    def initialize(self, args): raise OSError('no disk')"
    )
    with fails("no disk"):
        runtime.load("caller")
    assert status(runtime, "caller") == before
    assert [runtime.infer("caller", x(1)).parameters["pid"]] == before["pids"]


def test_a_failed_reload_leaves_the_old_ensemble_serving(runtime, root):
    before = runtime.status()["models"]
    write_ensemble(root, "pipeline", [("ghost", "X", "Y")])
    with fails("not available or ambiguous: ghost"):
        runtime.load("pipeline")
    assert runtime.status()["models"] == before
    assert runtime.infer("pipeline", x(1))["Y"].tolist() == [2]


def test_loading_an_unknown_name_leaves_no_trace(runtime):
    with fails("failed to poll from model repository", "NOT_FOUND"):
        runtime.load("typo")
    assert "typo" not in runtime.status()["models"]


def test_unload_lets_a_stream_finish_and_refuses_new_requests(runtime, root):
    write_model(root, "counter", COUNTER, DECOUPLED)
    runtime.load("counter")
    (pid,) = status(runtime, "counter")["pids"]
    stream = runtime.stream("counter", x(2000, 1))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(runtime.unload, "counter")
        wait_until(lambda: status(runtime, "counter")["state"] == "UNAVAILABLE")
        with fails("has no available versions", "NOT_FOUND"):
            runtime.stream("counter", x(1, 1))
        assert len(list(stream)) == 2000
    assert not is_running(pid)


def test_an_ensemble_is_not_ready_without_its_steps(runtime, root):
    asks = """
    class TritonPythonModel:
        def execute(self, requests):
            ready = np.array([pb_utils.is_model_ready("around")])
            return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", ready)])]
    """
    write_model(root, "asks", asks)
    write_ensemble(root, "around", [("adder", "X", "Y")])
    runtime.load("asks")
    runtime.load("around")
    for expected, change in [(False, runtime.unload), (True, runtime.load)]:
        change("adder")
        assert runtime.infer("asks", x(0))["Y"].tolist() == [expected]
        assert (status(runtime, "around")["state"] == "READY") is expected


def test_each_ignored_field_gets_one_warning(runtime, root, caplog):
    cache = "response_cache { enable: true }\n"
    write_model(root, "cached", ADDER, cache + "instance_group { count: 2 kind: KIND_CPU }")
    write_ensemble(root, "cached_chain", [("cached", "X", "Y")], extra=cache)
    runtime.load("cached_chain")
    assert caplog.messages == [
        f"model '{name}': the config field response_cache has no effect here"
        for name in ("cached", "cached_chain")
    ]


def test_warm_up_runs_again_after_a_restart(runtime, root):
    folder = write_model(root, "warm", ADDER, WARMUP.format(data='input_data_file: "x"'))
    (folder / "warmup").mkdir()
    (folder / "warmup/x").write_bytes(np.int32(5).tobytes())
    runtime.load("warm")
    assert runtime.infer("warm", x(1)).parameters["turn"] == 2
    with fails("warm"):
        runtime.infer("warm", x(1), parameters=orders(warm={"crash": 1}))
    assert runtime.infer("warm", x(1)).parameters["turn"] == 2


def test_a_failed_warm_up_fails_the_load(runtime, root):
    write_model(root, "cold", ADDER + "\n    def obey(self, request): raise OSError('icy')", ZEROS)
    with fails("failed to run warmup sample 'sample'"):
        runtime.load("cold")


def test_warm_up_follows_a_rescheduled_request_to_its_end(runtime, root):
    every_third = """
    class TritonPythonModel:
        passes = 0

        def execute(self, requests):
            self.passes += 1
            if self.passes % 3:
                requests[0].set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
                return [None]
            return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.array([self.passes]))])]
    """
    write_model(
        root, "steps", every_third, ZEROS + "sequence_batching { iterative_sequence: true }"
    )
    runtime.load("steps")
    assert runtime.infer("steps", x(0))["Y"].tolist() == [9]


def test_random_warm_up_data_has_its_shape_and_is_not_constant(runtime, root):
    checks = """
    def obey(self, request):
        values = request.inputs()[0].as_numpy()
        assert request.request_id() or (values.shape == (64,) and len(set(values)) > 1)
        return super().obey(request)
    """
    config = WARMUP.format(data="random_data: true").replace("dims: 1", "dims: 64")
    write_model(root, "noisy", ADDER + checks, config)
    runtime.load("noisy")
    assert runtime.infer("noisy", x(1), request_id="real").parameters["turn"] == 2


def test_a_model_can_load_one_from_bytes_and_unload_an_ensemble_with_its_steps(runtime, root):
    manager = f"""
    class TritonPythonModel:
        def execute(self, requests):
            if requests[0].request_id() == "load":
                files = {{"file:3/model.py": {(IMPORTS + ADDER).encode()!r}}}
                pb_utils.load_model("guest", '{{"backend": "python"}}', files)
            else:
                pb_utils.unload_model("host", unload_dependents=True)
            return [pb_utils.InferenceResponse([])]
    """
    write_model(root, "manager", manager)
    write_ensemble(root, "host", [("guest", "X", "Y")])
    runtime.load("manager")
    runtime.infer("manager", x(0), request_id="load")
    runtime.load("host")
    assert status(runtime, "guest")["versions"] == [3]
    assert runtime.infer("host", x(1))["Y"].tolist() == [2]
    runtime.infer("manager", x(0), request_id="unload")
    assert [status(runtime, name)["reason"] for name in ("host", "guest")] == ["unloaded"] * 2


def test_a_failed_load_names_a_git_lfs_pointer_that_the_model_may_have_opened(runtime, root):
    loads = "\n    def initialize(self, args): np.load(pb_utils.get_model_dir() + '/w.npy')"
    weights = write_model(root, "cloned", ADDER + loads) / "1/w.npy"
    weights.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n")
    with fails(f"{weights}: it is a Git LFS pointer"):
        runtime.load("cloned")


def test_a_folder_whose_config_lies_in_a_version_gets_one_warning(tmp_path, open_runtime, caplog):
    write_model(tmp_path, "adder", ADDER)
    (tmp_path / "lost/1").mkdir(parents=True)
    (tmp_path / "lost/1/config.pbtxt").write_text('platform: "ensemble"')
    open_runtime(tmp_path).load("adder")
    (warning,) = wait_until(lambda: caplog.messages)
    assert warning.startswith(f"{tmp_path}/lost/1/config.pbtxt is not read in a version folder")
