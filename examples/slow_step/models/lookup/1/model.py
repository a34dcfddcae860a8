"""Scores a query against a table. It renews that table now and then, which is the fault."""

import time

import numpy as np

import triton_python_backend_utils as pb_utils


def download_table():
    time.sleep(0.2)  # stands for a slow database
    return np.random.default_rng(0).random((100, 4), np.float32)


class TritonPythonModel:
    def initialize(self, args):
        self.table, self.calls = download_table(), 0

    def execute(self, requests):
        self.calls += 1
        if self.calls % 50 == 0:
            self.table = download_table()
        return [self.score(request) for request in requests]

    def score(self, request):
        query = pb_utils.get_input_tensor_by_name(request, "IN").as_numpy()
        return pb_utils.InferenceResponse([pb_utils.Tensor("OUT", self.table @ query)])
