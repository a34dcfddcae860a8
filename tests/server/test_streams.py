import asyncio
import json
import queue
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import pytest
import tritonclient.grpc.aio

from serving import PATIENCE, tensors
from support import wait_until


def text(words):
    return tensors("grpc", {"TEXT": np.array([words], object)})


def floats(*values):
    return tensors("grpc", {"IN": np.float32(values)})


def generate(server, model, body, endpoint="generate"):
    return server.request("POST", f"/v2/models/{model}/{endpoint}", body)


@contextmanager
def stream(server, **options):
    """Yields a function that sends a request, and one that returns the next result or error."""
    events = queue.SimpleQueue()
    with server.new_client("grpc") as client:
        client.start_stream(lambda result, error: events.put(error or result), **options)
        try:
            yield client.async_stream_infer, partial(events.get, timeout=PATIENCE)
        finally:
            client.stop_stream(cancel_requests=True)


def test_generate_maps_members_to_inputs_and_the_rest_to_parameters(server):
    reply = generate(server, "echo", {"IN": [1, 2.5], "id": "a"})
    assert reply.json() == {"id": "a", "model_name": "echo", "model_version": "1", "OUT": [1, 2.5]}
    body = {"top_k": 3, "parameters": {"IN": 1, "stream": False}}
    seen = json.loads(generate(server, "report", body).json()["REPORT"])
    assert seen["parameters"] == {"top_k": 3, "stream": False}


def test_generate_finds_the_shape(server):
    assert generate(server, "scores", {"IN": [1, 2, 3]}).json()["OUT"] == [1, 2, 3]
    assert generate(server, "scores", {"IN": [[1, 2, 3]] * 2}).json()["OUT"] == [1, 2, 3] * 2
    answer = generate(server, "anything", {"s": "x", "n": [1, 2], "b": True}).json()
    assert (answer["s"], answer["n"], answer["b"]) == ("x", [1, 2], True)


def test_generate_takes_exactly_one_response_from_a_decoupled_model(server):
    assert generate(server, "words", {"TEXT": "one"}).json()["WORD"] == "one"
    for words in ("one two", ""):
        assert "exactly 1 response" in generate(server, "words", {"TEXT": words}).error


def test_text_cannot_forge_an_event(server):
    words = ["a\n\ndata:{}", "b\r\r", "\u2028é"]
    reply = generate(server, "words", {"TEXT": " ".join(words)}, "generate_stream")
    assert reply.headers["Content-Type"].startswith("text/event-stream")
    assert [event["WORD"] for event in reply.events()] == words


def test_a_long_stream_arrives_whole_and_in_order(server):
    words = list(map(str, range(2000)))
    reply = generate(server, "words", {"TEXT": " ".join(words)}, "generate_stream")
    assert [event["WORD"] for event in reply.events()] == words


def test_a_misspelt_input_is_shown_beside_the_models_own(server):
    error = generate(server, "words", {"TXET": "a"}).error
    assert "The model's inputs are ['TEXT'], so ['TXET'] were taken as parameters" in error


def test_an_error_is_an_event_and_the_first_response_sets_the_status(server):
    first = generate(server, "words", {"TEXT": "fail"}, "generate_stream")
    assert (first.status, first.events()) == (503, [{"error": "lost for words"}])
    later = generate(server, "words", {"TEXT": "a fail"}, "generate_stream")
    assert (later.status, later.events()[1:]) == (200, [{"error": "lost for words"}])


def test_events_come_as_they_are_made_and_leaving_cancels(server, tmp_path):
    with closing(server.connect()) as connection:
        body = json.dumps({"TEXT": "first wait", "folder": str(tmp_path)})
        connection.request("POST", "/v2/models/words/generate_stream", body)
        with connection.getresponse() as response:
            assert b"first" in response.readline()
    wait_until((tmp_path / "cancelled").exists)


def test_a_grpc_stream_marks_the_final_response_on_request(server):
    with stream(server) as (send, receive):
        send("words", text("a b"), request_id="r", enable_empty_final_response=True)
        responses = [receive().get_response() for _ in range(3)]
    assert [r.parameters["triton_final_response"].bool_param for r in responses] == [0, 0, 1]
    assert [(r.id, len(r.outputs)) for r in responses] == [("r", 1), ("r", 1), ("r", 0)]


def test_plain_answers_keep_their_order_and_an_error_does_not_end_the_stream(server, tmp_path):
    with stream(server) as (send, receive):
        send("held", floats(1), parameters={"folder": str(tmp_path)})
        send("ghost", floats(2))
        send("echo", floats(3))
        send("words", text("overtakes"))
        assert receive().as_numpy("WORD") == [b"overtakes"]
        (tmp_path / "open").touch()
        assert receive().as_numpy("OUT") == [1]
        assert "unknown model: 'ghost'" in receive().message()
        assert receive().as_numpy("OUT") == [3]


def test_a_header_makes_an_error_end_the_stream_with_its_status(server):
    with stream(server, headers={"triton_grpc_error": "true"}) as (send, receive):
        send("words", text("a fail"))
        assert receive().as_numpy("WORD") == [b"a"]
        error = receive()
    assert (error.status(), error.message()) == ("StatusCode.UNAVAILABLE", "lost for words")


@pytest.mark.parametrize("sequence", [5, "five"])
def test_a_sequence_on_a_stream_has_its_flags_echoed(server, sequence):
    inputs = tensors("grpc", dict.fromkeys("ABC", np.ones((1, 4), np.int64)))
    flags = [(True, False), (False, False), (False, True)]
    with stream(server) as (send, receive):
        for start, end in flags:
            send("total", inputs, sequence_id=sequence, sequence_start=start, sequence_end=end)
        results = [receive() for _ in flags]
    assert [result.as_numpy("OUT")[0, 0] for result in results] == [3, 6, 9]
    echoed = [result.get_response().parameters for result in results]
    assert [(p["sequence_start"].bool_param, p["sequence_end"].bool_param) for p in echoed] == flags


def test_cancelling_a_stream_cancels_its_requests(server, tmp_path):
    with stream(server) as (send, receive):
        send("words", text("first wait"), parameters={"folder": str(tmp_path)})
        assert receive().as_numpy("WORD") == [b"first"]
    wait_until((tmp_path / "cancelled").exists)


def test_a_stream_that_has_sent_its_last_request_gets_every_response(server):
    async def requests():
        yield {"model_name": "words", "inputs": text("a b c")}

    async def run():
        async with tritonclient.grpc.aio.InferenceServerClient(server.grpc) as client:
            return [r.as_numpy("WORD")[0] async for r, _ in client.stream_infer(requests())]

    assert asyncio.run(run()) == [b"a", b"b", b"c"]
