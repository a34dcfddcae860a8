"""Calls `send` with one argument as the kind of value that the request's parameters name."""

import json

import triton_python_backend_utils as pb_utils

from .kinds import variants


class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        sender = request.get_response_sender()
        asked = json.loads(request.parameters())
        y = pb_utils.Tensor("Y", request.inputs()[0].as_numpy())
        final = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
        plain = {"response": pb_utils.InferenceResponse([y]), "flags": final}
        value = variants(plain[asked["argument"]])[asked["kind"]]
        try:
            sender.send(**plain | {asked["argument"]: value})
        except Exception as error:
            sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error))), final)
