"""Answers with its input's last value, and copies no other."""

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(pb_utils.get_input_tensor_by_name(r, "IN")) for r in requests]

    def answer(self, tensor):
        last = tensor.as_numpy(copy=False)[-1:]
        return pb_utils.InferenceResponse([pb_utils.Tensor("OUT", last)])
