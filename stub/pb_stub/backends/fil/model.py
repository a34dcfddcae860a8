"""Runs a forest of decision trees. Treelite does so on the CPU, whatever the instance's kind."""

from __future__ import annotations

import json
import math
from typing import Any

from numpy.typing import NDArray

import triton_python_backend_utils as pb_utils
from pb_stub.backends.batches import BatchRunner
from pb_stub.backends.fil import signature
from pb_stub.backends.fil.forest import Forest
from pb_stub.backends.fil.signature import INPUT, OUTPUT
from pb_stub.backends.settings import is_complete
from triton_python_backend_utils import InferenceRequest, InferenceResponse


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(model_config: pb_utils.ModelConfig) -> pb_utils.ModelConfig:
        config = model_config.as_dict()
        if not is_complete(config):
            signature.complete(config, Forest(config))
        return model_config

    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        self._forest = Forest(config)
        signature.check(config, self._forest)
        self._row_shape = signature.output_row_shape(config, self._forest)
        self._runner = BatchRunner(config, self._forward)
        if args["model_instance_kind"] == "GPU":
            # Not an error: a config that names no kind gets a GPU wherever there is one.
            pb_utils.Logger.log_warn(
                f"model '{config['name']}' runs on the CPU: the fil backend has no GPU kernels."
                " Ask for KIND_CPU to silence this warning"
            )

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse | None]:
        return self._runner.execute(requests)

    def _forward(self, inputs: dict[str, NDArray[Any]], _: list[str]) -> dict[str, NDArray[Any]]:
        rows, features = inputs[INPUT], self._forest.features
        # Treelite would pad rows that are too short, and misread those that are too long.
        if math.prod(rows.shape[1:]) != features:
            raise ValueError(
                f"input '{INPUT}' has the shape {list(rows.shape)},"
                f" but the model takes {features} features in each row"
            )
        answers = self._forest.predict(rows.reshape(-1, features), math.prod(self._row_shape))
        return {OUTPUT: answers.reshape(len(rows), *self._row_shape)}
