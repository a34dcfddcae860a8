"""A reload keeps the instances that it has no reason to replace."""

import pytest

from instances.probes import ask, config_of, events, occupy, release, status, write_probe
from pb_runtime import InferenceError
from support import is_running, wait_until

ALL = "version_policy { all {} }"


@pytest.fixture(params=["off", "initialize"])
def preload(request):
    return request.param


def test_a_new_version_leaves_the_old_one_running(tmp_path, open_runtime):
    runtime = open_runtime(write_probe(tmp_path, more=ALL))
    first = ask(runtime)
    write_probe(tmp_path, version=2, more=ALL)
    runtime.load("probe")
    assert ask(runtime, version=1) == first
    assert ask(runtime, "self.args['model_version']") == "2"


def test_a_new_count_adds_and_removes_instances(tmp_path, open_runtime, preload):
    runtime = open_runtime(folder := write_probe(tmp_path, PRELOAD=preload))
    first = ask(runtime)
    (folder / "config.pbtxt").write_text(config_of(count=3, PRELOAD=preload))
    runtime.load("probe")
    pending = occupy(runtime, tmp_path, 3, "gate")
    (folder / "config.pbtxt").write_text(config_of(count=1, PRELOAD=preload))
    runtime.load("probe")
    pids = release(tmp_path, "gate", pending)
    assert first in pids and len(set(pids)) == 3
    wait_until(lambda: status(runtime)["pids"] == [first])
    assert events(tmp_path).count("initialize") == (3 if preload == "off" else 1)


@pytest.mark.parametrize("change", ["nothing", "source", "weights", "parameter"])
def test_any_other_load_replaces_the_instances(tmp_path, open_runtime, change):
    folder = write_probe(tmp_path, more=ALL)
    (folder / "1/weights").write_text("old")
    runtime = open_runtime(folder)
    first = ask(runtime)
    if change != "nothing":
        write_probe(tmp_path, version=2, more=ALL)
    if change == "source":
        write_probe(tmp_path, body="edited = True", more=ALL)
    elif change == "weights":
        (folder / "1/weights").write_text("new")
    elif change == "parameter":
        (folder / "config.pbtxt").write_text(config_of(more=ALL, STRICT="true"))
    runtime.load("probe")
    assert ask(runtime, version=1) != first
    wait_until(lambda: not is_running(first))


def test_a_failed_load_takes_back_the_instances_that_it_added(tmp_path, open_runtime):
    runtime = open_runtime(write_probe(tmp_path, more=ALL))
    first = ask(runtime)
    write_probe(tmp_path, body="def prepare(self): 1 / 0", version=2, count=2, more=ALL)
    with pytest.raises(InferenceError, match="ZeroDivisionError"):
        runtime.load("probe")
    wait_until(lambda: status(runtime)["pids"] == [first])
    assert status(runtime)["versions"] == [1]


def test_a_broken_edit_does_not_replace_a_model_that_could_sleep(tmp_path, open_runtime):
    runtime = open_runtime(write_probe(tmp_path, MIN_INSTANCES=0))
    first = ask(runtime)
    write_probe(tmp_path, body="def prepare(self): 1 / 0", MIN_INSTANCES=0)
    with pytest.raises(InferenceError, match="ZeroDivisionError"):
        runtime.load("probe")
    assert ask(runtime) == first


def test_what_a_model_writes_as_it_first_wakes_is_no_change(tmp_path, open_runtime, preload):
    body = "def prepare(self): (FOLDER / '1/compiled.bin').write_text('x')"
    folder = write_probe(tmp_path, body=body, PRELOAD=preload, MIN_INSTANCES=0)
    first = ask(runtime := open_runtime(folder))
    (folder / "config.pbtxt").write_text(config_of(count=2, PRELOAD=preload, MIN_INSTANCES=0))
    runtime.load("probe")
    assert ask(runtime) == first
