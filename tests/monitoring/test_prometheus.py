"""A real Prometheus scrapes a real server, and answers each query of the Grafana dashboard."""

import http.client
import json
import math
import re
import shutil
import subprocess
from contextlib import closing
from pathlib import Path
from urllib.parse import urlencode

import pytest

from gpu.fake_nvml import FakeGpus
from monitoring import measured
from serving import PATIENCE, Server, free_port
from support import wait_until

pytestmark = pytest.mark.monitoring

DASHBOARD = json.loads((Path(__file__).parents[2] / "deploy/grafana/dashboard.json").read_bytes())
QUERIES = {
    f"{panel['title']} {target['refId']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", ())
}
# These follow Triton's convention of no `_total`, and users' queries depend on them.
COUNTERS_IN_TRITONS_FORM = {
    *("pb_stub_restarts", "pb_model_wakes", "pb_model_evictions"),
    *("pb_log_records_dropped", "pb_requests_refused", "pb_connections_dropped"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    measured.write_all(root := tmp_path_factory.mktemp("measured"))
    gpus = FakeGpus(folder := tmp_path_factory.mktemp("nvml"))
    one_gpu = {"CUDA_VISIBLE_DEVICES": "0", "LD_PRELOAD": str(folder / "libcuda.so.1")}
    with (
        Server(root, *measured.ALL_METRICS, env=gpus.environment | one_gpu) as started,
        measured.traffic(started, "pipeline"),
    ):
        [stub, *_] = started.request("GET", "/v2/overview").json()["models"][0]["pids"]
        gpus.set(processes=[(0, stub, 1 << 30)])
        yield started


@pytest.fixture(scope="module")
def query(server, tmp_path_factory):
    """Gives the series of a query that have a finite value now."""
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    job = {
        "job_name": "pb",
        "scrape_interval": "1s",
        "static_configs": [{"targets": [server.metrics]}],
    }
    (folder / "config.yml").write_text(json.dumps({"scrape_configs": [job]}))

    def ask(expression):
        with closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
            try:
                connection.request("GET", f"/api/v1/query?{urlencode({'query': expression})}")
            except ConnectionRefusedError:
                return []
            reply = connection.getresponse()
            body = reply.read()
        assert reply.status in (200, 503), body  # 503 while it starts
        found = json.loads(body)["data"]["result"] if reply.status == 200 else []
        return [series for series in found if math.isfinite(float(series["value"][1]))]

    command = ["prometheus", "--config.file=config.yml", f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=folder) as prometheus:
        try:
            wait_until(lambda: ask("sum_over_time(up[1m]) >= 4"), PATIENCE)
            yield ask
        finally:
            prometheus.kill()


def filled(expression):
    """As Grafana sends it, with every server and model chosen."""
    return re.sub(r"\$(instance|model)", ".*", expression).replace("$__rate_interval", "1m")


@pytest.mark.parametrize("expression", QUERIES.values(), ids=QUERIES)
def test_each_query_of_the_dashboard_returns_data(query, expression):
    assert query(filled(expression))


def test_each_variable_of_the_dashboard_has_values(query):
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert query(filled(selector))[0]["metric"][label]


def test_prometheus_keeps_every_sample_and_a_tags_text(server, query):
    lines = measured.Scrape(server).text.splitlines()
    stored = query('count({job="pb", __name__=~"(nv|pb)_.*"})')
    assert int(stored[0]["value"][1]) == sum(not line.startswith("#") for line in lines)
    [series] = query('nv_inference_count{model="tagged"}')
    assert series["metric"]["_team"] == measured.TAG


def test_the_histogram_finds_the_slow_step(query):
    name = "nv_inference_compute_infer_duration_histogram_us_bucket"
    slowest = f'topk(1, histogram_quantile(0.99, {name}{{model=~"prepare|score"}}))'
    assert query(slowest)[0]["metric"]["model"] == "score"


@pytest.mark.skipif(
    not shutil.which("promtool"), reason="Debian has promtool; conda-forge does not"
)
def test_promtool_objects_only_to_tritons_way_of_naming(server):
    text = measured.Scrape(server).text
    result = subprocess.run(
        ["promtool", "check", "metrics"], input=text, capture_output=True, text=True
    )
    problems = [line.split(" ", 1) for line in result.stderr.splitlines()]
    assert problems
    ours = {name: problem for name, problem in problems if not name.startswith("nv_")}
    expected = 'counter metrics should have "_total" suffix'
    assert ours == dict.fromkeys(COUNTERS_IN_TRITONS_FORM, expected)
