import json
import os
import re

import grpc
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from server import models
from serving import refused, tensors
from support import IMPORTS, wait_until, write_model

ONE = {"IN": np.float32([1])}


def index(server):
    return {row.pop("name"): row for row in server.request("POST", "/v2/repository/index").json()}


def test_a_model_is_loaded_and_unloaded_on_request(server, repository, client, protocol):
    name = f"late_{protocol}"
    models.write_echo(repository, name)
    assert index(server)[name] == {}
    client.load_model(name)
    assert index(server)[name] == {"version": "1", "state": "READY"}
    assert client.infer(name, tensors(protocol, ONE)).as_numpy("OUT") == [1]
    client.unload_model(name)
    assert not client.is_model_ready(name)
    assert client.is_server_ready()
    unloaded = {"version": "1", "state": "UNAVAILABLE", "reason": "unloaded"}
    wait_until(lambda: index(server)[name] == unloaded)


def test_a_model_may_come_with_its_request(client, protocol):
    code = IMPORTS + models.source('def answer(request): return {"OUT": given(request) * 2}')
    config = json.dumps({"backend": "python"})
    client.load_model("uploaded", config=config, files={"file:3/model.py": code.encode()})
    assert client.infer("uploaded", tensors(protocol, ONE), "3").as_numpy("OUT") == [2]
    client.unload_model("uploaded")


def test_nothing_is_loaded_from_or_written_outside_the_repository(server, client, tmp_path):
    outside = models.write_echo(tmp_path, "outside")
    for name in (str(outside), f"../{tmp_path.name}/outside", ".."):
        with refused("failed to poll"):
            server.client("grpc").load_model(name)
    for path in (f"file:/../../..{tmp_path}/planted", f"file:1/../../../..{tmp_path}/planted"):
        with refused("a path inside the model"):
            client.load_model("uploaded", config="{}", files={path: b"x"})
    with refused("load failed"):  # the file lands inside the model, which then has no version
        client.load_model("uploaded", config="{}", files={f"file:{tmp_path}/planted": b"x"})
    assert not (tmp_path / "planted").exists()
    assert client.is_server_ready()


def test_readiness_tells_the_truth_while_a_stub_is_down(server, repository, tmp_path):
    source = f"""
        import os

        class TritonPythonModel:
            def initialize(self, args):
                assert not os.path.exists("{tmp_path}/broken")

            def execute(self, requests):
                os.abort()
    """
    write_model(repository, "fragile", source)
    http, rpc = server.client("http"), server.client("grpc")

    def readiness():
        answers = [c.is_model_ready("fragile") for c in (http, rpc)]
        answers += [c.is_server_ready() for c in (http, rpc)]
        with grpc.insecure_channel(server.grpc) as channel:
            answers.append(channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01")
        return {*answers, index(server)["fragile"]["state"] == "READY"}

    http.load_model("fragile")
    assert readiness() == {True}
    (tmp_path / "broken").touch()
    with refused("SIGABRT"):
        http.infer("fragile", [])
    assert readiness() == {False}
    assert http.is_server_live()
    (tmp_path / "broken").unlink()
    wait_until(lambda: readiness() == {True})
    assert server.metric('pb_stub_restarts{model="fragile",version="1"}') >= 1
    http.unload_model("fragile")


def test_metrics_count_what_waits_succeeds_and_fails(server, tmp_path):
    def metric(name, labels=""):
        return server.metric(f'nv_inference_{name}{{model="held",{labels}version="1"}}')

    send = server.client("grpc").async_infer
    options = {"callback": lambda **_: None, "parameters": {"folder": str(tmp_path)}}
    calls = [send("held", tensors("grpc", ONE), **options)]
    wait_until((tmp_path / "reached").exists)
    successes, cancelled = (
        metric("request_success"),
        metric("request_failure", 'reason="CANCELED",'),
    )
    calls += [send("held", tensors("grpc", ONE), **options) for _ in range(2)]
    wait_until(lambda: metric("pending_request_count") == 2)
    calls[2].cancel()
    wait_until(lambda: metric("request_failure", 'reason="CANCELED",') == cancelled + 1)
    (tmp_path / "open").touch()
    wait_until(lambda: metric("request_success") == successes + 2)
    assert metric("pending_request_count") == 0


def test_a_users_text_stays_text_in_metrics_and_logs(server):
    note = 'a"} 1\nE0101 forged\\\x1b[2J\r'
    server.client("http").infer("report", [], parameters={"note": note})
    text = server.request("GET", "/metrics", port="metrics").body.decode()
    families = {family.name: family for family in text_string_to_metric_families(text)}
    assert {"text": note} in [sample.labels for sample in families["notes"].samples]
    *buckets, total, count = (sample.value for sample in families["sizes"].samples)
    assert buckets == [0, count, count]
    assert total >= len(note)
    wait_until(lambda: "\n    E0101 forged\\\\x1b[2J\\r\n" in server.log())


def test_log_settings_change_what_is_logged(server, client, protocol):
    def note(text):
        client.infer("report", [], parameters={"note": f"{text} over {protocol}"})

    client.update_log_settings({"log_warning": False, "log_format": "ISO8601"})
    note("unheard")
    client.update_log_settings({"log_warning": True})
    note("heard")
    with refused("log_format"):
        client.update_log_settings({"log_warning": False, "log_format": "xml"})
    client.update_log_settings({"log_format": "default"})
    assert server.request("GET", "/v2/logging").json()["log_warning"] is True
    line = rf"(?m)^\d{{4}}-\S+Z W .* heard over {protocol}$"
    wait_until(lambda: re.search(line, server.log()))
    assert "unheard" not in server.log()


def test_a_load_carries_a_long_file_whole(client, protocol):
    weights = os.urandom(2 << 20)
    answer = """
        def answer(request):
            return {"OUT": np.fromfile(Path(__file__).with_name("weights"), np.uint8)}
    """
    source = f"{IMPORTS}{models.source(answer)}".encode()
    files = {"file:1/model.py": source, "file:1/weights": weights}
    client.load_model("uploaded", config='{"backend": "python"}', files=files)
    result = client.infer("uploaded", tensors(protocol, {"IN": np.zeros(1)}))
    assert result.as_numpy("OUT").tobytes() == weights
    client.unload_model("uploaded")
