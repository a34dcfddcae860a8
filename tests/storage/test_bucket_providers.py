"""Google's and Azure's URLs, and what no S3 server sends, against a mock."""

import base64
import json
import os
import socketserver
import subprocess
import sys
import threading

import pytest

from pb_runtime import InferenceError, Runtime
from storage.bucket_models import answer, cached, digest, dummy_environment, model  # noqa: F401
from storage.bucket_servers import BUCKET, SECRET, Mock

AZURE_KEY = base64.b64encode(SECRET.encode()).decode()
FORKS = """
import os, sys, pb_runtime
pb_runtime.Runtime(sys.argv[1]).close()
if os.fork() == 0:
    pb_runtime.Runtime(sys.argv[1])
os.wait()
"""


@pytest.fixture
def mock():
    with Mock(model("repo/m")) as mock:
        mock.url = f"s3://{mock.address}/{BUCKET}/repo"
        yield mock


def give_credential_file(folder, content):
    file = folder / "keys.json"
    file.write_text(content if isinstance(content, str) else json.dumps(content))
    os.environ["TRITON_CLOUD_CREDENTIAL_PATH"] = str(file)


@pytest.mark.parametrize("from_file", [False, True])
def test_google_cloud_storage(mock, tmp_path, open_runtime, from_file):
    private_key = subprocess.check_output(["openssl", "genrsa", "2048"], text=True)
    account = {"private_key": private_key, "private_key_id": "1", "client_email": "a@example.com"}
    account["type"] = "service_account"
    key = tmp_path / "account.json"
    key.write_text(json.dumps(account | {"gcs_base_url": f"http://{mock.address}"}))
    if from_file:
        give_credential_file(tmp_path, {"gs": {"": "absent.json", f"gs://{BUCKET}": str(key)}})
    os.environ["GOOGLE_APPLICATION_CREDENTIALS"] = "absent.json" if from_file else str(key)
    os.environ["TRITON_GCS_MOUNT_DIRECTORY"] = str(tmp_path / "mount")
    assert answer(open_runtime(f"gs://{BUCKET}/repo")) == digest(b"first")
    assert all(headers["Authorization"].startswith("Bearer ey") for headers in mock.headers)
    assert len(list((tmp_path / "mount").rglob("weights"))) == 1


@pytest.mark.parametrize("from_file", [False, True])
def test_azure_storage(mock, tmp_path, open_runtime, from_file):
    os.environ["AZURE_STORAGE_ENDPOINT"] = f"http://{mock.address}"
    if from_file:
        entry = {"account_str": "shop", "account_key": AZURE_KEY}
        give_credential_file(tmp_path, {"as": {"as://shop/": entry}})
    os.environ["AZURE_STORAGE_ACCOUNT"] = "other" if from_file else "shop"
    os.environ["AZURE_STORAGE_KEY"] = "not base64" if from_file else AZURE_KEY
    assert answer(open_runtime(f"as://shop/{BUCKET}/repo")) == digest(b"first")
    assert all(headers["Authorization"].startswith("SharedKey shop:") for headers in mock.headers)


def test_a_sas_token_is_sent_and_is_in_no_error(mock, open_runtime):
    os.environ["AZURE_STORAGE_ENDPOINT"] = f"http://{mock.address}"
    os.environ["AZURE_STORAGE_SAS_TOKEN"] = "sv=1&sig=hunter2%3D"
    runtime = open_runtime(f"as://shop/{BUCKET}/repo")
    assert all("sig=hunter2" in path for path in mock.paths)
    for reply in (None, (403, {}, b"")):
        mock.answer = lambda request, reply=reply: reply
        with pytest.raises(InferenceError, match=r"no answer|access was refused") as refused:
            runtime.load("m")
        assert "hunter2" not in str(refused.value)


def test_a_session_token_and_a_region_are_sent(mock, open_runtime):
    os.environ.update(AWS_SESSION_TOKEN="dummy-token", AWS_DEFAULT_REGION="eu-north-1")
    open_runtime(mock.url)
    assert mock.headers[0]["X-Amz-Security-Token"] == "dummy-token"
    assert "/eu-north-1/s3/" in mock.headers[0]["Authorization"]


def test_a_public_bucket_needs_no_keys(mock, open_runtime):
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    assert answer(open_runtime(mock.url)) == digest(b"first")
    assert not any("Authorization" in headers for headers in mock.headers)


def test_an_entry_with_no_key_is_blamed_and_not_the_variable_that_it_replaces(mock, tmp_path):
    give_credential_file(tmp_path, {"s3": {"": {"access_key_id": "a", "secret_access_key": "b"}}})
    mock.answer = lambda request: (403, {}, b"")
    with pytest.raises(InferenceError, match=r'none, since its entry in .*json has no "key_id"'):
        Runtime(mock.url)


def test_an_aws_profile_may_be_saved_on_windows(mock, open_runtime):
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    with open(os.environ["AWS_SHARED_CREDENTIALS_FILE"], "w", encoding="utf-8-sig") as file:
        file.write("[default]\r\naws_access_key_id = dummy-id\r\naws_secret_access_key = b\r\n")
    open_runtime(mock.url)
    assert "Credential=dummy-id/" in mock.headers[0]["Authorization"]


def test_https_to_a_plain_server_is_named():
    class Refusal(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(1 << 16)
            self.request.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Refusal) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with pytest.raises(InferenceError, match="does not speak HTTPS"):
            Runtime(f"s3://https://127.0.0.1:{server.server_address[1]}/{BUCKET}")
        server.shutdown()


def test_a_reply_that_quotes_a_secret_is_not_repeated(mock):
    os.environ["AWS_SESSION_TOKEN"] = "dummy-token"
    mock.answer = lambda request: (400, {}, f"<Code>Expired</Code>{request.headers}".encode())
    with pytest.raises(InferenceError, match="400 Bad Request, Expired") as refused:
        Runtime(mock.url)
    assert "dummy" not in str(refused.value)


@pytest.mark.parametrize("path", ["m/../../../../../../../escaped", "m/1/../escaped", "{}/escaped"])
def test_a_key_cannot_leave_the_cache(mock, tmp_path, path):
    mock.files[f"repo/{path.format(tmp_path)}"] = b"text"
    with pytest.raises(InferenceError, match=r"the key 'repo/.*escaped' cannot be a file's path"):
        Runtime(mock.url)
    assert not list(tmp_path.rglob("escaped"))


def test_markers_of_folders_and_neighbouring_prefixes_are_no_files(mock, open_runtime):
    markers = ("repo/", "repo/m/", "repo/m/1/", "repo/m/1/empty/", "repo/.trash/")
    mock.files |= dict.fromkeys(markers, b"") | model("repo-old/other")
    runtime = open_runtime(mock.url)
    assert (answer(runtime), list(runtime.status()["models"])) == (digest(b"first"), ["m"])
    assert [folder.is_dir() for folder in cached("empty")] == [True]


def test_a_model_that_is_long_unused_leaves_the_cache_unless_it_runs(mock, open_runtime):
    mock.files |= model("repo/unused", b"unused") | model("repo/new", b"new")
    open_runtime(f"{mock.url}/m")
    Runtime(f"{mock.url}/unused").close()
    for mark in cached("in-use"):
        os.utime(mark, (0, 0))
    open_runtime(f"{mock.url}/new")
    assert {copy.read_bytes() for copy in cached("weights")} == {b"first", b"new"}


def test_a_cache_that_cannot_be_written_says_how_to_move_it(mock, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(InferenceError, match=r"Not a directory.*TRITON_AWS_MOUNT_DIRECTORY"):
        Runtime(mock.url)


@pytest.mark.parametrize("form", ["{}", "http://{} ", "http://id:hunter2@{}"])
def test_a_malformed_endpoint_is_named(mock, form):
    os.environ["AWS_ENDPOINT_URL"] = form.format(mock.address)
    with pytest.raises(InferenceError, match=r"^AWS_ENDPOINT_URL must have the form"):
        Runtime(f"s3://{BUCKET}/repo")


def test_a_fork_is_refused_where_it_would_hang(mock):
    done = subprocess.run([sys.executable, "-c", FORKS, mock.url], capture_output=True, text=True)
    assert "in a fork of a process that has read a bucket" in done.stderr


@pytest.mark.parametrize(
    ("url", "extra"), [("s3://b/path", "s3"), ("gs://b", "gcs"), ("as://account/b", "azure")]
)
def test_a_missing_extra_is_named(monkeypatch, tmp_path, url, extra):
    give_credential_file(tmp_path, {})  # so that no request can be made
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(InferenceError, match=rf"pip install 'pb-runtime\[{extra}\]'"):
        Runtime(url)


@pytest.mark.parametrize(
    "url",
    [
        *("s3://", "s3://id:hunter2@bucket/path", "s3://bucket/a/../hunter2", "gs:///hunter2"),
        *("s3://https://hunter2/bucket", "as://account/b/path?sig=hunter2", "as://hunter2"),
        *("https://hunter2@example.com/models", "s3://127.0.0.1:99999/hunter2"),
    ],
)
def test_a_malformed_url_gets_the_right_form_and_is_not_shown(tmp_path, url):
    give_credential_file(tmp_path, {})
    with pytest.raises(InferenceError, match=r"must have the form|give a local path") as refused:
        Runtime(url)
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ('{"s3": {"": {"secret_key": "hunter2",}}}', "is not JSON: .* line 1"),
        (["hunter2"], "must hold a JSON object"),
        ({"s3": {"s3://other": {"secret_key": "hunter2"}}}, 'has no "s3" entry for s3://127'),
        ({"s3": {"": "hunter2"}}, "must be an object of strings"),
        ({"s3": {"": {"secret_key": "hunter2"}}}, "only one of S3's key id and secret key"),
        ({"s3": {"": {"key_id": "a\nb", "secret_key": "hunter2"}}}, "key_id in .* line break"),
        ({"s3": {"": {"profile": "absent"}}}, "profile 'absent' does not exist"),
    ],
)
def test_a_faulty_credential_file_is_explained_and_not_shown(mock, tmp_path, content, problem):
    give_credential_file(tmp_path, content)
    with pytest.raises(InferenceError, match=problem) as refused:
        Runtime(mock.url)
    assert "hunter2" not in str(refused.value)
