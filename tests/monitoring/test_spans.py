"""OpenTelemetry: a server's spans as a collector gets them, and an embedded call's."""

import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from grpc_clients import INFER, call, connect, request
from monitoring.pipeline import write_pipeline
from server import models
from serving import PROTOCOLS, Server, refused, serve_after, tensors
from support import wait_until

CALLERS_SPAN = "00f067aa0ba902b7"
TREE = {
    "pipeline": {"first": {"compute": {}}, "caller": {"compute": {}, "callee": {"compute": {}}}}
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_pipeline(tmp_path_factory.mktemp("traced"))


@pytest.fixture(scope="module")
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for each in ExportTraceServiceRequest.FromString(body).resource_spans:
                receiver.resource = attributes(each.resource)
                receiver.spans += [span for scope in each.scope_spans for span in scope.spans]
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as receiver:
        receiver.spans = []
        threading.Thread(target=receiver.serve_forever).start()
        yield receiver
        receiver.shutdown()


def serve(root, port, *settings, **options):
    settings = ("mode=opentelemetry", "level=TIMESTAMPS", *settings)
    settings += (f"opentelemetry,url=http://127.0.0.1:{port}/v1/traces",)
    return Server(root, *(f"--trace-config={each}" for each in settings), **options)


@pytest.fixture(scope="module")
def server(root, collector):
    settings = "rate=0", "opentelemetry,bsp_schedule_delay=20", "opentelemetry,resource=team=a=b"
    with serve(root, collector.server_port, *settings) as started:
        yield started


def attributes(message):
    return {each.key: each.value.ListFields()[0][1] for each in message.attributes}


def infer(server, protocol, value=1, model="pipeline", sampled="01"):
    """Returns the id of the trace that it was sent under."""
    trace_id = os.urandom(16).hex()
    headers = {"traceparent": f"00-{trace_id}-{CALLERS_SPAN}-{sampled}", "tracestate": "a=b"}
    given = tensors(protocol, {"IN": np.float32([value])})
    server.client(protocol).infer(model, given, headers=headers, request_id="r")
    return trace_id


def spans_of(collector, trace_id):
    def found():
        return [span for span in collector.spans if span.trace_id.hex() == trace_id]

    wait_until(lambda: "InferRequest" in [span.name for span in found()])
    return found()


def tree(spans, parent):
    children = [span for span in spans if span.parent_span_id.hex() == parent]
    return {span.name: tree(spans, span.span_id.hex()) for span in children}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_request_hangs_under_its_callers_span_with_all_its_parts(server, collector, protocol):
    spans = spans_of(collector, trace_id := infer(server, protocol))
    assert tree(spans, CALLERS_SPAN) == {"InferRequest": TREE}
    assert collector.resource["service.name"] == "triton-inference-server"
    assert collector.resource["team"] == "a=b"
    by_id, slack = {span.span_id: span for span in spans}, 100_000
    for span in spans:
        outer = by_id.get(span.parent_span_id, span)
        assert outer.start_time_unix_nano - slack <= span.start_time_unix_nano
        assert (
            span.start_time_unix_nano < span.end_time_unix_nano <= outer.end_time_unix_nano + slack
        )
    [caller] = [span for span in spans if span.name == "caller"]
    assert (
        attributes(caller).items() >= {"triton.model_version": 1, "triton.request_id": "r"}.items()
    )
    assert "QUEUE_START" in [event.name for event in caller.events]
    context = f'{{"traceparent":"00-{trace_id}-{caller.span_id.hex()}-01","tracestate":"a=b"}}'
    wait_until(lambda: f"context {context} [request_id='r' trace_id='{trace_id}']" in server.log())


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(("model", "phrase"), [("first", "below zero"), ("absent", "absent")])
def test_a_failure_marks_its_spans(server, collector, protocol, model, phrase):
    collector.spans.clear()
    with refused(phrase):
        infer(server, protocol, -1, model)
    spans = spans_of(collector, wait_until(lambda: collector.spans)[0].trace_id.hex())
    assert all(phrase in span.status.message for span in spans if span.name != "compute")


def test_a_request_that_its_caller_gave_up_is_marked(tmp_path, collector):
    models.write_held(tmp_path)
    collector.spans.clear()
    settings = "rate=1", "opentelemetry,bsp_schedule_delay=20"
    with (
        serve(tmp_path, collector.server_port, *settings) as server,
        connect(server.grpc) as channel,
    ):
        pending = call(channel, INFER, [request("held", folder=tmp_path)])
        wait_until((tmp_path / "reached").exists)
        pending.cancel()
        wait_until(lambda: len(collector.spans) == 3)
    marked = {span.name for span in collector.spans if "CANCELLED" in span.status.message}
    assert marked == {"InferRequest", "held"}


def test_a_caller_that_does_not_sample_is_not_traced(server, collector):
    unsampled = infer(server, "http", sampled="00")
    spans_of(collector, infer(server, "http"))
    assert unsampled not in [span.trace_id.hex() for span in collector.spans]
    wait_until(lambda: f"00-{unsampled}-{CALLERS_SPAN}-00" in server.log())


def test_the_last_spans_are_sent_as_the_server_stops(root, collector):
    collector.spans.clear()
    with serve(root / "first", collector.server_port, "rate=2") as server:
        for _ in range(5):
            server.client("grpc").infer("first", tensors("grpc", {"IN": np.float32([1])}))
        server.process.terminate()
        assert server.process.wait() == 0
    roots = [span.name for span in collector.spans if not span.parent_span_id]
    assert roots == ["InferRequest"] * 2


def test_a_collector_that_never_answers_holds_up_no_request_and_no_exit(root):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port, small = silent.getsockname()[1], "opentelemetry,bsp_max_export_batch_size=1"
        with serve(root / "first", port, small, "opentelemetry,bsp_max_queue_size=4") as server:
            for _ in range(100):
                infer(server, "http", model="first")
            server.process.terminate()
            assert server.process.wait(20) == 0


def test_without_the_extra_the_server_says_so_and_serves(root):
    command = serve_after("import sys; sys.modules['opentelemetry'] = None")
    with serve(root / "first", 1, command=command) as server:
        infer(server, "http", model="first")
        assert "pip install 'pb-runtime[otel]'" in server.log()


APPLICATION = """
import asyncio, json, sys
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pb_runtime import Runtime

trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(SimpleSpanProcessor(exporter := InMemorySpanExporter()))
with Runtime(sys.argv[1]) as runtime:
    runtime.infer("pipeline", {"IN": [1.0]})
    with trace.get_tracer("app").start_as_current_span("blocking"):
        runtime.infer("pipeline", {"IN": [1.0]})
    with trace.get_tracer("app").start_as_current_span("awaited"):
        asyncio.run(runtime.ainfer("first", {"IN": [1.0]}))

def tree(parent):
    spans = [s for s in exporter.get_finished_spans() if (s.parent and s.parent.span_id) == parent]
    return {span.name: tree(span.context.span_id) for span in spans}

print(json.dumps(tree(None)))
"""


def test_an_embedded_call_joins_the_current_span(root):
    printed = subprocess.check_output([sys.executable, "-c", APPLICATION, root])
    assert json.loads(printed) == {"blocking": TREE, "awaited": {"first": {"compute": {}}}}
