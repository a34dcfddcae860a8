"""More models than memory: the least recently used ones sleep, and loads take turns."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from instances.probes import (
    ask,
    begin,
    config_of,
    events,
    occupy,
    processes,
    release,
    status,
    weighing,
    write_probe,
)  # fmt: skip
from pb_runtime import InferenceError, Runtime
from pb_runtime.loading import memory
from serving import Server
from support import wait_until

MODEL = 100  # MiB of weights, to which a stub adds about 20
ROOM_FOR_TWO = 290 << 20
ROOM_FOR_ONE = 170 << 20


def write_sleepers(root, names, **config):
    for name in names:
        write_probe(root, name, weighing(MODEL), MIN_INSTANCES=0, **config)
    return root


def awake(runtime):
    return "".join(sorted(name for name, m in runtime.status()["models"].items() if m["pids"]))


@pytest.mark.parametrize("preload", ["off", "initialize"])
def test_the_least_recently_used_model_gives_way(tmp_path, open_runtime, preload):
    write_sleepers(tmp_path, "abc", PRELOAD=preload)
    runtime = open_runtime(tmp_path, memory_limit=ROOM_FOR_TWO)
    for name, expected in zip("abacba", ["a", "ab", "ab", "ac", "bc", "ab"], strict=True):
        assert ask(runtime, "self.args['model_name']", name) == name
        wait_until(lambda expected=expected: awake(runtime) == expected)
    models = [status(runtime, name) for name in "abc"]
    figures = [(model["wakes"], model["evictions"]) for model in models]
    assert figures == [(2, 1), (2, 1), (1, 1)]
    assert 2 * MODEL << 20 < runtime.status()["memory"]["used"] <= ROOM_FOR_TWO


def test_crowded_traffic_gets_every_answer(tmp_path, open_runtime):
    runtime = open_runtime(write_sleepers(tmp_path, "abcd"), memory_limit=ROOM_FOR_TWO)
    names = list("abacadabcd" * 3)
    with ThreadPoolExecutor(5) as clients:
        answers = clients.map(lambda name: ask(runtime, "self.args['model_name']", name), names)
        assert list(answers) == names


def test_a_request_waits_for_a_busy_model_and_is_refused_in_the_end(
    tmp_path, open_runtime, monkeypatch
):
    runtime = open_runtime(write_sleepers(tmp_path, "ab"), memory_limit=ROOM_FOR_ONE)
    ask(runtime, name="b")  # so that its size is known
    pending = occupy(runtime, tmp_path, 1, "gate", "a")
    wait_until(lambda: awake(runtime) == "a")
    with monkeypatch.context() as hurried:
        hurried.setattr(memory, "PATIENCE_SECONDS", 0.3)
        with pytest.raises(InferenceError, match=r"'b' needs about 1\d\d MiB.*limit is 170 MiB"):
            ask(runtime, name="b")
    answer = begin(runtime, "2", "b")
    release(tmp_path, "gate", pending)
    assert answer() == 2


def test_a_caller_and_its_callee_that_do_not_fit_together_still_answer(tmp_path, open_runtime):
    runtime = open_runtime(write_sleepers(tmp_path, "ab"), memory_limit=ROOM_FOR_ONE)
    for number in range(3):
        assert ask(runtime, f"call('b', '{number}')", "a") == number
        wait_until(lambda: len(awake(runtime)) == 1)


def test_callers_that_fill_the_limit_do_not_keep_their_callee_out(tmp_path, open_runtime):
    runtime = open_runtime(write_sleepers(tmp_path, "abcd"), memory_limit=ROOM_FOR_TWO)
    for _ in range(2):  # with their sizes unknown, and then known
        pending = [begin(runtime, "time.sleep(0.5) or call('d', '1')", name) for name in "abc"]
        assert [answer() for answer in pending] == [1, 1, 1]


def test_a_chain_of_calls_that_is_far_over_the_limit_still_answers(tmp_path, open_runtime):
    runtime = open_runtime(write_sleepers(tmp_path, "abc"), memory_limit=ROOM_FOR_ONE)
    assert ask(runtime, """call('b', "call('c', '1')")""", "a") == 1


def test_a_call_that_needed_an_instance_with_no_room_fails(tmp_path, open_runtime):
    folder = write_probe(tmp_path, body=weighing(MODEL), MAX_INSTANCES=3)
    runtime = open_runtime(folder, memory_limit=ROOM_FOR_ONE)
    with pytest.raises(InferenceError, match=r"(?i)deadlock"):
        ask(runtime, """call('probe', "call('probe', '1')")""")
    assert ask(runtime, "1") == 1


def test_first_starts_take_turns_however_long_the_line_is(tmp_path, open_runtime, monkeypatch):
    monkeypatch.setattr(memory, "PATIENCE_SECONDS", 0.5)
    body = """
        def prepare(self):
            pb_utils.is_model_ready("absent")
            os.mkdir(turn := FOLDER.parent / ".turn")
            time.sleep(0.3)
            os.rmdir(turn)
    """
    for name in "abcd":
        write_probe(tmp_path, name, body, MIN_INSTANCES=0)
    write_probe(tmp_path, "filler", weighing(160))
    runtime = open_runtime(tmp_path, memory_limit=ROOM_FOR_TWO)
    assert [answer() for answer in [begin(runtime, "1", name) for name in "abcd"]] == [1] * 4


def test_a_reload_that_shrinks_a_pool_needs_no_room(tmp_path, open_runtime):
    runtime = open_runtime(folder := write_probe(tmp_path, count=2), memory_limit=ROOM_FOR_ONE)
    ask(runtime, "setattr(self, 'leak', np.ones(200 << 20, np.uint8))")
    (folder / "config.pbtxt").write_text(config_of(count=1))
    runtime.load("probe")
    assert status(runtime)["instances"] == 1


@pytest.mark.parametrize("limit", ["8G", float("inf"), 8])
def test_a_limit_that_is_no_number_of_bytes_is_named(tmp_path, limit):
    with pytest.raises(ValueError, match="memory_limit is a number of bytes"):
        Runtime(write_probe(tmp_path), memory_limit=limit)


def test_models_that_never_sleep_must_fit(tmp_path, open_runtime):
    for name in "ab":
        write_probe(tmp_path, name, weighing(MODEL))
    with pytest.raises(InferenceError, match=r"limit is 170 MiB, of which 1\d\d MiB are held"):
        Runtime(tmp_path, memory_limit=ROOM_FOR_ONE)
    runtime = open_runtime(tmp_path / "a", memory_limit=ROOM_FOR_ONE)
    before = processes(runtime, "a")
    runtime.load("a")  # its old self does not count against it
    assert ask(runtime, name="a") not in before


def test_a_pool_grows_only_as_far_as_the_limit_lets_it(tmp_path, open_runtime):
    folder = write_probe(tmp_path, body=weighing(MODEL), MAX_INSTANCES=8)
    runtime = open_runtime(folder, memory_limit=ROOM_FOR_TWO)
    pending = [begin(runtime, "time.sleep(0.15) or os.getpid()") for _ in range(40)]
    assert 2 <= len({answer() for answer in pending}) <= 3


def test_loads_take_turns_even_when_one_calls_another(tmp_path):
    alone = "os.mkdir(turn := FOLDER.parent / '.turn'); time.sleep(0.5); os.rmdir(turn)"
    work = {"a": "call('c', '1')", "b": "call('a', '1')", "c": alone, "d": alone}
    for name, statement in work.items():
        write_probe(tmp_path, name, f"def prepare(self): {statement}")
    with Server(tmp_path, "--model-load-thread-count=1") as server:
        assert server.request("GET", "/v2/health/ready").status == 200
    assert all("finalize" in events(tmp_path, name) for name in "abcd")


def test_a_servers_metrics_show_instances_wakes_and_evictions(tmp_path):
    for name in "ab":
        write_probe(tmp_path, name, weighing(MODEL))
    flags = ["--model-option", "PB_MIN_INSTANCES=0", f"--memory-limit={ROOM_FOR_ONE}"]
    expected = {
        'pb_model_instances{model="a",version="1"} 0',
        'pb_model_instances{model="b",version="1"} 1',
        'pb_model_wakes{model="a",version="1"} 1',
        'pb_model_evictions{model="a",version="1"} 1',
        f"pb_memory_limit_bytes {ROOM_FOR_ONE}",
    }
    with Server(tmp_path, *flags) as server:
        for name in "ab":
            assert server.request("GET", f"/v2/models/{name}/ready").status == 200
            assert server.request("POST", f"/v2/models/{name}/generate", {"IN": "1"}).status == 200

        def lines():
            return set(server.request("GET", "/metrics", port="metrics").body.decode().split("\n"))

        wait_until(lambda: expected <= lines())
