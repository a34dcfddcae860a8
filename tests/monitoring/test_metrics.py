"""What /metrics, `status()` and /v2/overview say of requests whose times are known."""

import asyncio
import json
import math
import subprocess

import numpy as np
import pytest
from fastapi import FastAPI

from monitoring import measured
from monitoring.measured import ALL_METRICS, SLOW_SECONDS, Scrape, infer
from pb_runtime.server import create_app
from serving import SERVE, Server
from support import wait_until, write_model

SLOW_US = SLOW_SECONDS * 1e6 * 0.99  # a percentile may be 1% short
X = {"X": np.ones(1, np.float32)}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    measured.write_all(root := tmp_path_factory.mktemp("measured"))
    with Server(root, *ALL_METRICS, "--metrics-interval-ms=0") as started:
        yield started
        assert "internal error" not in started.log()


def test_p99_finds_the_step_that_is_slow_on_every_50th_call(server):
    for _ in range(200):
        assert infer(server, "pipeline").status == 200
    scrape = Scrape(server)
    for stage in ("request", "compute_infer"):
        name = f"nv_inference_{stage}_summary_us"
        p50, p99 = (scrape.by("model", name, quantile=share) for share in ("0.5", "0.99"))
        assert min(p99["score"], p99["pipeline"]) >= SLOW_US
        assert max(p50["score"], p99["prepare"]) < p99["score"]
        for model in ("pipeline", "score"):
            assert scrape.value(f"{name}_count", model=model) == 200
            total = scrape.value(f"nv_inference_{stage}_duration_us", model=model)
            assert scrape.value(f"{name}_sum", model=model) == total
    buckets = scrape.by("le", "nv_inference_request_duration_histogram_us_bucket", model="score")
    assert list(buckets) == ["1000", "5000", "25000", "50000", "100000", "+Inf"]
    assert buckets["+Inf"] == 200 >= buckets["50000"] + 4


def test_a_stream_has_one_first_response(server):
    for _ in range(3):
        server.request("POST", "/v2/models/stream/generate_stream", {"X": 1})
    server.request("POST", "/v2/models/stream/generate_stream", {"X": -1})
    scrape, name = Scrape(server), "nv_inference_first_response_histogram_ms"
    assert scrape.value(f"{name}_count", model="stream") == 3
    whole_us = scrape.value("nv_inference_request_summary_us_sum", model="stream")
    assert 0 < scrape.value(f"{name}_sum", model="stream") * 1000 < whole_us


def test_a_bls_call_counts_for_its_callee_and_a_failure_has_no_latency(server):
    before = Scrape(server)
    assert math.isnan(before.value("nv_inference_queue_summary_us", model="callee", quantile="0.9"))
    infer(server, "caller")
    assert infer(server, "callee", value=-1).status == 500
    counts = Scrape(server).by("model", "nv_inference_request_summary_us_count")
    assert (counts["caller"], counts["callee"]) == (1, 2)


def test_a_config_sets_buckets_and_tags_and_batch_sizes_are_counted(server):
    for size in (1, 3, 3, 6):
        assert infer(server, "tagged", (size, 1)).status == 200
    scrape = Scrape(server)
    first = scrape.by("le", "nv_inference_first_response_histogram_ms_bucket", model="tagged")
    assert first == {"0.001": 0, "1000000": 4, "+Inf": 4}
    sizes = scrape.by("le", "pb_batch_size_bucket", model="tagged")
    assert sizes == {"1": 1, "2": 1, "4": 3, "8": 4, "+Inf": 4}
    assert scrape.value("pb_batch_size_sum", model="tagged") == 13
    [sample] = scrape.samples("nv_inference_count", model="tagged")
    tags = {"_team": measured.TAG, "_name__": "reserved", "_cost_center": "7"}
    assert sample.labels == {"model": "tagged", "version": "1", **tags}
    [warning] = [line for line in server.log().splitlines() if "has no effect" in line]
    assert "model_metrics.metric_control (for 'misspelled')" in warning


def test_each_stub_and_the_machine_have_cpu_and_memory(server):
    scrape = wait_until(lambda: (each := Scrape(server)).samples("nv_cpu_utilization") and each)
    memory = scrape.by("stub", "pb_stub_memory_bytes", model="tagged")
    assert memory.keys() == {"tagged_0_0", "tagged_0_1", "template"}
    assert min(memory.values()) > 1 << 20
    assert scrape.value("pb_stub_cpu_seconds_total", model="tagged", stub="template") > 0
    assert 0 <= scrape.value("nv_cpu_utilization") <= 1
    assert 0 < scrape.value("nv_cpu_memory_used_bytes") < scrape.value("nv_cpu_memory_total_bytes")
    loads = scrape.by("model", "nv_model_load_duration_secs")
    assert len(loads) == 7
    assert min(loads.values()) > 0


def test_flags_choose_the_families_and_the_quantiles(tmp_path):
    write_model(tmp_path, "echo", measured.ECHO, measured.TENSORS)
    flags = (ALL_METRICS[0], "--metrics-config=summary_quantiles=0.75:0.01,1:0")
    with Server(tmp_path, *flags, "--allow-cpu-metrics=false") as server:
        infer(server, "echo")
        scrape = Scrape(server)
    assert scrape.by("quantile", "nv_inference_compute_input_summary_us") == {"0.75": 0, "1": 0}
    for absent in ("_histogram_", "nv_cpu", "pb_stub_cpu", "pb_stub_memory"):
        assert absent not in scrape.text


@pytest.mark.parametrize("value", ["", "99:0.1", "0.5:0.1:0.1", "nan:0", "half"])
def test_bad_quantiles_are_refused(tmp_path, value):
    flags = (f"--model-repository={tmp_path}", f"--metrics-config=summary_quantiles={value}")
    ports = (f"--{name}-port=0" for name in ("http", "grpc", "metrics"))
    result = subprocess.run([*SERVE, *flags, *ports], capture_output=True, text=True)
    assert result.returncode == 2
    assert "summary_quantiles: expected QUANTILE:ERROR pairs" in result.stderr


def test_status_has_counts_and_percentiles_that_survive_folding(tmp_path, open_runtime):
    measured.write_pipeline(tmp_path)
    runtime = open_runtime(tmp_path)
    unused = runtime.status()["models"]["score"]["latency"]
    assert unused["request"] == {"p50": None, "p90": None, "p99": None}
    for _ in range(100):
        runtime.infer("pipeline", X)
    for _ in range(4000):
        runtime.infer("prepare", X)

    def latencies():
        return runtime._engine.snapshot("prepare")["prepare"].versions[0].latencies

    wait_until(lambda: latencies().request.observations)
    assert latencies().fold().request.observations == 4100
    models = json.loads(json.dumps(runtime.status()))["models"]
    counts = ("successes", "failures", "inferences", "executions", "pending")
    assert [models["score"][key] for key in counts] == [100, 0, 100, 100, 0]
    latency = models["score"]["latency"]
    assert latency["compute"]["p50"] < SLOW_US / 1e6 <= latency["compute"]["p99"]
    assert latency["first_response"] == latency["request"]


@pytest.mark.parametrize("metrics", [True, False])
def test_a_mounted_app_serves_metrics_if_asked(tmp_path, open_runtime, metrics):
    runtime = open_runtime(write_model(tmp_path, "echo", measured.ECHO), in_process=True)
    runtime.infer("echo", X)
    app = FastAPI()
    app.mount("/triton", create_app(runtime, metrics=metrics))

    def get(path):
        sent = []

        async def send(message):
            sent.append(message)

        scope = {"type": "http", "method": "GET", "path": path, "headers": [], "query_string": b""}
        asyncio.run(app(scope, None, send))
        return sent[0]["status"], sent[1]["body"]

    status, text = get("/triton/metrics")
    assert status == (200 if metrics else 404)
    assert (b'nv_inference_request_summary_us_count{model="echo",version="1"} 1' in text) is metrics
    [model] = json.loads(get("/triton/v2/overview")[1])["models"]
    assert (model["name"], model["successes"], model["stubs"]) == ("echo", 1, [])
