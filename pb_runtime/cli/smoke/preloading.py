"""What PB_PRELOAD would save a model that does without it."""

from __future__ import annotations

import os

from pb_runtime.cli.smoke.findings import Saving
from pb_runtime.linux import private_bytes
from pb_runtime.options import preload_option
from pb_runtime.snapshots import VersionSnapshot


def saving(model: VersionSnapshot, load_ms: float) -> Saving | None:
    """Ask before any request, when all that an instance holds is what a template would."""
    pids, config = model.ready_pids, model.info.config
    if not pids or os.getpid() in pids or preload_option(config):
        return None
    has_gpu = any(group["kind"] == "KIND_GPU" for group in config["instance_group"])
    return Saving("import" if has_gpu else "initialize", private_bytes(pids[0]), load_ms)
