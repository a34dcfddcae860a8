"""Requests that arrive together make one batch, and are no worse off for having waited."""

import pytest
from tritonclient.grpc import service_pb2

from grpc_clients import INFER, Bare, framed
from serving import Server
from support import write_model

SAYS_BATCH_SIZE = """
    class TritonPythonModel:
        def execute(self, requests):
            size = pb_utils.Tensor("OUT", np.uint8([[len(requests)]]))
            return [pb_utils.InferenceResponse([size]) for _ in requests]
"""
CONFIG = """
    max_batch_size: 8
    input { name: "IN" data_type: TYPE_UINT8 dims: 1 }
    output { name: "OUT" data_type: TYPE_UINT8 dims: 1 }
"""
SETTINGS = {
    "plain": "dynamic_batching {}",
    "short": """
        dynamic_batching {}
        parameters { key: "PB_MAX_QUEUE_SIZE" value { string_value: "2" } }
    """,
    "policed": "dynamic_batching { default_queue_policy { max_queue_size: 1 } }",
}


@pytest.fixture(scope="module")
def batching(tmp_path_factory):
    root = tmp_path_factory.mktemp("batching")
    for name, settings in SETTINGS.items():
        write_model(root, name, SAYS_BATCH_SIZE, CONFIG + settings)
    with Server(root) as server:
        yield server


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        ("plain", [1]),
        ("plain", [5] * 5),
        ("plain", [8] * 8 + [3] * 3),
        ("short", [2] * 4),
        ("policed", [1, 1]),
    ],
)
def test_the_calls_of_one_write_share_a_batch_as_far_as_the_queue_allows(batching, model, sizes):
    request = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=[b"x"])
    request.inputs.add(name="IN", datatype="UINT8", shape=[1, 1])
    with Bare(batching.grpc) as bare:
        with bare.in_one_write():
            streams = [bare.start(INFER, framed(request.SerializeToString())) for _ in sizes]
        answers = [bytes(bare.answer(stream).data[5:]) for stream in streams]
    responses = map(service_pb2.ModelInferResponse.FromString, answers)
    assert [response.raw_output_contents[0][0] for response in responses] == sizes
