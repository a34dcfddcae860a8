import asyncio
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest

import pb_runtime
from serving import Server
from support import is_running, wait_until

RECIPES = Path(__file__).parents[2] / "examples/recipes"


@contextmanager
def running(command):
    """Run a module on a listening socket, where requests wait until it has started."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, port = listener.fileno(), listener.getsockname()[1]
        arguments = [sys.executable, "-m", *command.format(fd=fd).split()]
        server = subprocess.Popen(arguments, cwd=RECIPES, pass_fds=[fd])

    def post(path, body):
        with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, json.load(response)

    with server:
        try:
            yield server, post
        finally:
            server.terminate()


def children(pid):
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):  # the thread has ended
            found += map(int, listing.read_text().split())
    return found


def test_fastapi_serves_its_own_routes_and_kserves_and_leaves_no_stub():
    with running("uvicorn fastapi_app:app --fd {fd}") as (server, post):
        assert post("/normalize", [3, 4]) == (200, [0.6, 0.8])
        assert post("/normalize", [0]) == (400, {"error": "X has no length"})
        inputs = [{"name": "X", "datatype": "FP64", "shape": [2], "data": [0, 2]}]
        status, body = post("/kserve/v2/models/normalize/infer", {"inputs": inputs})
        assert (status, body["outputs"][0]["data"]) == (200, [0, 1])
        [stub] = children(server.pid)
    assert not is_running(stub)


def test_fastapi_keeps_no_route_to_a_closed_runtime():
    app = runpy.run_path(str(RECIPES / "fastapi_app.py"))["app"]

    async def start_and_stop():
        async with app.router.lifespan_context(app):
            assert "/kserve" in [route.path for route in app.routes]

    asyncio.run(start_and_stop())
    assert "/kserve" not in [route.path for route in app.routes]


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_gunicorns_workers_share_one_stub_which_ends_with_it(ending):
    with running("gunicorn --preload --no-control-socket --bind fd://{fd}") as (server, post):
        assert post("/normalize", [3, 4]) == (200, [0.6, 0.8])
        assert post("/normalize", [0]) == (400, {"error": "X has no length"})
        path = Path(tempfile.gettempdir(), f"pb-runtime-{server.pid}.sock")
        with pb_runtime.connect(path) as runtime:
            wait_until(lambda: runtime.status()["connections"] == 5)
            stubs = runtime.status()["models"]["normalize"]["pids"]
            assert [stub for each in children(server.pid) for stub in children(each)] == stubs
            workers = [each for each in children(server.pid) if not children(each)]
            for worker in workers:
                os.kill(worker, signal.SIGKILL)
            wait_until(lambda: not any(map(is_running, workers)))
            assert post("/normalize", [0, 2]) == (200, [0, 1])
            assert runtime.status()["models"]["normalize"]["pids"] == stubs
        server.send_signal(ending)
        wait_until(lambda: not (is_running(stubs[0]) or path.exists()), 60)


def test_gunicorn_ends_when_its_runtime_is_killed():
    with running("gunicorn --workers 1 --no-control-socket --bind fd://{fd}") as (server, post):
        assert post("/normalize", [3, 4]) == (200, [0.6, 0.8])
        [host] = filter(children, children(server.pid))
        os.kill(host, signal.SIGKILL)
        server.wait(60)
    Path(tempfile.gettempdir(), f"pb-runtime-{server.pid}.sock").unlink()


def test_uvicorns_workers_serve_kserve_from_a_servers_models(tmp_path, monkeypatch):
    monkeypatch.setenv("PB_SOCKET", path := str(tmp_path / "s"))
    off = [f"--allow-{name}=false" for name in ("http", "metrics")]
    with (
        Server(RECIPES / "models", f"--listen={path}", *off),
        running("uvicorn kserve_app:app --workers 2 --fd {fd}") as (_, post),
        pb_runtime.connect(path) as runtime,
    ):
        inputs = [{"name": "X", "datatype": "FP64", "shape": [2], "data": [0, 2]}]
        status, body = post("/v2/models/normalize/infer", {"inputs": inputs})
        assert (status, body["outputs"][0]["data"]) == (200, [0, 1])
        wait_until(lambda: runtime.status()["connections"] == 3, 60)
        assert runtime.status()["models"]["normalize"]["successes"] == 1
