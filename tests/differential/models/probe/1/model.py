"""Runs one case per request. CASE holds its name, as `module.function`, and its JSON arguments.

A case in `returns` decides what `execute` returns. Any other case returns its report.
"""

import importlib
import json
import threading

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.args = args
        self.initialized_on = threading.current_thread()

    def execute(self, requests):
        (self.request,) = requests
        case, arguments = pb_utils.get_input_tensor_by_name(self.request, "CASE").as_numpy()
        module, function = case.decode().split(".")
        # Triton lacks most of the API while it first imports this file, so cases are imported late.
        cases = importlib.import_module(f".{module}", __package__)
        result = getattr(cases, function)(self, **json.loads(arguments))
        if module == "returns":
            return result
        report = pb_utils.Tensor("REPORT", np.array([json.dumps(result)], dtype=object))
        return [pb_utils.InferenceResponse([report])]
