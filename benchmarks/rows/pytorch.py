"""ResNet-18 on the `pytorch` backend. It is skipped without PyTorch."""

import math
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import Round, duration, interleave, metered, row, times_at_most
from pb_runtime import Runtime

CONFIG = """
backend: "pytorch"
max_batch_size: 8
input { name: "images" data_type: TYPE_FP32 dims: [3, 224, 224] }
output { name: "scores" data_type: TYPE_FP32 dims: 1000 }
instance_group { kind: KIND_CPU }
"""


@row(
    "pytorch",
    "8 images through ResNet-18 in TorchScript",
    "a direct call",
    times_at_most(1.05),
    lambda seconds: "" if math.isnan(seconds) else duration(seconds),
)
def pytorch():
    try:
        import torch
    except ImportError:
        return math.nan, None
    from benchmarks.resnet import ResNet18

    images = np.random.default_rng(0).normal(size=(8, 3, 224, 224)).astype(np.float32)
    with tempfile.TemporaryDirectory() as root:
        file = Path(root, "resnet/1/model.pt")
        file.parent.mkdir(parents=True)
        torch.jit.script(ResNet18().eval()).save(file)
        Path(root, "resnet/config.pbtxt").write_text(CONFIG)
        module = torch.jit.load(file)

        @torch.inference_mode()
        def direct() -> np.ndarray:
            return module(torch.from_numpy(images)).numpy()

        expected = direct()
        # Both sides use every core: that is PyTorch's default, and a lone instance's share.
        with Runtime(root) as runtime:
            return interleave(
                _scoring(lambda: runtime.infer("resnet", {"images": images})["scores"], expected),
                _scoring(direct, expected),
            )


def _scoring(call, expected: np.ndarray) -> Round:
    def run() -> list[float]:
        np.testing.assert_allclose(call(), expected, atol=1e-4)
        with metered() as seconds:
            for _ in range(5):
                started = time.perf_counter()
                call()
                seconds.append(time.perf_counter() - started)
        return seconds

    return run
