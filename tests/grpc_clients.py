"""Two gRPC clients for tests: plain grpcio, and a bare one that can misbehave."""

import socket
import struct
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import unquote

import grpc
import ngh2
from tritonclient.grpc import service_pb2

from serving import PATIENCE

LIVE, INFER, STREAM = (
    f"/inference.GRPCInferenceService/{name}"
    for name in ("ServerLive", "ModelInfer", "ModelStreamInfer")
)


def request(model="echo", size=4, folder=""):
    message = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=[bytes(size)])
    message.inputs.add(name="IN", datatype="FP32", shape=[size // 4])
    message.parameters["folder"].string_param = str(folder)
    return message.SerializeToString()


def connect(where):
    options = {
        "grpc.max_receive_message_length": -1,
        "grpc.use_local_subchannel_pool": 1,  # so that closing it closes the connection
        "grpc.http2.bdp_probe": 0,  # so that it takes in little more than is read
    }
    return grpc.insecure_channel(where, list(options.items()))


def call(channel, method, requests, timeout=PATIENCE, **options):
    """On the wire, a unary call is a stream too."""
    return channel.stream_stream(method)(iter(requests), timeout, **options)


def framed(message, flags=0, size=None):
    return struct.pack(">BI", flags, len(message) if size is None else size) + message


@dataclass
class Answer:
    headers: dict = field(default_factory=dict)  # and trailers
    data: bytearray = field(default_factory=bytearray)
    reset: int | None = None
    is_over: bool = False

    @property
    def status(self):
        number = int(self.headers[b"grpc-status"])
        return next(code for code in grpc.StatusCode if code.value[0] == number)

    @property
    def details(self):
        return unquote(self.headers[b"grpc-message"].decode())


class Bare:
    """An HTTP/2 connection that does only what it is told, and reads only when it is asked to."""

    def __init__(self, where, window=1 << 30):
        self._is_corked = False
        """`window` is how much of each reply the server may send before it is granted more."""
        self.socket = socket.create_connection(where.rsplit(":", 1), PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        options = ngh2.Configuration(auto_window_update=False, max_send_header_block_length=1 << 20)
        self.h2 = ngh2.Connection(ngh2.Role.CLIENT, options)
        self.h2.initiate_connection({ngh2.Setting.INITIAL_WINDOW_SIZE: window})
        self.h2.set_local_window_size(2**31 - 1)
        self.answers = defaultdict(Answer)
        self.events = []  # of the connection as a whole
        self.is_closed = False
        self.read_until(lambda: self.seen(ngh2.SettingsAcknowledged))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.socket.close()

    def start(self, method, data=b"", end=True, headers=()):
        """Returns the stream's id. What flow control holds back goes out during later reads."""
        fields = [(":method", "POST"), (":scheme", "http"), (":authority", "test")]
        fields += [(":path", method), ("content-type", "application/grpc"), *headers]
        stream = self.h2.send_request([(name.encode(), value.encode()) for name, value in fields])
        self.send(stream, data, end)
        return stream

    def send(self, stream, data, end=False):
        self.h2.send_data(stream, data, end_stream=end)
        self.flush()

    def flush(self):
        if not self._is_corked:
            self.socket.sendall(self.h2.data_to_send())

    @contextmanager
    def in_one_write(self):
        self._is_corked = True
        yield
        self._is_corked = False
        self.flush()

    def answer(self, stream):
        self.read_until(lambda: self.answers[stream].is_over)
        return self.answers[stream]

    def settle(self):
        """Until the server has seen all that could be sent, and will take no more for now."""
        before = None
        while before != (before := self.h2.queued_body_size()) and not self.is_closed:
            for _ in range(3):
                self.answer(self.start(LIVE, framed(b"")))

    def seen(self, kind):
        return [event for event in self.events if type(event) is kind]

    def read_until(self, condition):
        """Or until the server has closed the connection."""
        while not (condition() or self.is_closed):
            try:
                self.flush()
                data = self.socket.recv(1 << 20)
            except ConnectionError:
                data = b""
            self.is_closed = not data
            if self.h2.want_read:
                self.h2.receive_data(data)
            for event in self.h2.events():
                self._note(event)

    def _note(self, event):
        match event:
            case ngh2.ResponseReceived(stream, headers) | ngh2.TrailersReceived(stream, headers):
                self.answers[stream].headers.update(headers)
            case ngh2.DataReceived(stream, data):
                self.answers[stream].data += data
            case ngh2.StreamReset(stream, code):
                self.answers[stream].reset = code
            case ngh2.StreamClosed(stream):
                self.answers[stream].is_over = True
            case _:
                self.events.append(event)
