"""A real server process on free loopback ports, and clients for it.

with Server(repository, "--model-control-mode=explicit") as server:
    server.client("grpc").infer("echo", tensors("grpc", {"IN": array}))
    status, headers, body = server.request("POST", "/v2/models/echo/generate", {"IN": 1})
"""

import http.client
import json
import mmap
import os
import re
import socket
import subprocess
import sys
import tempfile
from collections import namedtuple
from contextlib import ExitStack, closing
from importlib import import_module
from pathlib import Path

import pytest
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from support import wait_until

SERVE = (sys.executable, "-m", "pb_runtime", "serve")
PROTOCOLS = ("http", "grpc")
PATIENCE = 60  # Seconds. Only a failing test waits this long.

_SERVICES = {"http": "HTTPService", "grpc": "GRPCInferenceService", "metrics": "Metrics Service"}


class Reply(namedtuple("Reply", "status headers body")):
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.json()["error"]

    def events(self):
        """The JSON of each server-sent event."""
        return [
            json.loads(event.removeprefix(b"data: ")) for event in self.body.split(b"\n\n")[:-1]
        ]


class Server:
    """`http`, `grpc` and `metrics` are "host:port". `command` may start a real Triton instead."""

    def __init__(self, repository, *flags, command=SERVE, env=None, wait=True):
        self._opened = ExitStack()
        self._log = self._opened.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        self._services = [name for name in _SERVICES if f"--allow-{name}=false" not in flags]
        self._clients = {}
        # Ours takes port 0 and logs what it got, which no other test can race for.
        ports = [
            f"--{name}-port={0 if command[-1] == 'serve' else free_port()}" for name in _SERVICES
        ]
        self.process = subprocess.Popen(
            [*command, f"--model-repository={repository}", *ports, *flags],
            stdout=self._log,
            stderr=self._log,
            env=env,
        )
        try:
            if wait:
                wait_until(self._has_started, PATIENCE)
        except BaseException:
            self.close()
            raise

    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def client(self, protocol):
        """A stock client, which is closed with the server. Use it from one thread."""
        if protocol not in self._clients:
            self._clients[protocol] = self._opened.enter_context(self.new_client(protocol))
        return self._clients[protocol]

    def new_client(self, protocol):
        return client_module(protocol).InferenceServerClient(getattr(self, protocol))

    def request(self, method, path, body=None, headers=None, port="http"):
        """One plain HTTP request. A dict or a list is sent as JSON."""
        if isinstance(body, (dict, list)):
            body = json.dumps(body).encode()
        with closing(self.connect(port)) as connection:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def connect(self, port="http"):
        return http.client.HTTPConnection(getattr(self, port), timeout=PATIENCE)

    def metric(self, sample):
        """The value of a sample, such as 'nv_inference_count{model="m",version="1"}', or None."""
        text = self.request("GET", "/metrics", port="metrics").body.decode()
        found = re.search(rf"^{re.escape(sample)} (\S+)$", text, re.MULTILINE)
        return float(found[1]) if found else None

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def resident(self):
        """Bytes of memory."""
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return int(pages) * mmap.PAGESIZE

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        return self.process.wait(PATIENCE)

    def close(self):
        try:
            self._opened.close()
            self.stop()
        finally:
            self.process.kill()
            self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def _has_started(self):
        exited = self.process.poll() is not None
        log = self.log()
        assert not exited, f"the server exited with {self.process.returncode}:\n{log}"
        for name in self._services:
            found = re.search(rf"Started {_SERVICES[name]} at \S+:(\d+)\W", log)
            if not found:
                return False
            setattr(self, name, f"127.0.0.1:{found[1]}")
        return True


def serve_after(setup):
    """The command of a server that first runs those statements."""
    program = f"{setup}; import runpy; runpy.run_module('pb_runtime', run_name='__main__')"
    return (sys.executable, "-c", program, "serve")


def client_module(protocol):
    return import_module(f"tritonclient.{protocol}")


def tensors(protocol, arrays):
    """The `InferInput` of each named array."""
    inputs = []
    for name, array in arrays.items():
        dtype = np_to_triton_dtype(array.dtype)
        inputs.append(client_module(protocol).InferInput(name, list(array.shape), dtype))
        inputs[-1].set_data_from_numpy(array)
    return inputs


def refused(phrase):
    return pytest.raises(InferenceServerException, match=phrase)


def make_certificate(folder):
    """The paths of a key, and of a certificate for loopback that it has signed itself."""
    key, certificate = str(folder / "key.pem"), str(folder / "certificate.pem")
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    more = ["-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost", "-keyout", key]
    subprocess.run([*make.split(), *more, "-out", certificate], check=True, capture_output=True)
    return key, certificate


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
