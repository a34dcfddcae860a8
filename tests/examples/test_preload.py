"""examples/preload, and real libraries in forks. No model here knows that it may be forked."""

import json
import os
import re
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from pb_runtime import Runtime
from pb_runtime.arena.budget import usable_cores
from support import wait_until, write_model

NEEDED = ("torch", "transformers", "sklearn")
pytestmark = [
    pytest.mark.downloads,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not all(map(find_spec, NEEDED)), reason=f"needs {', '.join(NEEDED)}"),
]

EXAMPLE = Path(__file__).parents[2] / "examples/preload"
PRELOADS = ["initialize", "import"]
HANG_SECONDS = 60

# Each library's source defines `build()` and `run(built)`, and may replace `threads()`.
# It runs in initialize() too, so its pools have started before any fork.
HEAD = """
import json, os

def threads():
    from threadpoolctl import threadpool_info
    return [pool["num_threads"] for pool in threadpool_info()]
"""
TAIL = """
class TritonPythonModel:
    def initialize(self, args):
        self.built = build()
        run(self.built)

    def execute(self, requests):
        answer = pb_utils.Tensor("OUT", np.asarray(run(self.built), np.float64))
        sizes = np.array([json.dumps(threads())], object)
        return [pb_utils.InferenceResponse([answer, pb_utils.Tensor("THREADS", sizes)])]
"""
TORCH = """
import torch

def build():
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 16, 3), torch.nn.GELU(), torch.nn.Linear(126, 256)
    return torch.nn.Sequential(*layers), torch.rand(4, 3, 128, 128)

def run(built):
    network, images = built
    with torch.inference_mode():
        return network(images).mean(dim=(2, 3))
"""
TORCH_THREADS = "def threads(): return [torch.get_num_threads()]\n"
POINTS = """
X = np.random.default_rng(0).normal(size=(4000, 40))  # large enough for joblib to map it
y = X[:, 0] * X[:, 1] > 0
"""
BOOSTING = f"""{POINTS}
from sklearn.ensemble import HistGradientBoostingClassifier

def build(): return HistGradientBoostingClassifier(max_iter=5, random_state=0).fit(X, y)
def run(built): return built.predict_proba(X)
"""
# A fitted KMeans keeps its count of threads, and so does one that comes from a pickle.
KMEANS = f"""{POINTS}
from sklearn.cluster import KMeans

def build():
    built = KMeans(4, init=X[:4], max_iter=2).fit(X)
    built._n_threads = 2
    return built

def run(built): return built.predict(X)
"""
JOBLIB_THREADS = f"""{POINTS}
from sklearn.ensemble import RandomForestClassifier

def build(): return RandomForestClassifier(4, max_depth=3, n_jobs=2, random_state=0).fit(X, y)
def run(built): return built.predict_proba(X)
"""
JOBLIB_PROCESSES = f"""{POINTS}
from sklearn.ensemble import BaggingClassifier
from sklearn.naive_bayes import GaussianNB

def build(): return BaggingClassifier(GaussianNB(), 4, n_jobs=2, random_state=0).fit(X, y)
def run(built): return built.predict_proba(X)
"""
TOKENIZERS = """
from tokenizers import Tokenizer, models, pre_tokenizers

def build():
    built = Tokenizer(models.WordLevel({str(n): n for n in range(100)}, "0"))
    built.pre_tokenizer = pre_tokenizers.Whitespace()
    return built

def run(built):
    return [each.ids for each in built.encode_batch([f"{n} 7 {n // 2}" for n in range(200)])]
"""
LIBRARIES = {
    "torch": TORCH,
    "boosting": BOOSTING,
    "kmeans": KMEANS,
    "joblib-threads": JOBLIB_THREADS,
    "joblib-processes": JOBLIB_PROCESSES,
    "tokenizers": TOKENIZERS,
    "parallel-tokenizers": f'os.environ["TOKENIZERS_PARALLELISM"] = "true"\n{TOKENIZERS}',
}


@pytest.fixture(autouse=True)
def no_chosen_threads(monkeypatch):
    for name in list(os.environ):
        if name.endswith("_THREADS") or name == "TOKENIZERS_PARALLELISM":
            monkeypatch.delenv(name)


def start(root, source, count=1, **options):
    config = f"instance_group [{{ kind: KIND_CPU count: {count} }}]"
    write_model(root, "m", HEAD + source + TAIL, config)
    options = {name: value for name, value in options.items() if value}
    return Runtime(root, model_options=options | {"PB_LOAD_TIMEOUT": HANG_SECONDS})


def ask(runtime):
    """The answer, and the size of each pool."""
    result = runtime.infer("m", {"IN": [0]}, timeout=HANG_SECONDS)
    return result["OUT"], json.loads(result["THREADS"][0])


def kill(runtime, name, *kinds):
    def status():
        return runtime.status()["models"][name]

    before = status()
    killed = {pid for kind in kinds for pid in before[kind]}
    for pid in killed:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: killed.isdisjoint(status()["pids"]), HANG_SECONDS)
    wait_until(lambda: status()["instances"] == before["instances"], HANG_SECONDS)


def test_the_script_shows_less_memory_and_the_same_answer():
    output = subprocess.check_output([sys.executable, EXAMPLE / "compare.py"], text=True)
    pools = re.findall(r"(\d) running, ([\d,]+) MiB", output)
    assert [int(count) for count, _ in pools] == [4, 4, 0, 1, 0]
    plain, preloaded, unborn, _, asleep = (int(size.replace(",", "")) for _, size in pools)
    assert plain > preloaded > unborn == asleep == 0
    assert re.findall(r"answered (\S+)", output) == ["0.9999"] * 3


def test_distilbert_answers_alike_however_it_starts():
    inputs = {"TEXT": [["good"], ["bad"], [""], ["Größe, 東京 and 🙂"], ["so long " * 400]]}
    answers = []
    for options in ({}, *({"PB_PRELOAD": preload} for preload in PRELOADS)):
        with Runtime(
            EXAMPLE / "models", model_options=options | {"PB_MAX_INSTANCES": 1}
        ) as runtime:
            answers.append(runtime.infer("sentiment", inputs, timeout=HANG_SECONDS)["POSITIVE"])
            if options:
                kill(runtime, "sentiment", "pids")
                answers.append(runtime.infer("sentiment", inputs, timeout=HANG_SECONDS)["POSITIVE"])
    np.testing.assert_allclose(answers[0][:2, 0], [0.99982, 0.00022], atol=1e-4)
    np.testing.assert_allclose(answers[1:], [answers[0]] * 4, atol=1e-4)


@pytest.mark.parametrize("library", LIBRARIES)
def test_forks_have_the_answers_and_threads_of_a_plain_instance(tmp_path, library):
    with start(tmp_path, LIBRARIES[library], PB_THREADS=2) as runtime:
        expected, _ = ask(runtime)
    for preload in PRELOADS:
        with start(tmp_path, LIBRARIES[library], 2, PB_THREADS=2, PB_PRELOAD=preload) as runtime:
            for victims in ([], ["pids"], ["template_pids", "pids"]):
                kill(runtime, "m", *victims)
                for _ in range(2):
                    answer, threads = ask(runtime)
                    np.testing.assert_allclose(answer, expected, atol=1e-5)
                    assert set(threads) == {2}


@pytest.mark.parametrize("preload", ["", *PRELOADS])
@pytest.mark.parametrize(("count", "chosen"), [(1, 1), (2, None)])
def test_pools_have_the_chosen_size_or_a_share_of_the_cores(tmp_path, preload, count, chosen):
    source = f"import sklearn.cluster\n{TORCH}"
    with start(tmp_path, source, count, PB_THREADS=chosen, PB_PRELOAD=preload) as runtime:
        assert set(ask(runtime)[1]) == {chosen or max(usable_cores() // count, 1)}


@pytest.mark.parametrize("preload", ["", *PRELOADS])
@pytest.mark.parametrize("own", [1, 3])
def test_a_model_that_sets_torchs_threads_keeps_them(tmp_path, preload, own):
    source = f"{TORCH}{TORCH_THREADS}torch.set_num_threads({own})\n"
    with start(tmp_path, source, PB_THREADS=2, PB_PRELOAD=preload) as runtime:
        answer, threads = ask(runtime)
        kill(runtime, "m", "pids")
        again, threads_again = ask(runtime)
    np.testing.assert_allclose(again, answer, atol=1e-5)
    assert threads == threads_again == [own]


@pytest.mark.parametrize("preload", ["", *PRELOADS])
def test_a_model_that_sets_omp_num_threads_keeps_it(tmp_path, preload):
    source = f'os.environ["OMP_NUM_THREADS"] = "1"\n{TORCH}{TORCH_THREADS}'
    with start(tmp_path, source, PB_PRELOAD=preload) as runtime:
        assert ask(runtime)[1] == [1]


@pytest.mark.parametrize("preload", ["", *PRELOADS])
def test_each_variable_that_the_user_set_keeps_its_meaning(tmp_path, monkeypatch, preload):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    with start(tmp_path, BOOSTING, 2, PB_PRELOAD=preload) as runtime:
        assert set(ask(runtime)[1]) == {1, 2}


def test_a_fork_does_not_wait_for_the_templates_joblib_workers(tmp_path):
    """With one thread, a fork asks for a pool just like the template's, so joblib reuses it."""
    with start(tmp_path, JOBLIB_PROCESSES, 2, PB_THREADS=1, PB_PRELOAD="initialize") as runtime:
        answer, _ = ask(runtime)
        kill(runtime, "m", "template_pids")
        for _ in range(4):
            np.testing.assert_allclose(ask(runtime)[0], answer)


def test_a_progress_bars_thread_has_ended_before_the_fork(tmp_path):
    source = """
import threading, tqdm
counts = []
def count(): counts.append(sum(isinstance(t, tqdm.TMonitor) for t in threading.enumerate()))
os.register_at_fork(before=count)
def build(): list(tqdm.trange(3)), count()
def run(built): return counts
"""
    with start(tmp_path, source, PB_PRELOAD="initialize") as runtime:
        assert ask(runtime)[0].tolist() == [1, 0]
