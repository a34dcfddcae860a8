"""The hooks of the `pytorch` backend, which names its extra before anything imports PyTorch.

PyTorch is imported with this file, so that the forks of a template share it.
"""

from __future__ import annotations

import json
from pathlib import Path

import triton_python_backend_utils as pb_utils
from pb_stub.backends.loading import import_extra
from triton_python_backend_utils import InferenceRequest, InferenceResponse

import_extra("torch", backend="pytorch", extra="torch")

from pb_stub.backends.pytorch import serving  # noqa: E402


class TritonPythonModel:
    # Only a .pt2 file can complete a config, and the hook costs a second import of PyTorch.
    if any(Path(pb_utils.get_model_dir()).rglob("*.pt2")):

        @staticmethod
        def auto_complete_config(model_config: pb_utils.ModelConfig) -> pb_utils.ModelConfig:
            serving.complete(model_config.as_dict())
            return model_config

    def initialize(self, args: dict[str, str]) -> None:
        self._runner = serving.start(json.loads(args["model_config"]), args)

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse | None]:
        return self._runner.execute(requests)
