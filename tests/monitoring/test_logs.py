"""A server's log says which model, instance and request each line is from."""

import json
from pathlib import Path

import pytest

from serving import Server
from support import wait_until, write_model

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
TRACEPARENT = {"traceparent": f"00-{TRACE_ID}-00f067aa0ba902b7-01"}
FORGERY = 'é\x1b[2J"}\n{"level": "FORGED"}'
TALKER = """
    import logging, os, subprocess, sys

    class TritonPythonModel:
        def execute(self, requests):
            exec(requests[0].inputs()[0].as_numpy()[0])
            return [pb_utils.InferenceResponse([])]

        def finalize(self):
            print("goodbye", end="")
"""
CONFIG = 'input { name: "CODE" data_type: TYPE_STRING dims: 1 }'
PRELOAD = 'parameters { key: "PB_PRELOAD" value { string_value: "initialize" } }'


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("talkers")
    write_model(root, "plain", TALKER, CONFIG)
    write_model(root, "forked", TALKER, CONFIG + PRELOAD)
    return root


@pytest.fixture(scope="module")
def server(root):
    with Server(root, "--log-format=json", "--log-verbose=1") as started:
        yield started
        started.process.terminate()
        started.process.wait()
        last = [line["model"] for line in lines(started) if line["message"] == "goodbye"]
        assert sorted(last) == ["forked", "plain"]


@pytest.fixture(params=["plain", "forked"])
def model(request):
    return request.param


def run(server, model, code, request_id="", headers=None):
    given = {"name": "CODE", "datatype": "BYTES", "shape": [1], "data": [code]}
    body = {"id": request_id, "inputs": [given]}
    return server.request("POST", f"/v2/models/{model}/infer", body, headers)


def lines(server):
    return [json.loads(line) for line in server.log().split("\n")[:-1]]


def line_with(server, model, phrase):
    def matching():
        return [e for e in lines(server) if phrase in e["message"] and e.get("model") == model]

    return wait_until(matching)[-1]


@pytest.mark.parametrize(
    ("code", "level"),
    [
        ("pb_utils.Logger.log_warn({!r})", "WARNING"),
        ("logging.getLogger('own').critical({!r})", "ERROR"),
        ("logging.basicConfig(level=10, format='%(message)s'); logging.debug({!r})", "INFO"),
    ],
)
def test_a_models_records_carry_their_request(server, model, code, level):
    text = f"{level} {FORGERY}"
    assert run(server, model, code.format(text), FORGERY, TRACEPARENT).status == 200
    line = line_with(server, model, text)
    assert line.pop("time").endswith("Z") and line == {
        "level": level,
        "logger": f"pb_runtime.model.{model}",
        "message": text,
        "model": model,
        "version": "1",
        "instance": f"{model}_0",
        "request_id": FORGERY,
        "trace_id": TRACE_ID,
    }


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("print('one', 2)", "one 2"),
        ("print('to stderr', file=sys.stderr)", "to stderr"),
        ("os.write(1, b'native \\xff\\n')", "native \\xff"),
        ("subprocess.run(['echo', 'from a child'])", "from a child"),
        ("print('last words'); os._exit(1)", "last words"),
    ],
)
def test_what_a_model_prints_carries_its_name(server, model, code, text):
    run(server, model, code)
    line = line_with(server, model, text)
    assert (line["message"], line["instance"]) == (text, f"{model}_0")


def test_an_exception_and_a_crash_name_their_request(server, model):
    run(server, model, "1 / 0", "divides")
    assert line_with(server, model, "ZeroDivisionError")["request_id"] == "divides"
    run(server, model, "os.abort()", "aborts")
    line = line_with(server, model, "SIGABRT")
    assert line["message"].endswith("It held 1 request: 'aborts'")
    assert (line["request_id"], line["instance"]) == ("aborts", f"{model}_0")


@pytest.mark.parametrize(("code", "status"), [("pass", "OK"), ("1 / 0", "INTERNAL")])
def test_a_verbose_log_has_a_line_for_each_request(server, code, status):
    run(server, "plain", f"__import__('time').sleep(0.03); {code}", f"is {status}")

    def of_this_request():
        return [each for each in lines(server) if each.get("request_id") == f"is {status}"]

    [line] = wait_until(lambda: [each for each in of_this_request() if each["level"] == "DEBUG"])
    fields = dict(word.split("=") for word in line["message"].split() if "=" in word)
    assert (fields["status"], fields["batch_size"]) == (status, "1")
    assert float(fields["compute_ms"]) >= 30 and float(fields["queue_ms"]) >= 0


def test_a_refused_request_has_a_line_too(server):
    assert run(server, "absent", "pass", "lost").status == 404
    assert line_with(server, "absent", "status=NOT_FOUND")["request_id"] == "lost"


def test_a_signal_handler_may_log_in_the_middle_of_a_flood(server):
    code = """if True:
        import signal
        signal.signal(signal.SIGALRM, lambda *_: logging.warning("tick"))
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        for _ in range(3000):
            logging.warning("x" * 1000)
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    assert run(server, "plain", code).status == 200


def test_what_a_crashing_model_prints_is_never_hidden(server):
    server.request("POST", "/v2/logging", {"log_info": False})
    reply = run(server, "plain", "os.write(2, b'fatal: no disk'); os.abort()")
    line_with(server, "plain", "fatal: no disk")
    server.request("POST", "/v2/logging", {"log_info": True})
    assert b"model.py" in reply.body and b"profiler" not in reply.body


def test_ps_shows_each_stubs_model_and_instance(server, model):
    run(server, model, "print('pids', os.getpid(), os.getppid())")
    own, parent = line_with(server, model, "pids").get("message").split()[1:]

    def title(pid):
        return Path(f"/proc/{pid}/cmdline").read_text().rstrip("\0")

    assert title(own) == f"pb-stub {model}/1 {model}_0"
    assert (title(parent) == "pb-stub forked/1 template") == (model == "forked")


def test_a_text_line_ends_with_its_request_and_nothing_passes_for_a_line(root):
    with Server(root / "plain") as server:
        run(server, "plain", f"pb_utils.Logger.log_info('said'); print({FORGERY!r})", "a\nb")
        wait_until(lambda: "FORGED" in server.log())
        found = server.log().splitlines()
    assert all(line.startswith("I") and "\x1b" not in line for line in found)
    assert any(line.endswith("model.plain] said [request_id='a\\nb']") for line in found)
    assert not any("status=" in line for line in found)
