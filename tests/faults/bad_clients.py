"""`make chaos ARGS=--served`: stock clients get only right answers from a server that has bad ones.

The bad ones are slow, silent, vanishing, oversized or malformed, over HTTP, gRPC and streams.
"""

import gzip
import json
import random
import socket
import struct
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import ngh2
import numpy as np
from tritonclient.grpc import service_pb2

from grpc_clients import INFER, STREAM, Bare, call, connect, framed, request
from server import models
from serving import PATIENCE, Server, serve_after, tensors
from support import wait_until

MIB = 1 << 20
MOST_INPUT = 32 * MIB
LINGERING = 12  # connections that each bad client leaves open, before it closes its oldest
USED = "pb_arena_used_bytes"
_BOMB = gzip.compress(request(size=2 * MOST_INPUT), 1)
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


def chaos(root, seconds, seed):
    """Returns the counts of outcomes. Raises on a wrong answer, an error, a hang or a leak."""
    models.write_all(Path(root))
    flags = f"--arena-limit={1024 * MIB}", f"--http-max-input-size={MOST_INPUT}"
    setup = "import gc; gc.disable(); from pb_runtime.server import crowding"
    with Server(
        root, *flags, command=serve_after(f"{setup}; crowding.STALL_SECONDS = 5")
    ) as server:
        descriptors, over = server.descriptors(), threading.Event()
        jobs = [(_behave, "http"), (_behave, "grpc"), (_misbehave, _HTTP), (_misbehave, _GRPC)]
        with ThreadPoolExecutor(len(jobs)) as pool:
            clients = [
                pool.submit(job, server, how, over, random.Random(seed + index))
                for index, (job, how) in enumerate(jobs)
            ]
            over.wait(seconds)
            over.set()
        outcomes = sum((client.result() for client in clients), Counter())
        wait_until(lambda: server.metric(USED) < MIB)
        wait_until(lambda: server.descriptors() <= descriptors + 16)  # the arena's segments stay
        assert not any(each in server.log() for each in ("internal error", "Traceback", "restart"))
        assert server.stop() == 0
    return outcomes


def _behave(server, protocol, over, chance):
    count = 0
    with server.new_client(protocol) as client:
        while not over.wait(chance.random() * 0.004):
            size = chance.choice([1, 16, 16, 5000, 600_000])
            array = np.arange(size, dtype=np.float32) + chance.randrange(1 << 20)
            result = client.infer("echo", tensors(protocol, {"IN": array}))
            assert np.array_equal(result.as_numpy("OUT"), array)
            words = [str(chance.random()) for _ in range(20)]
            assert _streamed_words(server, protocol, " ".join(words)) == words
            count += 2
    return Counter({f"right answers over {protocol}": count})


def _streamed_words(server, protocol, text):
    if protocol == "http":
        reply = server.request("POST", "/v2/models/words/generate_stream", {"TEXT": text})
        return [event["WORD"] for event in reply.events()]
    with connect(server.grpc) as channel:
        responses = call(channel, STREAM, [_words_request(text)])
        parsed = map(service_pb2.ModelStreamInferResponse.FromString, responses)
        return [each.infer_response.raw_output_contents[0][4:].decode() for each in parsed]


def _words_request(text):
    message = service_pb2.ModelInferRequest(model_name="words")
    entry = message.inputs.add(name="TEXT", datatype="BYTES", shape=[1])
    entry.contents.bytes_contents.append(text.encode())
    return message.SerializeToString()


def _misbehave(server, how, over, chance):
    """Each deed gets a connection of its own, which is then reset, or else left as it is."""
    (open_connection, deeds), outcomes, lingering = how, Counter(), deque()
    with ExitStack() as opened:
        opened.callback(lambda: [each.close() for each in lingering])
        while not over.wait(chance.random() * 0.05):
            deed, (peer, wire) = chance.choice(deeds), open_connection(server)
            with suppress(ConnectionError, ngh2.NGH2Error):
                deed(peer, chance)
            outcomes[f"bad clients: {deed.__name__.strip('_').replace('_', ' ')}"] += 1
            if chance.random() < 0.5:
                wire.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
                wire.close()
            else:
                lingering.append(wire)
            if len(lingering) > LINGERING:
                lingering.popleft().close()
    return outcomes


def _post(route, body, headers=""):
    head = f"POST /v2/models/{route} HTTP/1.1\r\nContent-Length: {len(body)}\r\n{headers}\r\n"
    return head.encode() + body


def _binary_echo(size):
    entry = {"name": "IN", "datatype": "FP32", "shape": [size // 4]}
    entry["parameters"] = {"binary_data_size": size}
    head = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}}).encode()
    length = f"Inference-Header-Content-Length: {len(head)}\r\n"
    return _post("echo/infer", head + bytes(size), length)


def _http_silent(wire, chance):
    wire.sendall(_binary_echo(4)[: chance.randrange(40)])


def _http_slow(wire, chance):
    for byte in _binary_echo(4):
        wire.sendall(bytes([byte]))
        time.sleep(0.0005)


def _http_half_an_upload(wire, chance):
    wire.sendall(_binary_echo(8 * MIB)[: chance.randrange(8 * MIB)])


def _http_unread_reply(wire, chance):
    wire.sendall(_binary_echo(12 * MIB))


def _http_unread_stream(wire, chance):
    text = json.dumps({"TEXT": ("x" * 4000 + " ") * 2000})
    wire.sendall(_post("words/generate_stream", text.encode()))


def _http_heavy_json(wire, chance):
    wire.sendall(_post("echo/generate", b'{"IN":[' + b"0.5," * 500_000 + b"1]}"))


def _http_oversized(wire, chance):
    bomb = _post("echo/infer", _BOMB, "Content-Encoding: gzip\r\n")
    wire.sendall(chance.choice([bomb, _binary_echo(MOST_INPUT)[:MIB]]))
    assert wire.recv(12) == b"HTTP/1.1 413"


def _http_garbage(wire, chance):
    wire.sendall(chance.randbytes(3000))


def _grpc_silent(bare, chance):
    bare.start(chance.choice([INFER, STREAM]), end=False)


def _grpc_slow(bare, chance):
    stream = bare.start(STREAM, end=False)
    for byte in framed(request()) * 2:
        bare.send(stream, bytes([byte]))
        time.sleep(0.0005)


def _grpc_half_an_upload(bare, chance):
    data = framed(request(size=8 * MIB))[: chance.randrange(8 * MIB)]
    bare.start(chance.choice([INFER, STREAM]), data, end=False)
    bare.settle()


def _grpc_unread_replies(bare, chance):
    bare.start(chance.choice([INFER, STREAM]), framed(request(size=4 * MIB)) * 3)
    bare.settle()


def _grpc_unread_stream(bare, chance):
    bare.start(STREAM, framed(_words_request("word " * 5000)) * 3, end=False)


def _grpc_cancelling(bare, chance):
    for stream in [bare.start(INFER, framed(request(size=20_000))) for _ in range(100)]:
        bare.h2.reset_stream(stream)
    bare.flush()


def _grpc_oversized(bare, chance):
    data = chance.choice([framed(_BOMB, 1), framed(b"", size=MOST_INPUT + 1)])
    answer = bare.answer(bare.start(INFER, data, headers=[("grpc-encoding", "gzip")]))
    assert "--http-max-input-size" in answer.details


def _grpc_garbage(bare, chance):
    bare.start(STREAM, framed(chance.randbytes(3000)), end=False)
    bare.socket.sendall(chance.randbytes(3000))


def _open_http(server):
    wire = socket.create_connection(server.http.split(":"), PATIENCE)
    return wire, wire


def _open_grpc(server):
    bare = Bare(server.grpc, window=1000)
    return bare, bare.socket


_HTTP = _open_http, [deed for name, deed in list(globals().items()) if name.startswith("_http_")]
_GRPC = _open_grpc, [deed for name, deed in list(globals().items()) if name.startswith("_grpc_")]
