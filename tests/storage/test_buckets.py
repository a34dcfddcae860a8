"""A repository in SeaweedFS, through each way in that takes a path."""

import json
import os
import pty
import subprocess
import sys
import threading
from contextlib import suppress

import numpy as np
import pytest

from pb_runtime import InferenceError, Runtime
from serving import PATIENCE, Server
from storage.bucket_models import (  # noqa: F401
    CONFIG,
    INPUTS,
    answer,
    bucket,
    cached,
    digest,
    dummy_environment,
    model,
    s3_server,
    served,
)
from storage.bucket_servers import BUCKET, KEY_ID, SECRET
from support import wait_until

# ruff: noqa: F811

LARGE = np.random.default_rng(0).bytes(20 << 20)  # three ranges
POLL = ("--model-control-mode=poll", "--repository-poll-secs=0.1")
EXPLICIT = ("--model-control-mode=explicit", "--load-model=m")
SMOKE = (sys.executable, "-m", "pb_runtime", "smoke")
ENSEMBLE = b"""platform: "ensemble"
ensemble_scheduling { step {
  model_name: "m" model_version: -1
  input_map { key: "X" value: "X" } output_map { key: "Y" value: "Y" }
} }"""


def is_weights(request):
    return request.key.endswith("weights")


def is_ready(server):
    return server.request("GET", "/v2/health/ready").status == 200


def index(server):
    return {row["name"]: row for row in server.request("POST", "/v2/repository/index").json()}


@pytest.mark.parametrize("form", ["{}", "{}/", "{}/m", "{}//m/"])
def test_a_repository_or_one_model_loads(bucket, open_runtime, form):
    assert answer(open_runtime(form.format(bucket.url))) == digest(b"first")


def test_the_endpoint_may_have_a_scheme_or_come_from_a_variable(bucket, open_runtime):
    os.environ["AWS_ENDPOINT_URL"] = f"http://{bucket.gateway.address}"
    for url in (bucket.url.replace("s3://", "s3://http://"), f"s3://{BUCKET}/{bucket.prefix}"):
        assert answer(open_runtime(url)) == digest(b"first")


def test_the_copy_is_the_models_folder(bucket, open_runtime):
    names = ("a b+c.txt", "100%.txt", "%2e%2e", "naïve/語.txt", "q?#[1]~*", ".hidden", "a/b/c/d/e")
    files = {name: name.encode() for name in names} | {"__init__.py": b"", "tool": b"#!/bin/sh"}
    bucket.put({f"m/1/{name}": content for name, content in files.items()})
    open_runtime(bucket.url)
    (script,) = cached("model.py")
    assert {name: (script.parent / name).read_bytes() for name in files} == files
    assert os.access(script.parent / "tool", os.X_OK)


def test_a_later_start_downloads_only_what_has_changed(bucket):
    def start():
        with Runtime(bucket.url) as runtime:
            return answer(runtime), bucket.downloads()

    assert start() == (digest(b"first"), sorted(model("m")))
    assert start() == (digest(b"first"), [])
    bucket.put({"m/1/weights": b"other"})  # of the same size
    assert start() == (digest(b"other"), ["m/1/weights"])
    for copy in cached("weights"):
        copy.write_bytes(b"spoilt")
    assert start() == (digest(b"other"), ["m/1/weights"])


def test_the_ranges_of_a_large_file_come_side_by_side(bucket, open_runtime):
    bucket.put({"m/1/weights": LARGE})
    together = threading.Barrier(3, timeout=PATIENCE)
    bucket.gateway.allows = lambda request: not is_weights(request) or together.wait() >= 0
    assert answer(open_runtime(bucket.url)) == digest(LARGE)


@pytest.mark.parametrize("ending", ["kill", "terminate"])
def test_an_interrupted_download_is_never_served(bucket, open_runtime, ending):
    bucket.put({"m/1/weights": LARGE})
    released = threading.Event()
    # With only its middle missing, the file has its full size.
    bucket.gateway.allows = lambda request: (
        not request.headers.get("Range", "").startswith(f"bytes={8 << 20}-") or released.wait()
    )
    with Server(bucket.url, wait=False) as server:
        wait_until(lambda: [f for f in cached("weights") if f.stat().st_size == len(LARGE)])
        wait_until(lambda: [f for f in cached("journal") if f.read_text().count("\n") == 2])
        getattr(server.process, ending)()
        assert server.process.wait(PATIENCE) == (-9 if ending == "kill" else 0)
    released.set()
    bucket.downloads()
    assert answer(open_runtime(bucket.url)) == digest(LARGE)
    assert set(bucket.downloads()) == {"m/1/weights"}
    assert len(cached("weights")) == 1


def test_a_file_that_changes_in_its_download_fails_the_load(bucket):
    bucket.gateway.allows = lambda r: not (is_weights(r) and bucket.put({"m/1/weights": b"other"}))
    with pytest.raises(InferenceError, match="m/1/weights: it has changed since it was listed"):
        Runtime(bucket.url)


def test_processes_share_the_cache_and_keep_each_others_copies(bucket):
    with Server(bucket.url, *EXPLICIT, wait=False) as one, Server(bucket.url, *EXPLICIT) as other:
        wait_until(one._has_started, PATIENCE)
        assert bucket.downloads() == sorted(model("m"))
        for weights in (b"second", b"third"):
            other.client("http").unload_model("m")
            wait_until(lambda: index(other)["m"]["state"] == "UNAVAILABLE")
            bucket.put({"m/1/weights": weights})
            other.client("http").load_model("m")
            assert (served(one), served(other)) == (digest(b"first"), digest(weights))
            assert {copy.read_bytes() for copy in cached("weights")} == {b"first", weights}


def test_a_failed_reload_leaves_the_old_model_its_files(bucket, open_runtime):
    runtime = open_runtime(bucket.url)
    for weights in (b"second", b"third"):
        bucket.put({"m/1/weights": weights, "m/config.pbtxt": b"nonsense"})
        with pytest.raises(InferenceError, match=r"m/config\.pbtxt:1"):
            runtime.load("m")
        assert answer(runtime) == digest(b"first")
        assert {copy.read_bytes() for copy in cached("weights")} == {b"first", weights}


def test_polling_follows_the_bucket(bucket):
    with Server(bucket.url, *POLL) as server:
        bucket.put({"m/1/weights": b"other"} | model("added"))
        wait_until(lambda: served(server) == digest(b"other"))
        wait_until(lambda: served(server, "added") == digest(b"first"))
        bucket.delete(model("m"))
        wait_until(lambda: index(server)["m"]["state"] == "UNAVAILABLE")


def test_explicit_mode_downloads_only_the_models_that_are_asked_for(bucket):
    bucket.put(model("idle"))
    with Server(bucket.url, *EXPLICIT) as server:
        bucket.put(model("added", b"other"))
        assert list(index(server)) == ["added", "idle", "m"]
        server.client("grpc").load_model("added")
        assert served(server, "added") == digest(b"other")
        assert bucket.downloads() == sorted(model("added") | model("m"))


def test_an_outage_leaves_models_serving_and_polling_goes_on_after_it(bucket):
    with Server(bucket.url, *POLL) as server:
        bucket.gateway.allows = lambda request: False
        wait_until(lambda: f"no answer from http://{bucket.gateway.address}" in server.log())
        assert (served(server), is_ready(server)) == (digest(b"first"), True)
        assert index(server)["m"]["state"] == "READY"

        bucket.put({"m/1/weights": b"other"})
        bucket.gateway.allows = lambda request: not is_weights(request)
        wait_until(lambda: "cannot download" in server.log())
        assert (served(server), is_ready(server)) == (digest(b"first"), True)

        bucket.gateway.allows = lambda request: True
        wait_until(lambda: served(server) == digest(b"other"))
        assert SECRET not in server.log()


def test_a_reload_in_an_outage_fails_and_changes_nothing(bucket, open_runtime):
    runtime = open_runtime(bucket.url)
    bucket.gateway.allows = lambda request: False
    with pytest.raises(InferenceError, match=r"cannot list s3://.*: no answer from"):
        runtime.load("m")
    assert answer(runtime) == digest(b"first")


def test_a_server_whose_download_has_failed_is_not_ready_until_it_succeeds(bucket):
    bucket.gateway.allows = lambda request: not is_weights(request)
    with Server(bucket.url, *POLL, "--exit-on-error=false") as server:
        assert not is_ready(server)
        wait_until(lambda: "cannot download" in index(server)["m"].get("reason", ""))
        bucket.gateway.allows = lambda request: True
        wait_until(lambda: served(server) == digest(b"first"))
        assert is_ready(server)


def test_smoke_finds_an_ensembles_steps_beside_it(bucket):
    bucket.put({"pipeline/config.pbtxt": CONFIG + ENSEMBLE})
    done = subprocess.run([*SMOKE, f"{bucket.url}/pipeline", "--json"], capture_output=True)
    assert json.loads(done.stdout)["passed"], done.stdout
    assert f"downloading {bucket.url}/m: 3 files" in done.stderr.decode()


def test_a_terminal_shows_a_bar(bucket):
    bucket.put({"m/1/weights": LARGE})
    ours, theirs = pty.openpty()
    variables = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen([*SMOKE, bucket.url], stderr=theirs, env=variables) as smoke:
        os.close(theirs)
        screen = b""
        with open(ours, "rb", 0) as terminal, suppress(OSError):  # at its end
            while text := terminal.read(4096):
                screen += text
    assert smoke.returncode == 0
    assert b"/21.0 MB" in screen


def test_a_stand_in_gets_the_real_config_and_none_of_the_weights(bucket, model_runtime):
    runtime = model_runtime(bucket.url, stand_ins={"m": lambda X: {"Y": np.array([b"fake"])}})
    assert answer(runtime) == "fake"
    with pytest.raises(InferenceError, match="INT64"):
        runtime.infer("m", {"X": INPUTS["X"].astype(np.float32)})
    assert bucket.downloads() == ["m/config.pbtxt"]
    assert answer(model_runtime(bucket.url)) == digest(b"first")


def test_a_config_is_chosen_by_name(bucket, open_runtime):
    bucket.put({"m/configs/wide.pbtxt": CONFIG.replace(b"INT64 dims: 1", b"INT64 dims: 2")})
    assert open_runtime(bucket.url, model_config_name="wide").infer("m", {"X": np.array([1, 2])})


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("s3://{host}/absent/path", r"absent/path: it does not exist \(404.*NoSuchBucket"),
        ("{url}/absent", "absent does not exist: no key starts with that path"),
        ("{url}/m/1", "one level too deep.* pass s3://.*/m$"),
        ("{url}/m/1/model.py", "must be a folder"),
    ],
)
def test_a_wrong_url_says_what_is_wrong(bucket, url, problem):
    with pytest.raises(InferenceError, match=problem):
        Runtime(url.format(url=bucket.url, host=bucket.gateway.address))


@pytest.mark.parametrize(
    ("key_id", "secret", "problem"),
    [
        (KEY_ID, "wrong-secret", r"SignatureDoesNotMatch\); credentials: the environment"),
        ("unknown", "wrong-secret", "InvalidAccessKeyId"),
        ("", "", "refused .* since AWS_ACCESS_KEY_ID is not set"),
    ],
)
def test_bad_keys_are_named_as_the_cause_and_are_not_shown(bucket, key_id, secret, problem):
    os.environ.update(AWS_ACCESS_KEY_ID=key_id, AWS_SECRET_ACCESS_KEY=secret)
    with pytest.raises(InferenceError, match=problem):
        Runtime(bucket.url)
    with Server(bucket.url, "--log-verbose=1", wait=False) as server:
        assert server.process.wait(PATIENCE) == 1
        assert "access was refused" in server.log()
        assert "wrong-secret" not in server.log()


def test_the_longest_prefix_in_the_credential_file_replaces_the_variables(bucket, tmp_path):
    wrong = {"key_id": KEY_ID, "secret_key": "wrong"}
    right = {"key_id": f"{KEY_ID}\n", "secret_key": f"{SECRET}\n", "region": "", "profile": ""}
    entries = {"": wrong, bucket.url: right, f"{bucket.url}/m/1": wrong, "s3://": wrong}
    (file := tmp_path / "keys.json").write_text(json.dumps({"s3": entries}))
    os.environ.update(TRITON_CLOUD_CREDENTIAL_PATH=str(file), AWS_SECRET_ACCESS_KEY="wrong")
    with Runtime(bucket.url) as runtime:
        assert answer(runtime) == digest(b"first")


def test_an_aws_profile_gives_the_keys(bucket, tmp_path, open_runtime):
    keys = f"[work]\naws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}\n"
    (tmp_path / "aws-credentials").write_text(keys)
    os.environ.update(AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY="", AWS_PROFILE="work")
    assert answer(open_runtime(bucket.url)) == digest(b"first")
