"""HTTP and gRPC over TLS, with stock clients."""

import json
import ssl
import subprocess
from contextlib import closing
from http.client import HTTPException, HTTPSConnection

import numpy as np
import pytest
from tritonclient import grpc, http

from server import models
from serving import PATIENCE, SERVE, Server, make_certificate, refused, tensors
from support import wait_until


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"))


def test_http_is_served_over_tls_and_only_so(tmp_path, pems):
    key, certificate = pems
    models.write_echo(tmp_path)
    trusting = ssl.create_default_context(cafile=certificate)
    flags = f"--http-server-key={key}", f"--http-server-cert={certificate}"
    with Server(tmp_path, *flags, "--exit-timeout-secs=600") as server:
        with pytest.raises((OSError, HTTPException)):
            server.request("GET", "/v2/health/live")
        options = {"ssl_context_factory": lambda *_, **__: trusting, "ssl_options": {}}
        with http.InferenceServerClient(server.http, ssl=True, **options) as client:
            for array in np.float32([7]), np.arange(5_000_001, dtype=np.float32):
                result = client.infer("echo", tensors("http", {"IN": array}))
                assert np.array_equal(result.as_numpy("OUT"), array)
        with closing(HTTPSConnection(server.http, context=trusting, timeout=PATIENCE)) as plain:
            plain.request("GET", "/v2", headers={"Content-Length": "x"})
            assert plain.getresponse().status == 400
        with closing(HTTPSConnection(server.http, context=trusting, timeout=PATIENCE)) as idle:
            idle.request("GET", "/v2/health/live")
            assert idle.getresponse().status == 200
            server.process.terminate()
            assert server.process.wait(20) == 0  # and not after TLS's own 30 s for a goodbye
        assert "internal error" not in server.log()


@pytest.mark.parametrize("key", [None, "missing.pem", __file__], ids=["none", "missing", "no key"])
def test_a_server_does_not_start_without_the_key_for_its_certificate(tmp_path, pems, key):
    flags = [f"--model-repository={tmp_path}", f"--http-server-cert={pems[1]}"]
    flags += [f"--http-server-key={key}"] if key else []
    done = subprocess.run([*SERVE, *flags], capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 2 and "--http-server-key" in done.stderr


def test_mutual_tls_admits_only_clients_with_a_certificate(tmp_path, pems):
    key, certificate = pems
    flags = [f"--grpc-server-key={key}", "--grpc-use-ssl-mutual=true"]
    flags += [f"--grpc-server-cert={certificate}", f"--grpc-root-cert={certificate}"]
    trusting = {"ssl": True, "root_certificates": certificate}
    with Server(tmp_path, *flags) as server:
        for options in ({}, trusting):
            with grpc.InferenceServerClient(server.grpc, **options) as client, refused("UNAVAIL"):
                client.is_server_live()
        known = {"private_key": key, "certificate_chain": certificate}
        with grpc.InferenceServerClient(server.grpc, **trusting, **known) as client:
            assert client.is_server_live()
        assert "PEER_DID_NOT_RETURN_A_CERTIFICATE" in server.log()


def test_a_stopping_server_leaves_once_its_last_encrypted_reply_is_out(tmp_path, pems):
    key, certificate = pems
    models.write_held(tmp_path)
    trusting = ssl.create_default_context(cafile=certificate)
    flags = f"--http-server-key={key}", f"--http-server-cert={certificate}"
    body = json.dumps({"IN": [1.0] * 500_000, "parameters": {"folder": str(tmp_path)}})
    with (
        Server(tmp_path, *flags, "--exit-timeout-secs=600") as server,
        closing(HTTPSConnection(server.http, context=trusting, timeout=PATIENCE)) as client,
    ):
        client.request("POST", "/v2/models/held/generate", body)
        wait_until((tmp_path / "reached").exists)
        server.process.terminate()
        wait_until(lambda: "stopping" in server.log())
        (tmp_path / "open").touch()
        with client.sock.makefile("rb") as kept_open:
            assert len(json.load(client.getresponse())["OUT"]) == 500_000
            assert server.process.wait(20) == 0 and not kept_open.closed
