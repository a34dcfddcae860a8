"""The command: its flags, its start, and its end."""

import argparse
import os
import queue
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from backends.graphs import write_onnx
from pb_runtime.cli import main
from pb_runtime.cli.serve import flags as serve_flags
from pb_runtime.cli.serve.launch import from_flags
from server import models
from serving import PATIENCE, PROTOCOLS, Server, refused, tensors
from support import is_running, wait_until, write_model

ONE = {"IN": np.float32([1])}
HTTP_ONLY = ("--allow-grpc=false", "--allow-metrics=false")


def launch(*flags):
    parser = argparse.ArgumentParser()
    serve_flags.add_arguments(parser)
    return from_flags(parser.parse_args(["--model-repository", "models", *flags]))


def stubs(server):
    tasks = Path(f"/proc/{server.process.pid}/task")
    return [int(pid) for file in tasks.glob("*/children") for pid in file.read_text().split()]


def held(server, folder):
    return server.request("POST", "/v2/models/held/generate", {"IN": 1, "folder": str(folder)})


def test_the_default_is_loopback_with_shared_memory_and_no_model_control():
    chosen = launch()
    addresses = [each.text() for each in (chosen.http, chosen.grpc, chosen.metrics)]
    assert addresses == ["127.0.0.1:8000", "127.0.0.1:8001", "127.0.0.1:8002"]
    assert not chosen.settings.no_shared_memory
    assert "if polling is enabled" in chosen.settings.no_model_control


@pytest.mark.parametrize(
    ("flags", "allowed"),
    [
        ("--http-address=0.0.0.0", False),
        ("--grpc-address ::", False),
        ("--http-address=0.0.0.0 --allow-client-shm", True),
        ("--grpc-address=0.0.0.0 --allow-grpc off", True),
        ("--http-address=::1 --metrics-address=0.0.0.0", True),
        ("--allow-client-shm false", False),
    ],
)
def test_shared_memory_beyond_loopback_needs_its_flag(flags, allowed):
    assert (not launch(*flags.split()).settings.no_shared_memory) == allowed


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--grpc-use-ssl=1", "needs --grpc-server-cert"),
        ("--grpc-use-ssl-mutual=1", "needs --grpc-root-cert"),
        ("--http-restricted-api=helth:k=v", "'helth' is not one of"),
        ("--grpc-restricted-protocol=health", "KEY=VALUE"),
        ("--http-restricted-api=health:k=v --http-restricted-api=health:a=b", "twice"),
        ("--http-restricted-apis=health:k=v", "unrecognized"),
        ("--http-header-forward-pattern=(", "not a regular expression"),
        ("--backend-config=python", "takes [BACKEND,]KEY=VALUE"),
        ("--backend-config=default-max-batch-size=-1", "must be a whole number"),
        ("--load-model=a", "needs --model-control-mode=explicit"),
        ("--allow-http=no", "expected true or false"),
        ("--allow-http=0 --allow-grpc=0", "nothing can be served"),
        ("--model-repository=ftp://models", "give a local path, or a URL"),
    ],
)
def test_a_flag_that_cannot_take_effect_stops_the_start(flags, phrase, capsys, monkeypatch):
    monkeypatch.setattr("pb_runtime.cli.serve.launch.open_logs", lambda flags: None)
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "--model-repository=absent", *flags.split()])
    assert phrase in capsys.readouterr().err


def test_a_missing_extra_is_named(capsys, monkeypatch):
    monkeypatch.setattr("pb_runtime.server.find_spec", lambda name: None)
    assert main(["serve", "--model-repository=absent"]) == 1
    assert "pb-runtime[server]" in capsys.readouterr().err


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """Two repositories, one of them empty, a model that does not load, and every restriction."""
    root = tmp_path_factory.mktemp("guarded")
    models.write_held(root)
    write_model(root, "broken", "raise ValueError('no good')")
    threads = 'parameters { key: "intra_op_thread_count" value { string_value: "1" } }'
    write_onnx(root, "net", "(float[N, 3] X) => (float[N, 3] Y) { Y = Neg(X) }", threads)
    flags = [
        *("--model-repository", str(tmp_path_factory.mktemp("empty"))),
        *("--exit-on-error", "false", "--id=ours", "--max-queue-size=1", "--max-json-depth=4"),
        "--http-restricted-api=metadata,shared-memory:Admin-Key=s=1",
        "--grpc-restricted-protocol=metadata,inference:Admin-Key=s=1",
        *("--pinned-memory-pool-byte-size", "1", "--backend-config=python,token=secret"),
        "--backend-config=onnxruntime,default-max-batch-size=0",
        "--backend-config=default-max-batch-size=8",
        "--backend-config=onnxruntime,intra_op_thread_count=2",
        "--backend-config=python,shm-default-byte-size=1",
        "--metrics-config=counter_latencies=false",
    ]
    with Server(root, *flags) as server:
        yield server


def test_a_restricted_api_needs_its_header(guarded, protocol):
    client = guarded.client(protocol)
    header = "admin-key" if protocol == "http" else "triton-grpc-protocol-admin-key"
    for headers in ({}, {header: "s"}):
        with refused(f"is restricted, expecting header '{header}'"):
            client.get_server_metadata(headers=headers)
    assert "ours" in str(client.get_server_metadata(headers={header: "s=1"}))
    assert client.is_server_live()


def test_a_restriction_covers_streams_and_the_names_of_regions(guarded, shared):
    errors = queue.SimpleQueue()
    with guarded.new_client("grpc") as client:
        client.start_stream(lambda result, error: errors.put(error))
        assert "is restricted" in errors.get(timeout=PATIENCE).message()
        memory = shared(4).register(client)
    tensor = tensors("http", ONE)[0].set_shared_memory("guess", 4)
    with refused("Unable to find shared memory region") as caught:
        guarded.client("http").infer("held", [tensor])
    assert memory.name not in caught.value.message()


def test_a_failed_model_leaves_the_others_served_and_the_server_not_ready(guarded, protocol):
    client = guarded.client(protocol)
    assert client.is_model_ready("held")
    assert not client.is_server_ready()
    assert "no good" in str(client.get_model_repository_index())
    with refused("not allowed if polling is enabled"):
        client.load_model("held")


def test_meaningless_flags_get_a_warning_without_their_values(guarded):
    assert "--pinned-memory-pool-byte-size is not supported" in guarded.log()
    assert "--backend-config=python,token is not supported" in guarded.log()
    assert "secret" not in guarded.log()
    assert "up to --arena-limit" in guarded.log()


def test_a_backends_setting_beats_a_general_one_and_yields_to_a_models(guarded):
    config = guarded.client("http").get_model_config("net")
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (0, [-1, 3])
    assert config["parameters"]["intra_op_thread_count"] == {"string_value": "1"}
    assert not guarded.client("http").get_model_config("held")["parameters"]


def test_limits_follow_their_flags(guarded, tmp_path):
    assert "more than 4 levels" in guarded.request("POST", "/v2/logging", {"a": [[[[]]]]}).error
    assert guarded.metric('nv_inference_queue_duration_us{model="held",version="1"}') is None
    pending = 'nv_inference_pending_request_count{model="held",version="1"}'
    with ThreadPoolExecutor(2) as pool:
        try:
            replies = [pool.submit(held, guarded, tmp_path)]
            wait_until((tmp_path / "reached").exists)
            replies.append(pool.submit(held, guarded, tmp_path))
            wait_until(lambda: guarded.metric(pending) == 1)
            over = held(guarded, tmp_path)
        finally:
            (tmp_path / "open").touch()
    assert [reply.result().status for reply in replies] == [200, 200]
    assert (over.status, "Exceeds maximum queue size" in over.error) == (503, True)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_port_in_use_is_named(tmp_path, protocol):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Server(tmp_path, f"--{protocol}-port={port}", wait=False) as server:
            assert server.process.wait(PATIENCE) == 1
            assert f"cannot listen on 127.0.0.1:{port}" in server.log()


def test_a_model_that_fails_to_load_ends_the_server(tmp_path):
    write_model(tmp_path, "broken", "raise ValueError('no good')")
    with Server(tmp_path, *HTTP_ONLY, wait=False) as server:
        assert server.process.wait(PATIENCE) == 1
        assert "no good" in server.log()


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_sigterm_finishes_open_requests_and_waits_for_nothing_idle(tmp_path):
    """With this exit timeout, waiting for anything idle outlasts the test."""
    root = tmp_path / "models"
    models.write_held(root)
    models.write_total(root)
    events = queue.SimpleQueue()
    with (
        Server(root, "--exit-timeout-secs=3600") as server,
        closing(server.connect()) as idle,
        server.new_client("grpc") as client,
        ThreadPoolExecutor(1) as pool,
    ):
        idle.request("GET", "/v2")
        idle.getresponse().read()
        client.start_stream(lambda result, error: events.put(error))
        abandoned = tensors("grpc", dict.fromkeys("ABC", np.ones((1, 4), np.int64)))
        client.async_stream_infer("total", abandoned, sequence_id=1, sequence_start=True)
        assert events.get(timeout=PATIENCE) is None
        reply, pids = pool.submit(held, server, tmp_path), stubs(server)
        wait_until((tmp_path / "reached").exists)
        server.process.terminate()
        assert "shutting down" in events.get(timeout=PATIENCE).message()
        (tmp_path / "open").touch()
        assert reply.result().json()["OUT"] == 1
        assert server.process.wait(PATIENCE) == 0
        assert len(pids) == 2
        assert not any(map(is_running, pids))


def test_a_request_that_never_ends_does_not_hold_up_the_exit(tmp_path):
    answer = f"def answer(request): Path('{tmp_path}/reached').touch(); time.sleep(3600)"
    write_model(tmp_path / "models", "stuck", models.source(answer))
    with (
        Server(tmp_path / "models", "--exit-timeout-secs=1", *HTTP_ONLY) as server,
        closing(server.connect()) as unfinished,
        ThreadPoolExecutor(1) as pool,
    ):
        unfinished.request("POST", "/v2/models/stuck/infer", b"{", {"Content-Length": 2})
        reply = pool.submit(server.request, "POST", "/v2/models/stuck/generate", {})
        wait_until((tmp_path / "reached").exists)
        assert server.stop() == 0
        assert reply.result().status == 503
        assert "Traceback" not in server.log()


def test_a_log_that_nobody_reads_does_not_hold_up_the_exit(tmp_path):
    os.mkfifo(pipe := tmp_path / "log")
    models.write_echo(tmp_path / "models")
    flags = (f"--log-file={pipe}", "--exit-timeout-secs=0", *HTTP_ONLY)
    with (
        open(pipe, "r+b", buffering=0) as log,
        Server(tmp_path / "models", *flags, wait=False) as server,
    ):
        next(line for line in log if b"Started HTTPService" in line)
        [pid] = stubs(server)
        os.set_blocking(log.fileno(), False)
        while log.write(b"x"):
            pass
        assert server.stop() == 0
        wait_until(lambda: not is_running(pid))


def test_sigterm_interrupts_a_load(tmp_path):
    source = f"import pathlib, time; pathlib.Path('{tmp_path}/reached').touch(); time.sleep(3600)"
    write_model(tmp_path / "models", "slow", source)
    with Server(tmp_path / "models", "--exit-timeout-secs=1", *HTTP_ONLY, wait=False) as server:
        wait_until((tmp_path / "reached").exists)
        assert server.stop() == 0
        assert "Traceback" not in server.log()


def test_a_polled_server_that_is_killed_leaves_nothing_behind(tmp_path):
    flags = ("--model-control-mode=poll", "--repository-poll-secs=0.05", *HTTP_ONLY)
    with Server(tmp_path, *flags) as server:
        models.write_echo(tmp_path)
        wait_until(lambda: server.client("http").is_model_ready("echo"))
        server.client("http").infer("echo", tensors("http", {"IN": np.ones(1 << 18, "f4")}))
        [pid] = stubs(server)
        for process in (pid, server.process.pid):
            assert "/dev/shm" not in Path(f"/proc/{process}/maps").read_text()
        os.kill(server.process.pid, signal.SIGKILL)
        wait_until(lambda: not is_running(pid))


def test_memory_goes_back_after_large_requests(tmp_path):
    models.write_echo(tmp_path)
    with Server(tmp_path) as server:
        before = server.resident()
        for protocol in PROTOCOLS:
            large = tensors(protocol, {"IN": np.ones(8 << 20, "f4")})
            server.client(protocol).infer("echo", large)
        wait_until(lambda: server.resident() < before + (12 << 20))
