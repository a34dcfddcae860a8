"""A pool grows while requests wait and shrinks when idle, and no request notices."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from instances.probes import (
    ask,
    begin,
    events,
    kill,
    occupy,
    processes,
    release,
    status,
    write_probe,
)  # fmt: skip
from pb_runtime import InferenceError, Runtime
from support import is_running, wait_until

SLEEPY = {"MIN_INSTANCES": 0, "IDLE_SECONDS": 0.05}
ENSEMBLE = """
    platform: "ensemble"
    input { name: "IN" data_type: TYPE_STRING dims: 1 }
    output { name: "OUT" data_type: TYPE_STRING dims: 1 }
    ensemble_scheduling { step { model_name: "probe" model_version: -1
        input_map { key: "IN" value: "IN" } output_map { key: "OUT" value: "OUT" } } }
"""


@pytest.fixture(params=["off", "initialize"])
def preload(request):
    return request.param


def test_a_pool_grows_to_its_most_and_shrinks_to_its_least(tmp_path, open_runtime, preload):
    folder = write_probe(tmp_path, PRELOAD=preload, MAX_INSTANCES=3, IDLE_SECONDS=0.05)
    runtime = open_runtime(folder)
    assert status(runtime)["instances"] == 1
    pending = occupy(runtime, tmp_path, 3, "gate")
    pending += [begin(runtime, "os.getpid()") for _ in range(5)]
    assert status(runtime)["instances"] == 3
    assert len(set(release(tmp_path, "gate", pending))) == 3
    wait_until(lambda: len(status(runtime)["pids"]) == 1)
    assert events(tmp_path).count("finalize") == 2
    assert (status(runtime)["restarts"], ask(runtime, "1")) == (0, 1)


def test_a_model_sleeps_until_its_first_request_and_again_when_idle(
    tmp_path, open_runtime, preload
):
    runtime = open_runtime(write_probe(tmp_path, PRELOAD=preload, **SLEEPY))
    assert "initialize" not in events(tmp_path)
    for wakes in range(2):
        wait_until(lambda: not processes(runtime))
        model = status(runtime)
        assert (model["state"], model["instances"], model["wakes"]) == ("READY", 0, wakes)
        pid = ask(runtime)
    wait_until(lambda: not is_running(pid))


def test_bls_and_ensembles_wake_a_model(tmp_path, open_runtime):
    write_probe(tmp_path, **SLEEPY)
    write_probe(tmp_path, "caller", "def prepare(self): self.got = call('probe', '7')", **SLEEPY)
    (tmp_path / "both/1").mkdir(parents=True)
    (tmp_path / "both/config.pbtxt").write_text(ENSEMBLE)
    runtime = open_runtime(tmp_path)
    assert ask(runtime, "self.got", "caller") == 7
    wait_until(lambda: not processes(runtime))
    assert status(runtime, "both")["state"] == "READY"
    assert ask(runtime, "8", "both") == 8


def test_a_model_that_calls_itself_gets_another_instance(tmp_path, open_runtime):
    runtime = open_runtime(write_probe(tmp_path, MAX_INSTANCES=2))
    assert ask(runtime, "call('probe', 'os.getpid()') != os.getpid()")
    with pytest.raises(InferenceError, match=r"(?i)deadlock"):
        ask(runtime, """call('probe', "call('probe', '1')")""")


def test_no_request_fails_while_a_model_dozes_off_and_wakes(tmp_path, open_runtime):
    folder = write_probe(tmp_path, PRELOAD="initialize", MAX_INSTANCES=3, **SLEEPY)
    runtime = open_runtime(folder)

    def burst(number):
        return ask(runtime, f"time.sleep(0.02) or {number}")

    with ThreadPoolExecutor(6) as clients:
        for _ in range(3):
            assert list(clients.map(burst, range(24))) == list(range(24))
            wait_until(lambda: not status(runtime)["instances"])  # its processes are still ending


def test_a_sequence_keeps_its_instance(tmp_path, open_runtime):
    batching = "sequence_batching { max_sequence_idle_microseconds: 100000000 }"
    write_probe(tmp_path, more=batching, MAX_INSTANCES=2, **SLEEPY)
    write_probe(tmp_path, "clock", **SLEEPY)
    runtime = open_runtime(tmp_path)
    pids = {n: ask(runtime, sequence_id=n, sequence_start=True) for n in (1, 2)}
    assert pids[1] != pids[2]  # each instance has one slot
    assert ask(runtime, sequence_id=1, sequence_end=True) == pids[1]
    wait_until(lambda: status(runtime)["pids"] == [pids[2]])
    ask(runtime, name="clock")
    wait_until(lambda: not processes(runtime, "clock"))
    assert ask(runtime, sequence_id=2, sequence_end=True) == pids[2]
    wait_until(lambda: not processes(runtime))


def test_an_open_stream_keeps_its_instance(tmp_path, open_runtime):
    body = """
        def execute(self, requests):
            def finish(sender):
                hold("gate")
                sender.send(reply(2), pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

            sender = requests[0].get_response_sender()
            __import__("threading").Thread(target=finish, args=[sender]).start()
    """
    write_probe(tmp_path, body=body, more="model_transaction_policy { decoupled: true }", **SLEEPY)
    write_probe(tmp_path, "clock", **SLEEPY)
    runtime = open_runtime(tmp_path)
    pending = occupy(runtime, tmp_path, 1, "gate")
    ask(runtime, name="clock")
    wait_until(lambda: not processes(runtime, "clock"))
    assert release(tmp_path, "gate", pending) == [2]
    wait_until(lambda: not processes(runtime))


def test_a_model_that_cannot_wake_says_why_and_recovers(tmp_path, open_runtime, preload):
    body = "def prepare(self): assert (FOLDER.parent / 'mended').exists(), 'no weights'"
    runtime = open_runtime(write_probe(tmp_path, body=body, PRELOAD=preload, MIN_INSTANCES=0))
    with pytest.raises(InferenceError, match=r"(?s)cannot start.*no weights"):
        ask(runtime)
    (tmp_path / "mended").touch()
    wait_until(lambda: status(runtime)["state"] == "READY")
    assert ask(runtime, "1") == 1


def test_an_instance_that_cannot_join_costs_no_request(tmp_path, open_runtime):
    body = """
        def prepare(self):
            assert self.args["model_instance_name"] == "probe_0_0", note("refused")
    """
    runtime = open_runtime(write_probe(tmp_path, body=body, MAX_INSTANCES=2, IDLE_SECONDS=0.05))
    pending = [*occupy(runtime, tmp_path, 1, "gate"), begin(runtime, "os.getpid()")]
    wait_until(lambda: "refused" in events(tmp_path))
    assert status(runtime)["state"] == "READY"
    (pid,) = set(release(tmp_path, "gate", pending))
    with pytest.raises(InferenceError, match=r"(?i)deadlock"):
        ask(runtime, "call('probe', '1')")
    wait_until(lambda: len(runtime._engine._catalog.find("probe", 1).pool.all()) == 1)
    assert ask(runtime) == pid


def test_an_instance_that_hangs_as_it_joins_keeps_no_idle_one(tmp_path, open_runtime):
    body = "def prepare(self): self.args['model_instance_name'] == 'probe_0_2' and hold('never')"
    runtime = open_runtime(write_probe(tmp_path, body=body, MAX_INSTANCES=3, IDLE_SECONDS=0.05))
    pending = [*occupy(runtime, tmp_path, 2, "gate"), begin(runtime, "1")]
    wait_until(lambda: "at never" in events(tmp_path))
    release(tmp_path, "gate", pending)
    wait_until(lambda: status(runtime)["instances"] == 1)


def test_a_kill_while_a_model_wakes_is_retried(tmp_path, open_runtime):
    body = "def prepare(self): hold('gate')"
    runtime = open_runtime(write_probe(tmp_path, body=body, MIN_INSTANCES=0))
    answer = begin(runtime, "1")
    wait_until(lambda: "at gate" in events(tmp_path))
    assert status(runtime)["state"] == "READY"
    kill(*processes(runtime))
    with pytest.raises(InferenceError, match="SIGKILL"):
        answer()
    (tmp_path / "gate").touch()
    wait_until(lambda: status(runtime)["instances"])
    assert ask(runtime, "1") == 1


def test_closing_while_a_model_wakes_ends_the_request_and_the_processes(tmp_path, preload):
    body = "def prepare(self): hold('never')"
    with Runtime(write_probe(tmp_path, body=body, PRELOAD=preload, MIN_INSTANCES=0)) as runtime:
        answer = begin(runtime, "1")
        wait_until(lambda: "at never" in events(tmp_path))
        pids = processes(runtime)
        runtime.close(timeout=1)
        with pytest.raises(InferenceError, match=r"stopped|closed"):
            answer()
    assert not any(map(is_running, pids))


@pytest.mark.parametrize(
    ("config", "given", "expected"),
    [
        ({}, None, None),
        ({"count": 2}, None, "share"),
        ({"MAX_INSTANCES": 2}, None, "share"),
        ({"count": 2}, "5", "5"),
        ({"THREADS": 3}, "5", "3"),
    ],
)
def test_instances_divide_the_cores_unless_the_user_has_chosen(
    tmp_path, open_runtime, monkeypatch, preload, config, given, expected
):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    if given:
        monkeypatch.setenv("OMP_NUM_THREADS", given)
    runtime = open_runtime(write_probe(tmp_path, PRELOAD=preload, **config))
    found = ask(runtime, "os.environ.get('OMP_NUM_THREADS')")
    if expected == "share":
        assert 1 <= int(found) <= max(len(os.sched_getaffinity(0)) // 2, 1)
    else:
        assert found == expected


@pytest.mark.parametrize(
    ("parameters", "phrase"),
    [
        ({"MIN_INSTANCES": 3, "MAX_INSTANCES": 2}, "more than PB_MAX_INSTANCES"),
        ({"MIN_INSTANCES": -1}, "PB_MIN_INSTANCES must be"),
        ({"MAX_INSTANCES": 0}, "PB_MAX_INSTANCES must be"),
        ({"IDLE_SECONDS": "soon"}, "PB_IDLE_SECONDS must be"),
        ({"THREADS": 1.5}, "PB_THREADS must be"),
        ({"PRELOAD": "yes"}, 'PB_PRELOAD must be "initialize", "import" or "off"'),
    ],
)
def test_a_wrong_parameter_is_named(tmp_path, parameters, phrase):
    with pytest.raises(InferenceError, match=phrase):
        Runtime(write_probe(tmp_path, **parameters))


def test_model_options_are_defaults_that_a_config_overrides(tmp_path, open_runtime):
    write_probe(tmp_path)
    write_probe(tmp_path, "own", MIN_INSTANCES=1, PRELOAD="off")
    runtime = open_runtime(tmp_path, model_options={"PB_MIN_INSTANCES": 0, "PB_PRELOAD": "import"})
    assert (len(processes(runtime)), len(processes(runtime, "own"))) == (0, 1)
    assert ask(runtime, "os.getppid()") in status(runtime)["template_pids"]
    for options in ({"PB_PRELOADS": "import"}, {"PB_THREADS": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            Runtime(tmp_path, model_options=options)
