"""PB_REQUIREMENTS, with the real uv and a package index on loopback. Nothing else is asked."""

import hashlib
import logging
import os
import signal
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distribution
from pathlib import Path

import pytest

from pb_runtime import Runtime
from pb_runtime.errors import DeadlineExceeded, InferenceError
from serving import Server
from support import is_running, wait_until, write_model

MODEL = """
    import importlib.util, sys
    import greeting

    def execute(requests):
        facts = [greeting.VERSION, sys.prefix, str(importlib.util.find_spec("pytest"))]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("FACTS", np.array(facts, object))])]
"""
NUMPY = distribution("numpy")


def option(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'


def write(root, requirements, name="m", file="requirements.txt", more=""):
    folder = write_model(root, name, MODEL, option("PB_REQUIREMENTS", file) + more)
    (folder / "requirements.txt").write_text(requirements)
    return folder


def write_wheel(folder, name, version, files):
    info = f"{name}-{version}.dist-info"
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for member, content in files.items():
            wheel.writestr(member, content)
    return path


def write_greeting(folder, version, says=None):
    source = f"VERSION = {says or version!r}"
    return write_wheel(folder, "greeting", version, {"greeting.py": source})


def facts(runtime, name="m"):
    return [fact.decode() for fact in runtime.infer(name, {})["FACTS"]]


def version_in(path):
    with Runtime(path) as runtime:
        return facts(runtime)[0]


def failure_of(path, kind=InferenceError):
    with pytest.raises(kind) as caught:
        Runtime(path)
    return str(caught.value)


def uv_started_by(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    [child] = [int(child) for each in lists for child in each.read_text().split()]
    return child


class Index(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), partial(Handler, directory=folder))
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.asked = []
        self.may_answer = threading.Event()
        self.may_answer.set()

    @contextmanager
    def stalled(self):
        """Gives a function that returns once a build is stuck here."""
        self.asked.clear()
        self.may_answer.clear()
        try:
            yield lambda: wait_until(lambda: self.asked, 60)
        finally:
            self.may_answer.set()

    def handle_error(self, *_):
        """A client that was killed is no news."""


class Handler(SimpleHTTPRequestHandler):
    def send_head(self):
        self.server.asked.append(self.path)
        self.server.may_answer.wait()
        return super().send_head()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """Two releases of a package, and the NumPy that is installed here, packed again."""
    root = tmp_path_factory.mktemp("index")
    files = [file for file in NUMPY.files if file.parts[0] in ("numpy", "numpy.libs")]
    needed = [file for file in files if not {"tests", "__pycache__"} & set(file.parts)]
    content = {str(file): file.read_binary() for file in needed}
    write_wheel(root / "numpy", "numpy", NUMPY.version, content)
    for version in ("1.0", "2.0"):
        write_greeting(root / "greeting", version)
    return root


@pytest.fixture(scope="module")
def running_index(wheels):
    with Index(wheels) as index:
        threading.Thread(target=index.serve_forever, daemon=True).start()
        yield index
        index.shutdown()


@pytest.fixture(autouse=True)
def index(running_index, monkeypatch):
    for name in [name for name in os.environ if name.startswith("UV_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("UV_DEFAULT_INDEX", running_index.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    running_index.asked.clear()
    return running_index


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    return tmp_path / ".cache/pb-runtime/environments"


def folders(cache):
    return [each for each in cache.glob("*") if each.is_dir()]


def test_each_model_gets_its_own_packages_and_none_of_the_hosts(tmp_path, cache, caplog):
    caplog.set_level(logging.INFO, "pb_runtime")
    write(tmp_path, "greeting==1.0", "old")
    write(tmp_path, "greeting", "new", file="$$TRITON_MODEL_DIRECTORY/requirements.txt")
    with Runtime(tmp_path) as runtime:
        old, new = facts(runtime, "old"), facts(runtime, "new")
    assert (old[0], new[0], old[2]) == ("1.0", "2.0", "None")
    assert {Path(old[1]), Path(new[1])} == set(folders(cache))
    assert "uv: + greeting==1.0" in caplog.text


def test_a_copy_starts_without_the_index_or_uv(tmp_path, index, cache, monkeypatch):
    assert version_in(write(tmp_path / "a", "greeting==1.0\n")) == "1.0"
    index.asked.clear()
    monkeypatch.setitem(sys.modules, "uv", None)
    assert version_in(write(tmp_path / "b", "# pinned\r\ngreeting==1.0  # why\r\n")) == "1.0"
    assert (index.asked, len(folders(cache))) == ([], 1)


def test_a_reload_follows_an_included_file_and_survives_a_bad_one(tmp_path):
    included = write(tmp_path / "models", "-r ../../shared.txt").parents[1] / "shared.txt"
    included.write_text("greeting==1.0")
    with Runtime(tmp_path / "models") as runtime:
        included.write_text("greeting==3.0")
        with pytest.raises(InferenceError, match="No solution found"):
            runtime.load("m")
        assert facts(runtime)[0] == "1.0"
        included.write_text("greeting==2.0")
        runtime.load("m")
        assert facts(runtime)[0] == "2.0"


def test_a_local_wheel_that_is_built_again_is_installed_again(tmp_path):
    folder = write(tmp_path, "./wheels/greeting-1.0-py3-none-any.whl")
    for says in ("first", "second"):
        write_greeting(folder / "wheels", "1.0", says)
        assert version_in(folder) == says


def test_a_folder_of_wheels_needs_no_index(tmp_path, wheels, index):
    folder = write(tmp_path, f"--no-index\n-f wheels\n-f {wheels}/numpy\ngreeting")
    write_greeting(folder / "wheels", "7.0")
    assert (version_in(folder), index.asked) == ("7.0", [])


def test_hashes_are_checked_and_can_be_required(tmp_path, wheels):
    [numpy], greeting = wheels.glob("numpy/*"), min(wheels.glob("greeting/*"))
    first, second = (hashlib.sha256(each.read_bytes()).hexdigest() for each in (numpy, greeting))
    text = "--require-hashes\nnumpy=={} \\\n  --hash=sha256:{}\ngreeting==1.0 --hash=sha256:{}\n"
    assert "Hash mismatch" in failure_of(write(tmp_path, text.format(NUMPY.version, first, first)))
    assert version_in(write(tmp_path, text.format(NUMPY.version, first, second))) == "1.0"


@pytest.mark.parametrize(
    ("requirements", "phrases"),
    [
        ("greeting==3.0", ["No solution found", "no version of greeting==3.0"]),
        ("greeting=1.0", ["Couldn't parse requirement", "greeting=1.0"]),
        ("-r gone.txt", ["gone.txt", "No such file"]),
        ("numpy<1.20", ["numpy<1.20", "pb-runtime adds numpy>=1.26"]),
    ],
)
def test_a_failure_is_told_in_uvs_words_and_leaves_nothing(tmp_path, cache, requirements, phrases):
    message = failure_of(write(tmp_path, requirements))
    assert [each for each in ["PB_REQUIREMENTS", *phrases] if each not in message] == [], message
    assert folders(cache) == []


@pytest.mark.parametrize(
    "line",
    [
        "greeting @ http://me:hunter22@{host}/greeting-9-py3-none-any.whl",
        "greeting @ http://{host}/greeting-9-py3-none-any.whl?token=hunter22",
        "greeting @ http://{host}/${{TOKEN}}/greeting-9-py3-none-any.whl",
        "greeting = http://me:hunter22@{host}/",
    ],
)
def test_credentials_reach_neither_error_nor_log(tmp_path, index, caplog, monkeypatch, line):
    caplog.set_level(logging.INFO, "pb_runtime")
    monkeypatch.setenv("TOKEN", "hunter22")
    message = failure_of(write(tmp_path, line.format(host=index.url.removeprefix("http://"))))
    assert "127.0.0.1" in message
    assert "hunter22" not in message + caplog.text


@pytest.mark.parametrize(
    ("file", "more", "phrase"),
    [
        ("reqs.txt", "", "there is no file"),
        ("../requirements.txt", "", "must lie in the model's folder"),
        ("pyproject.toml", "", "pip's requirements format"),
        ("requirements.txt", option("EXECUTION_ENV_PATH", "env"), "remove one"),
    ],
)
def test_a_wrong_parameter_is_named(tmp_path, cache, file, more, phrase):
    folder = write(tmp_path, "greeting", file=file, more=more)
    (folder / "pyproject.toml").touch()
    assert phrase in failure_of(folder)
    assert not cache.exists()


def test_a_missing_uv_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "uv", None)
    assert "pip install 'pb-runtime[uv]'" in failure_of(write(tmp_path, "greeting"))


def test_a_backends_missing_library_is_to_be_added_to_the_environment(tmp_path):
    folder = write(tmp_path, "greeting", more='backend: "pytorch"')
    (folder / "1/model.pt").touch()
    message = failure_of(folder)
    assert "add torch to the file that PB_REQUIREMENTS names" in message

    [python] = tmp_path.glob(".cache/pb-runtime/environments/*/bin/python")
    own = option("EXECUTION_ENV_PATH", python.parents[1])
    (folder / "config.pbtxt").write_text(f'backend: "pytorch" {own}')
    message += failure_of(folder)
    assert "add torch to the environment that EXECUTION_ENV_PATH names" in message
    assert "pip install" not in message


def test_a_cache_that_cannot_be_written_says_what_to_set(tmp_path):
    (tmp_path / ".cache").touch()
    assert "set XDG_CACHE_HOME" in failure_of(write(tmp_path, "greeting"))


def test_the_file_alone_installs_nothing(tmp_path, index, cache):
    (folder := write(tmp_path, "greeting")).joinpath("config.pbtxt").write_text("")
    assert "No module named 'greeting'" in failure_of(folder)
    assert (index.asked, cache.exists()) == ([], False)


def test_nothing_is_installed_for_a_model_that_runs_in_process(tmp_path, cache, caplog):
    with pytest.raises(InferenceError, match="No module named 'greeting'"):
        Runtime(write(tmp_path, "greeting"), in_process=True)
    assert "without its PB_REQUIREMENTS" in caplog.text
    assert not cache.exists()


def test_models_and_processes_that_start_together_share_one_build(tmp_path, index):
    for name in ("m", "twin"):
        write(tmp_path, "greeting", name)
    smoke = [sys.executable, "-m", "pb_runtime", "smoke", tmp_path]
    run = partial(subprocess.run, smoke, capture_output=True, text=True)
    with ThreadPoolExecutor() as pool:
        runs = [each.result() for each in [pool.submit(run) for _ in range(3)]]
    assert [each.returncode for each in runs] == [0, 0, 0]
    assert sum(each.stderr.count("building the environment of") for each in runs) == 1


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=lambda how: how.name)
def test_a_build_ends_with_its_server_and_the_next_start_is_whole(tmp_path, index, how):
    folder = write(tmp_path, "greeting")
    with index.stalled() as until_stuck, Server(folder, wait=False) as server:
        until_stuck()
        uv = uv_started_by(server.process.pid)
        server.process.send_signal(how)
        assert server.process.wait(20) == (0 if how == signal.SIGTERM else -how)
        wait_until(lambda: not is_running(uv))
    assert version_in(folder) == "2.0"


def test_a_killed_uv_fails_the_load(tmp_path, index, cache):
    folder = write(tmp_path, "greeting")
    with index.stalled() as until_stuck, Server(folder, wait=False) as server:
        until_stuck()
        os.kill(uv_started_by(server.process.pid), signal.SIGKILL)
        assert server.process.wait(20) == 1
        assert "uv was killed by signal 9" in server.log()
    assert folders(cache) == []


def test_the_load_timeout_ends_a_build(tmp_path, index, cache):
    folder = write(tmp_path, "greeting", more=option("PB_LOAD_TIMEOUT", "1"))
    with index.stalled():
        assert "overran its PB_LOAD_TIMEOUT" in failure_of(folder, DeadlineExceeded)
    assert folders(cache) == []
