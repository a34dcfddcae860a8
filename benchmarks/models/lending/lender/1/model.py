"""Calls `peek` with as many values from `pb_utils.empty` as it is told, and times each call."""

import time

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(pb_utils.get_input_tensor_by_name(r, "IN")) for r in requests]

    def answer(self, count):
        array, seconds = pb_utils.empty(int(count.as_numpy()[0]), np.float32), []
        for number in range(200):
            array[-1] = number
            started = time.perf_counter()
            response = pb_utils.InferenceRequest(
                model_name="peek", inputs=[pb_utils.Tensor("IN", array)], requested_output_names=[]
            ).exec()
            seconds.append(time.perf_counter() - started)
            assert pb_utils.get_output_tensor_by_name(response, "OUT").as_numpy() == [number]
        return pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.float32(seconds))])
