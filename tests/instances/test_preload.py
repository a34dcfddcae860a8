"""With PB_PRELOAD, every instance is a fork of one template, and is a stub like any other."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from instances.probes import (
    ask,
    begin,
    events,
    kill,
    memory,
    occupy,
    processes,
    release,
    status,
    weighing,
    write_probe,
)  # fmt: skip
from pb_runtime import InferenceError, Runtime, StubCrashed
from support import is_running, wait_until

MODES = ["initialize", "import"]


def from_each(runtime, root, expression, count=3):
    pending = [begin(runtime, f"hold('each') or {expression}") for _ in range(count)]
    wait_until(lambda: events(root).count("at each") == count)
    return release(root, "each", pending)


@pytest.mark.parametrize(
    ("mode", "imports", "initializes", "forks"),
    [("initialize", 1, 1, 3), ("import", 1, 3, 3), ("off", 3, 3, 0)],
)
def test_which_hooks_run_how_often(tmp_path, mode, imports, initializes, forks):
    with Runtime(write_probe(tmp_path, count=3, PRELOAD=mode)) as runtime:
        pids = processes(runtime)
        assert len(pids) == 3 + bool(forks)
    counts = map(events(tmp_path).count, ["import", "initialize", "after_fork", "finalize"])
    assert list(counts) == [imports, initializes, forks, 3]
    assert not any(map(is_running, pids))


@pytest.mark.parametrize("mode", MODES)
def test_each_fork_has_its_own_name_and_random_numbers(tmp_path, open_runtime, mode):
    body = "import random; np.random.seed(1); random.seed(1)"
    runtime = open_runtime(write_probe(tmp_path, body=body, count=3, PRELOAD=mode))
    expression = "[self.own_args['model_instance_name'], np.random.rand(), self.random.random()]"
    names, *numbers = map(set, zip(*from_each(runtime, tmp_path, expression), strict=True))
    assert names == {"probe_0_0", "probe_0_1", "probe_0_2"}
    assert list(map(len, numbers)) == [3, 3]


@pytest.mark.parametrize("mode", MODES)
def test_initialize_draws_what_the_file_has_seeded(tmp_path, open_runtime, mode):
    body = """
        import random; np.random.seed(1); random.seed(1)
        def prepare(self): self.drawn = [np.random.rand(), self.random.random()]
    """
    write_probe(tmp_path, "plain", body)
    write_probe(tmp_path, body=body, count=3, PRELOAD=mode)
    runtime = open_runtime(tmp_path)
    assert from_each(runtime, tmp_path, "self.drawn") == [ask(runtime, "self.drawn", "plain")] * 3


def test_pipes_that_the_forks_would_share_get_a_warning(tmp_path, open_runtime, caplog):
    bodies = {
        "piped": "def prepare(self): self.queue = __import__('multiprocessing').Queue()",
        "awaiting": "async def execute(self, requests): pass",
    }
    for name, body in bodies.items():
        write_probe(tmp_path, name, f"{body}\ndel Probe.after_fork", count=2, PRELOAD="initialize")
    open_runtime(tmp_path)
    wait_until(lambda: re.search(r"'piped' has pipes or sockets open \(\d\)", caplog.text))
    assert "'awaiting' has" not in caplog.text


def test_close_does_not_wait_for_a_template_that_is_stuck(tmp_path, monkeypatch):
    monkeypatch.setattr("pb_runtime.host.template._FORK_SECONDS", 1000)
    with Runtime(write_probe(tmp_path, PRELOAD="initialize")) as runtime:
        fork, template = processes(runtime)
        os.kill(template, signal.SIGSTOP)
        kill(fork)
        wait_until(lambda: status(runtime)["restarts"])
        runtime.close(timeout=1)
    assert not is_running(template)


def test_forks_share_the_weights_and_keep_their_writes_to_themselves(tmp_path, open_runtime):
    runtime = open_runtime(write_probe(tmp_path, body=weighing(200), count=4, PRELOAD="initialize"))
    expression = "np.add.at(self.weights, 0, 1) or int(self.weights.sum())"
    assert from_each(runtime, tmp_path, expression, 4) == [(200 << 20) + 1] * 4
    assert 200 << 20 < memory(runtime) < 320 << 20


@pytest.mark.parametrize(
    ("expression", "phrase"),
    [
        ("os.kill(os.getpid(), 9)", "was killed by SIGKILL in execute"),
        ("os._exit(7)", "exited with code 7"),
        ("__import__('ctypes').string_at(0)", "SIGSEGV in execute.*Last frame"),
    ],
)
def test_a_forks_crash_is_explained_and_costs_no_load(tmp_path, open_runtime, expression, phrase):
    runtime = open_runtime(write_probe(tmp_path, PRELOAD="initialize"))
    first = ask(runtime)
    with pytest.raises(StubCrashed, match=phrase):
        ask(runtime, expression)
    assert ask(runtime) != first
    assert events(tmp_path) == ["import", "initialize", "after_fork", "after_fork"]
    assert status(runtime)["restarts"] == 1
    wait_until(lambda: not Path(f"/proc/{first}").exists())  # it leaves no zombie


def test_a_fork_that_overruns_is_ended_with_its_stack(tmp_path, open_runtime):
    runtime = open_runtime(write_probe(tmp_path, PRELOAD="initialize", EXECUTE_TIMEOUT=0.3))
    with pytest.raises(StubCrashed, match="in hold"):
        ask(runtime, "hold('never')")
    assert ask(runtime, "1") == 1


def test_a_fork_that_outgrows_its_limit_is_replaced_by_a_fork(tmp_path, open_runtime):
    runtime = open_runtime(write_probe(tmp_path, PRELOAD="initialize", MAX_RSS_MB=100))
    first = ask(runtime, "setattr(self, 'leak', np.ones(150 << 20, np.uint8)) or os.getpid()")
    wait_until(lambda: ask(runtime) != first)
    assert ask(runtime, "hasattr(self, 'leak')") is False
    assert events(tmp_path).count("initialize") == 1


@pytest.mark.parametrize("mode", MODES)
def test_forks_outlive_their_template_and_are_replaced_by_its_successors(
    tmp_path, open_runtime, mode
):
    runtime = open_runtime(write_probe(tmp_path, PRELOAD=mode))
    fork, template = processes(runtime)
    pending = occupy(runtime, tmp_path, 1, "gate")
    kill(template)
    assert release(tmp_path, "gate", pending) == [fork]
    assert status(runtime)["state"] == "READY"
    kill(fork)
    assert ask(runtime, "os.getppid()") == status(runtime)["template_pids"][0] != template
    assert events(tmp_path).count("import") == 2


def test_a_template_that_cannot_restart_is_named_once_its_forks_are_gone(tmp_path, open_runtime):
    body = "def prepare(self): assert not (FOLDER.parent / 'broken').exists(), 'no weights'"
    runtime = open_runtime(write_probe(tmp_path, body=body, PRELOAD="initialize"))
    fork, template = processes(runtime)
    (tmp_path / "broken").touch()
    kill(template)
    assert ask(runtime) == fork
    kill(fork)
    with pytest.raises(InferenceError, match="no weights"):
        ask(runtime)
    (tmp_path / "broken").unlink()
    wait_until(lambda: status(runtime)["state"] == "READY")
    assert ask(runtime, "1") == 1


def test_a_forks_children_end_with_it_and_the_templates_stay(tmp_path, open_runtime):
    body = """
        from subprocess import Popen
        def prepare(self): self.helper = self.Popen(["sleep", "100"])
    """
    runtime = open_runtime(write_probe(tmp_path, body=body, PRELOAD="initialize"))
    shared, own = ask(runtime, "[self.helper.pid, self.Popen(['sleep', '100']).pid]")
    kill(ask(runtime))
    wait_until(lambda: not is_running(own))
    assert ask(runtime, "self.helper.pid") == shared and is_running(shared)
    runtime.close()
    wait_until(lambda: not is_running(shared))


def test_a_killed_host_takes_the_template_and_the_forks_along(tmp_path):
    program = """if True:
        import json, sys, time, pb_runtime
        runtime = pb_runtime.Runtime(sys.argv[1])
        print(json.dumps(runtime.status()["models"]["probe"]), flush=True)
        time.sleep(100)
    """
    command = [sys.executable, "-c", program, write_probe(tmp_path, count=2, PRELOAD="initialize")]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as host:
        model = json.loads(host.stdout.readline())
        host.kill()
    wait_until(lambda: not any(map(is_running, model["pids"] + model["template_pids"])))


@pytest.mark.parametrize("hook", ["prepare(self)", "after_fork(self, args)"])
def test_a_hook_that_raises_fails_the_load_and_leaves_no_process(tmp_path, hook):
    body = f"def {hook}: note(os.getpid()); note(os.getppid()); raise ValueError('no database')"
    with pytest.raises(InferenceError, match="no database"):
        Runtime(write_probe(tmp_path, body=body, count=2, PRELOAD="initialize"))
    pids = {int(event) for event in events(tmp_path) if event.isdecimal()} - {os.getpid()}
    assert pids and not any(map(is_running, pids))


def test_an_async_model_keeps_its_loop_and_its_tasks(tmp_path, open_runtime):
    body = """
        import asyncio

        async def initialize(self, args):
            self.questions, self.answers = self.asyncio.Queue(), self.asyncio.Queue()
            self.task = self.asyncio.create_task(self.work())

        async def work(self):
            while True:
                request = await self.questions.get()
                self.answers.put_nowait(await self.asyncio.to_thread(self.answer, request))

        async def execute(self, requests):
            self.questions.put_nowait(*requests)
            return [await self.answers.get()]
    """
    runtime = open_runtime(write_probe(tmp_path, body=body, count=3, PRELOAD="initialize"))
    assert sorted(from_each(runtime, tmp_path, "os.getpid()")) == sorted(status(runtime)["pids"])


def test_what_initialize_got_by_bls_stays_whole_and_forks_call_for_themselves(
    tmp_path, open_runtime
):
    large = """
        def answer(self, request):
            mark = int(request.inputs()[0].as_numpy()[0])
            return pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.full(1 << 20, mark))])
    """
    (write_probe(tmp_path, "large", large) / "config.pbtxt").unlink()
    body = """
        def get(self, mark):
            given = pb_utils.Tensor("IN", np.array([mark], object))
            request = pb_utils.InferenceRequest(
                model_name="large", inputs=[given], requested_output_names=[]
            )
            return request.exec().output_tensors()[0]

        def prepare(self):
            self.tensor = self.get("5")
            self.array = self.get("6").as_numpy(copy=False)
    """
    write_probe(tmp_path, body=body, PRELOAD="initialize")
    runtime = open_runtime(tmp_path)
    kill(status(runtime)["template_pids"][0])
    for _ in range(5):  # so that the template's blocks are used again
        assert ask(runtime, "self.get('9').as_numpy().mean()") == 9
    assert ask(runtime, "[self.tensor.as_numpy().mean(), self.array.mean()]") == [5, 6]


def test_forks_count_in_the_metrics_that_initialize_made(tmp_path, open_runtime):
    body = """
        def prepare(self):
            kind = pb_utils.MetricFamily.COUNTER
            self.family = pb_utils.MetricFamily(name="seen", description="Seen", kind=kind)
            self.seen = self.family.Metric(labels={"a": "b"})
    """
    runtime = open_runtime(write_probe(tmp_path, body=body, count=3, PRELOAD="initialize"))
    from_each(runtime, tmp_path, "self.seen.increment(1)")
    for pid in processes(runtime)[::-1]:
        kill(pid)
    assert ask(runtime, "self.seen.increment(1) or self.seen.value()") == 4


def test_a_temporary_folder_of_initialize_outlives_each_fork(tmp_path, open_runtime):
    body = """
        import atexit, shutil, tempfile

        def prepare(self):
            self.folder, self.other = self.tempfile.TemporaryDirectory(), self.tempfile.mkdtemp()
            self.atexit.register(self.shutil.rmtree, self.other)
    """
    options = {"PRELOAD": "initialize", "MAX_INSTANCES": 2, "IDLE_SECONDS": 0.1}
    runtime = open_runtime(write_probe(tmp_path, body=body, **options))
    release(tmp_path, "gate", occupy(runtime, tmp_path, 2, "gate"))
    wait_until(lambda: len(status(runtime)["pids"]) == 1)
    folders = ask(runtime, "[self.folder.name, self.other]")
    assert all(map(os.path.isdir, folders))
    runtime.close()
    assert not any(map(os.path.isdir, folders))


def test_threads_that_no_fork_will_have_are_named(tmp_path, open_runtime, caplog):
    body = """
        from threading import Thread
        def prepare(self): self.Thread(target=time.sleep, args=[99], name="refresher").start()
    """
    open_runtime(write_probe(tmp_path, body=body, PRELOAD="initialize"))
    wait_until(lambda: "forks: refresher. Start them in after_fork" in caplog.text)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_template_that_has_started_cuda_is_refused(tmp_path, open_runtime):
    library = """
        int started;
        int cuInit(unsigned flags) { started = 1; return 0; }
        int cuDeviceGetCount(int *count) { *count = 1; return started ? 0 : 3; }
    """
    compiler = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", "cuda.so"]
    subprocess.run(compiler, input=library, text=True, check=True, cwd=tmp_path)
    body = """
        cuda = __import__("ctypes").CDLL(str(FOLDER.parent / "cuda.so"))
        def prepare(self): self.cuda.cuInit(0)
    """
    with pytest.raises(InferenceError, match=r'started CUDA.*set PB_PRELOAD to "import"'):
        Runtime(write_probe(tmp_path, body=body, PRELOAD="initialize"))
    assert ask(open_runtime(write_probe(tmp_path, body=body, PRELOAD="import")), "1") == 1


def test_auto_complete_config_leaves_nothing_in_the_template(tmp_path, open_runtime):
    body = """
        @staticmethod
        def auto_complete_config(config):
            globals()["TOUCHED"] = True
            return config
    """
    runtime = open_runtime(write_probe(tmp_path, body=body, PRELOAD="initialize"))
    assert ask(runtime, "'TOUCHED' in globals()") is False


def test_in_process_there_is_no_fork_and_the_hooks_are_the_same(tmp_path, open_runtime):
    runtime = open_runtime(write_probe(tmp_path, PRELOAD="initialize"), in_process=True)
    assert ask(runtime) == os.getpid()
    assert events(tmp_path) == ["import", "initialize", "after_fork"]


def test_smoke_says_what_preloading_would_save_and_wakes_a_sleeper(tmp_path):
    quiet = "\ndef answer(self, request): return reply(1)"
    write_probe(tmp_path, "heavy", weighing(100) + quiet, MIN_INSTANCES=0)
    write_probe(tmp_path, "light", quiet)
    write_probe(tmp_path, "preloaded", weighing(100) + quiet, PRELOAD="initialize")
    command = [sys.executable, "-m", "pb_runtime", "smoke", tmp_path]
    printed = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    heavy, rest = printed.split("PASS light")
    assert "DEBUG" not in printed
    assert re.search(r'PB_PRELOAD "initialize" would save up to 1\d\d MB for each further', heavy)
    assert "would save" not in rest
