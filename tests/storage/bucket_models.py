"""A repository in a bucket, whose models answer with the digest of their weights."""

import hashlib
import os
import shutil
import uuid
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from storage.bucket_servers import BUCKET, Gateway, environment, s3_store, seaweed

SOURCE = b"""
import hashlib, pathlib
import numpy as np
import triton_python_backend_utils as pb_utils

def execute(requests):
    weights = pathlib.Path(__file__).with_name("weights").read_bytes()
    digest = np.array([hashlib.sha256(weights).hexdigest()], object)
    return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", digest)]) for _ in requests]
"""
CONFIG = b"""
input { name: "X" data_type: TYPE_INT64 dims: 1 }
output { name: "Y" data_type: TYPE_STRING dims: 1 }
"""
INPUTS = {"X": np.array([1])}


def model(name, weights=b"first"):
    files = {"config.pbtxt": CONFIG, "1/model.py": SOURCE, "1/weights": weights}
    return {f"{name}/{path}": content for path, content in files.items()}


def digest(weights):
    return hashlib.sha256(weights).hexdigest()


def answer(runtime, name="m"):
    return runtime.infer(name, INPUTS)["Y"][0].decode()


def served(server, name="m"):
    return server.request("POST", f"/v2/models/{name}/generate", {"X": 1}).json().get("Y")


def cached(pattern):
    return sorted(Path(os.environ["XDG_CACHE_HOME"]).rglob(pattern))


class Repository:
    """Its `url` leads through its `gateway`, and uploads go around that."""

    def __init__(self, gateway):
        self.gateway, self.prefix = gateway, f"latest/{uuid.uuid4().hex}"
        self.url = f"s3://{gateway.address}/{BUCKET}/{self.prefix}"
        self._store = s3_store(gateway.upstream, self.prefix)

    def put(self, files):
        for path, content in files.items():
            self._store.put(path, content)

    def delete(self, paths):
        for path in paths:
            self._store.delete(path)

    def downloads(self):
        """The path of each request for a file since the last call."""
        made, self.gateway.downloads = self.gateway.downloads, []
        return sorted(key.removeprefix(f"{self.prefix}/") for key, _ in made)


@pytest.fixture(autouse=True)
def dummy_environment(tmp_path):
    with patch.dict(os.environ, environment(tmp_path), clear=True):
        yield


@pytest.fixture(scope="module")
def s3_server():
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS; `make test-storage` installs it")
    with seaweed() as address:
        yield address


@pytest.fixture
def bucket(s3_server):
    with Gateway(s3_server) as gateway:
        repository = Repository(gateway)
        repository.put(model("m"))
        yield repository
