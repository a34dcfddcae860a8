"""Object stores on loopback: SeaweedFS, a gateway that watches and breaks the way to it, and a
mock for the keys and the protocols that SeaweedFS does not have."""

import hashlib
import http.client
import json
import os
import re
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

from obstore.store import S3Store

KEY_ID, SECRET = "dummy-key-id", "dummy-secret-key"
BUCKET = "models"

_CLOUD = ("AWS_", "GOOGLE_", "AZURE_", "TRITON_")


def environment(home):
    """Dummy keys in place of the user's own, no metadata look-up, and a cache in `home`."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_CLOUD)}
    return kept | {
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": f"{home}/aws-config",
        "AWS_SHARED_CREDENTIALS_FILE": f"{home}/aws-credentials",
        "XDG_CACHE_HOME": f"{home}/cache",
    }


@contextmanager
def seaweed():
    """The "host:port" of an S3 server that has `BUCKET`, and takes only the dummy keys."""
    with tempfile.TemporaryDirectory(prefix="pb-weed-") as folder:
        credentials = [{"accessKey": KEY_ID, "secretKey": SECRET}]
        identity = {"name": "tester", "credentials": credentials, "actions": ["Admin"]}
        Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
        parts = ("master", "volume", "filer", "s3")
        ports = _free_ports([f"{part}.{kind}" for part in parts for kind in ("port", "port.grpc")])
        command = [
            *("weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=256"),
            *("-volume.max=100", "-volume.minFreeSpace=0", "-filer.localSocket=filer.sock"),
            *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        with Path(folder, "log").open("w") as log:
            variables = {"PATH": os.environ["PATH"], "HOME": folder, "TMPDIR": folder}
            weed = subprocess.Popen(command, cwd=folder, env=variables, stdout=log, stderr=log)
        try:
            address, deadline = f"127.0.0.1:{ports['s3.port']}", time.monotonic() + 90
            while not _takes_a_key(address):
                is_starting = weed.poll() is None and time.monotonic() < deadline
                assert is_starting, Path(folder, "log").read_text()
                time.sleep(0.2)
            yield address
        finally:
            weed.kill()
            weed.wait()


def s3_store(address, prefix=None):
    return S3Store(
        BUCKET,
        prefix=prefix,
        endpoint=f"http://{address}",
        credential_provider=lambda: {
            "access_key_id": KEY_ID,
            "secret_access_key": SECRET,
            "expires_at": None,
        },
        client_options={"allow_http": True},
        retry_config={"max_retries": 0},
    )


def _takes_a_key(address):
    """SeaweedFS makes the bucket at an administrator's first upload."""
    with suppress(Exception):
        return s3_store(address).put("ready", bytes(1 << 16))


def _free_ports(names):
    with ExitStack() as held:
        sockets = {
            name: held.enter_context(socket.create_server(("127.0.0.1", 0))) for name in names
        }
        return {name: each.getsockname()[1] for name, each in sockets.items()}


class _Loopback(ThreadingHTTPServer):
    """`answer(request)` gives a status, headers and a body, or None to hang up."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Request)
        self.address = f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Request(BaseHTTPRequestHandler):
    def do_GET(self):
        self.key = unquote(urlsplit(self.path).path).partition(f"/{BUCKET}/")[2]
        if (answer := self.server.answer(self)) is None:
            return
        status, headers, body = answer
        with suppress(ConnectionError):
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


class Gateway(_Loopback):
    """Passes on each request that it `allows`, and notes the key and size of each download."""

    def __init__(self, upstream):
        super().__init__()
        self.upstream, self.downloads = upstream, []
        self.allows = lambda request: True

    def answer(self, request):
        if not self.allows(request):
            return None
        with closing(http.client.HTTPConnection(self.upstream)) as connection:
            connection.request(request.command, request.path, headers=dict(request.headers))
            response = connection.getresponse()
            headers, body = dict(response.headers), response.read()
        if request.key and request.command == "GET":
            self.downloads.append((request.key, len(body)))
        headers.pop("Transfer-Encoding", None)
        return response.status, headers, body


class Mock(_Loopback):
    """Lists and serves `files` as S3, Google's XML API and Azure do, and checks no signature."""

    def __init__(self, files):
        super().__init__()
        self.files, self.headers, self.paths = files, [], []

    def answer(self, request):
        self.headers.append(request.headers)
        self.paths.append(request.path)
        if not request.key:
            return 200, {}, self._listing(parse_qs(urlsplit(request.path).query)).encode()
        if (content := self.files.get(request.key)) is None:
            return 404, {}, b""
        start, last = map(int, re.findall(r"\d+", request.headers["Range"]))
        headers = {
            "ETag": _etag(content),
            "Last-Modified": _DATE,
            "Content-Range": f"bytes {start}-{last}/{len(content)}",
        }
        return 206, headers, content[start : last + 1]

    def _listing(self, query):
        whole, each = _AZURE_LISTING if "comp" in query else _S3_LISTING
        return whole.format(
            "".join(
                each.format(key=escape(key), size=len(content), etag=_etag(content))
                for key, content in self.files.items()
                if key.startswith(query.get("prefix", [""])[0])
            )
        )


def _etag(content):
    return f'"{hashlib.sha256(content).hexdigest()}"'


_DATE = "Mon, 01 Jan 2024 00:00:00 GMT"
_S3_LISTING = (
    "<ListBucketResult>{}</ListBucketResult>",
    "<Contents><Key>{key}</Key><Size>{size}</Size><ETag>{etag}</ETag>"
    "<LastModified>2024-01-01T00:00:00Z</LastModified></Contents>",
)
_AZURE_LISTING = (
    "<EnumerationResults><Blobs>{}</Blobs></EnumerationResults>",
    "<Blob><Name>{key}</Name><Properties><Content-Length>{size}</Content-Length>"
    f"<Last-Modified>{_DATE}</Last-Modified>"
    "<Etag>{etag}</Etag><Content-Type>text/plain</Content-Type></Properties></Blob>",
)
