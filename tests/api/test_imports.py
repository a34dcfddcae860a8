"""What a model can import, what its workers can, and which sources a restart runs."""

import os
import shutil
import signal
import sys

import pytest

from api.puppets import TWO_INSTANCES, fails, option
from authoring import second_environment
from support import IMPORTS, wait_until, write_model

ANSWER = """
def execute(requests):
    return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.array(value()))])]
"""
either_way = pytest.mark.parametrize("in_process", [False, True], ids=["stub", "thread"])


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def value_of(runtime):
    return runtime.infer("m", {})["Y"].tolist()


def restart(runtime, index=0):
    before = runtime.status()["models"]["m"]["pids"]
    os.kill(before[index], signal.SIGKILL)

    def is_back():
        now = runtime.status()["models"]["m"]
        assert now["state"] != "UNAVAILABLE", now["reason"]
        return now["state"] == "READY" and before[index] not in now["pids"]

    wait_until(is_back)


@either_way
@pytest.mark.parametrize("statement", ["from model import value", "from .model import value"])
def test_an_entry_file_of_another_name_leaves_model_to_its_sibling(
    tmp_path, open_runtime, in_process, statement
):
    files = {
        "config.pbtxt": 'default_model_filename: "serve.py"',
        "1/serve.py": IMPORTS + statement + ANSWER,
        "1/model.py": "def value(): return 7",
    }
    write(tmp_path / "m", files)
    assert value_of(open_runtime(tmp_path, in_process=in_process)) == 7


@either_way
def test_a_vendored_package_may_be_named_model(tmp_path, open_runtime, in_process, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    source = """
import os, sys
sys.path.insert(0, os.path.join(os.path.dirname(__file__), "third-party"))
from model.net import value
del sys.modules["model"], sys.modules["model.net"]
"""
    files = {"third-party/model/__init__.py": "", "third-party/model/net.py": "value = lambda: 7"}
    write(write_model(tmp_path, "m", source + ANSWER) / "1", files)
    assert value_of(open_runtime(tmp_path, in_process=in_process)) == 7


@either_way
def test_siblings_reach_the_one_running_copy_of_the_entry_file(tmp_path, open_runtime, in_process):
    source = """
TOKEN = object()
from . import helper
def value():
    return [token is TOKEN for token in helper.tokens] + [helper.FACTOR == 2]
"""
    helper = """
import importlib.resources, model
from . import numbers_
from . import TOKEN as of_package
from .model import TOKEN as relative
from model.numbers_ import FACTOR
assert model.numbers_ is numbers_
assert importlib.resources.files(__package__).joinpath('numbers_.py').is_file()
tokens = [model.TOKEN, of_package, relative]
"""
    files = {"helper.py": helper, "numbers_.py": "FACTOR = 2"}
    write(write_model(tmp_path, "m", source + ANSWER) / "1", files)
    assert value_of(open_runtime(tmp_path, in_process=in_process)) == [True] * 4


# joblib's workers get `sys.path` and a pickle, and do not run the parent's main file.
WORKERS = """
import multiprocessing, pickle, subprocess, sys
from .helper import FACTOR
from model.dotted import double
import plain

def work(tensor):
    return int(tensor.as_numpy()[0]) * FACTOR

def by_pickle(function, argument):
    program = '''if True:
        import pickle, sys
        sys.path = pickle.load(sys.stdin.buffer)
        function, argument = pickle.load(sys.stdin.buffer)
        print(function(argument))'''
    given = pickle.dumps(sys.path) + pickle.dumps((function, argument))
    return int(subprocess.check_output([sys.executable, "-c", program], input=given))

def value():
    tensor, results = pb_utils.Tensor("X", np.array([3])), []
    for method in ("spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            results.append(pool.apply_async(work, [tensor]).get(30))
    return [*results, by_pickle(work, tensor), by_pickle(double, 3), by_pickle(plain.size, 6)]
"""
WORKERS_FILES = {
    "helper.py": "FACTOR = 2",
    "dotted.py": "import model\ndef double(n): return 2 * n",
    "plain.py": IMPORTS + "def size(n): return pb_utils.Tensor('Z', np.zeros(n)).shape()[0]",
}


@pytest.mark.parametrize("is_own_environment", [False, True])
def test_workers_import_the_loaded_entry_file_its_siblings_and_the_utils(
    tmp_path, open_runtime, is_own_environment
):
    config = option("EXECUTION_ENV_PATH", second_environment.build()) if is_own_environment else ""
    folder = write_model(tmp_path, "m", WORKERS + ANSWER, config) / "1"
    write(folder, WORKERS_FILES)
    runtime = open_runtime(tmp_path)
    write(folder, {"helper.py": "FACTOR = 100"})
    assert value_of(runtime) == [6] * 5


SPREAD = """
import inspect, os, sys
sys.path.append(os.path.join(os.path.dirname(__file__), "../../.common"))
import helper, shared
from .package import inner
from space import part

def value():
    import late
    shown = "ONE = 1" in inspect.getsource(helper)
    return [1, helper.ONE, inner.ONE, part.ONE, shared.ONE, late.ONE, shown]
"""
SPREAD_FILES = ["helper", "package/__init__", "package/inner", "space/part", "late"]


@pytest.fixture
def spread(tmp_path):
    """A model whose every source says 1."""
    folder = write_model(tmp_path, "m", SPREAD + ANSWER) / "1"
    write(folder, {f"{name}.py": "ONE = 1" for name in SPREAD_FILES})
    write(tmp_path, {".common/shared.py": "ONE = 1"})
    return folder


def test_a_restart_runs_the_sources_that_were_loaded(spread, tmp_path, open_runtime):
    runtime = open_runtime(tmp_path)
    assert value_of(runtime) == [1] * 7
    for file in tmp_path.rglob("*.py"):
        file.write_text(file.read_text().replace("ONE = 1", "ONE = 2").replace("[1, ", "[2, "))
    restart(runtime)
    assert value_of(runtime) == [1] * 7
    runtime.load("m")
    assert value_of(runtime) == [2] * 6 + [1]


def test_a_restart_outlives_a_refused_edit_and_the_loss_of_its_files(spread, open_runtime):
    runtime = open_runtime(spread.parent)
    assert value_of(runtime) == [1] * 7
    (spread / "helper.py").write_text("def (")
    with fails("SyntaxError"):
        runtime.load("m")
    restart(runtime)
    assert value_of(runtime) == [1] * 7
    shutil.rmtree(spread.parent)
    restart(runtime)
    assert value_of(runtime) == [1] * 7


def test_instances_agree_on_a_module_that_they_import_late(spread, tmp_path, open_runtime):
    (spread.parent / "config.pbtxt").write_text(TWO_INSTANCES)
    runtime = open_runtime(tmp_path)
    assert value_of(runtime) == [1] * 7
    write(spread, {"late.py": "ONE = 2"})
    streams = [runtime.stream("m", {}) for _ in range(20)]
    assert [next(stream)["Y"].tolist() for stream in streams] == [[1] * 7] * 20


def test_a_model_that_reloads_a_module_gets_the_file_on_disk(tmp_path, open_runtime):
    source = "import helper, importlib\ndef value(): return importlib.reload(helper).N"
    folder = write_model(tmp_path, "m", source + ANSWER) / "1"
    write(folder, {"helper.py": "N = 1"})
    runtime = open_runtime(tmp_path)
    write(folder, {"helper.py": "N = 2"})
    assert value_of(runtime) == 2


def test_a_restart_warns_once_of_the_files_that_have_changed(tmp_path, open_runtime, caplog):
    folder = write_model(tmp_path, "m", "value = int" + ANSWER, version=2)
    write(folder, {"2/weights.bin": "a", "2/vocabulary.txt": "a", "1/weights.bin": "a"})
    runtime = open_runtime(tmp_path)
    restart(runtime)
    write(folder, {"2/weights.bin": "bb", "1/weights.bin": "bb"})
    restart(runtime)
    restart(runtime)
    wait_until(lambda: sum("restarting it" in text for text in caplog.messages) == 3)
    (warning,) = [text for text in caplog.messages if "have changed" in text]
    assert f"have changed: {folder}/2/weights.bin. It keeps" in warning


@pytest.mark.parametrize("how", ["by_location", "resolved", "shadowed"])
def test_a_restart_keeps_a_module_however_it_was_found(tmp_path, open_runtime, how):
    source = {
        "by_location": """
import importlib.util, os
spec = importlib.util.spec_from_file_location("helper", os.path.dirname(__file__) + "/../helper.py")
spec.loader.exec_module(helper := importlib.util.module_from_spec(spec))
""",
        "resolved": """
import pathlib, sys
sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[1]))
import helper
""",
        "shadowed": "import helper",
    }[how]
    folder = write_model(tmp_path / "real", "m", source + "\nvalue = lambda: helper.N" + ANSWER)
    write(folder, {"helper.py": "N = 1"})
    (tmp_path / "link").symlink_to("real")
    runtime = open_runtime(tmp_path / "link")
    write(folder, {"helper.py": "N = 2", "1/helper.py": "N = 3"})
    restart(runtime)
    assert value_of(runtime) == 1


def test_a_module_that_the_model_generates_is_its_own_after_a_restart(tmp_path, open_runtime):
    source = """
import os, pathlib
pathlib.Path(__file__).with_name("settings.py").write_text(f"PID = {os.getpid()}")
import settings
value = lambda: settings.PID == os.getpid()
"""
    runtime = open_runtime(write_model(tmp_path, "m", source + ANSWER))
    restart(runtime)
    assert value_of(runtime) is True


def test_code_that_is_no_longer_on_disk_is_not_cached_under_that_file(tmp_path, open_runtime):
    # As Numba does, this takes the file that the code names to hold that code.
    source = "cached = lambda: 'FIRST' in open(cached.__code__.co_filename).read()\nvalue = cached"
    file = write_model(tmp_path, "m", source + ANSWER) / "1/model.py"
    runtime = open_runtime(tmp_path)
    file.write_text("")
    restart(runtime)
    assert value_of(runtime) is True
