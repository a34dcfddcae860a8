"""What a restart costs when the repository lies in a bucket. It needs SeaweedFS's `weed`."""

import os
import shutil
import tempfile
from unittest.mock import patch

from benchmarks.harness import LARGE, MODELS, SMALL, Target, check, payload, row
from pb_runtime import Runtime

NOTHING = Target("no unchanged file", lambda ours, _: ours, "{:.0f} B", lambda size: size == 0)


@row(
    "bucket-restart",
    "bytes that a second start from S3 downloads",
    "the first start",
    NOTHING,
    show=lambda size: f"{size / 1e6:.1f} MB",
)
def second_start():
    if not shutil.which("weed"):
        return None, None
    from tests.storage.bucket_servers import BUCKET, Gateway, environment, s3_store, seaweed

    with (
        tempfile.TemporaryDirectory() as home,
        patch.dict(os.environ, environment(home), clear=True),
        seaweed() as address,
        Gateway(address) as gateway,
    ):
        store, folder, array = s3_store(address, "echo"), MODELS / "single/echo", payload(SMALL)
        for path in ("config.pbtxt", "1/model.py"):
            store.put(path, (folder / path).read_bytes())
        store.put("1/weights", payload(4 * LARGE).tobytes())

        def start() -> int:
            gateway.downloads.clear()
            with Runtime(f"s3://{gateway.address}/{BUCKET}/echo") as runtime:
                check(runtime.infer("echo", {"IN": array})["OUT"], array)
            return sum(size for _, size in gateway.downloads)

        first = start()
        return start(), first
