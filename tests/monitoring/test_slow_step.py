"""The commands of docs/slow-step.md find the step that is slow on every 50th call.

otel-tui is the OpenTelemetry Collector's own receiver, with a terminal in front of it.
"""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from monitoring.terminal import Terminal
from serving import Server, free_port

pytestmark = pytest.mark.monitoring
ROOT = Path(__file__).parents[2]
PROGRAMS = {"pb-runtime": [sys.executable, "-m", "pb_runtime"], "python": [sys.executable]}


@pytest.fixture(scope="module")
def commands():
    """The page's last three, once its first two are running. Only the ports are changed."""
    page = (ROOT / "docs/slow-step.md").read_text("utf-8").replace("\\\n", "")
    ports = {usual: str(free_port()) for usual in ("4317", "4318")}
    page = re.sub("431[78]", lambda found: ports[found[0]], page)

    def read(port):
        blocks = re.findall(r"```sh\n(.*?)```", page.replace("8000", port), re.S)
        lines = [shlex.split(block.replace("examples/", f"{ROOT}/examples/")) for block in blocks]
        return [[*PROGRAMS.get(program, [program]), *rest] for program, *rest in lines]

    with ExitStack() as running:
        repository, *flags = read("0")[0][4:]
        server = running.enter_context(Server(repository.partition("=")[2], *flags))
        _, load, *others = read(server.http.partition(":")[2])
        running.callback(running.enter_context(subprocess.Popen(load)).kill)
        yield dict(zip(("top", "viewer", "profile"), others, strict=True))


def keep(name, svg):
    if os.environ.get("PB_PICTURES"):
        (ROOT / f"docs/pictures/{name}.svg").write_text(svg.replace(f"{ROOT}/", ""), "utf-8")


def test_top_shows_the_step_in_its_p99(commands):
    with Terminal(commands["top"], 100, 8) as terminal:
        terminal.wait_for(lambda text: re.search(r"lookup .*s +\d{3}ms", text))
        keep("top", terminal.picture("pb-runtime top"))


def test_the_slowest_trace_has_its_time_in_that_step(commands):
    with Terminal(commands["viewer"], 130, 25) as terminal:
        terminal.wait_for(lambda text: "triton-inference-server" in text)
        terminal.press("\x13")
        slow = re.compile(r"Latency.*\n.*triton-inference-server +\d{3}\.")
        terminal.wait_for(lambda text: terminal.press("g") or slow.search(text))
        terminal.press("\r")
        terminal.wait_for(re.compile(r"lookup \d{3}\.\d+ms.*\n.*\n.*compute \d{3}\.\d+ms").search)
        assert all(name in terminal.text() for name in ("InferRequest", "normalize", "rank"))
        keep("trace", terminal.picture("otel-tui"))


def test_the_profile_names_the_line(commands, tmp_path):
    printed = subprocess.check_output(commands["profile"], cwd=tmp_path, text=True)
    hottest = next(line for line in printed.splitlines() if re.match(r" *[\d.]+%", line))
    assert "lookup" in hottest and "time.sleep(0.2)" in hottest
    keep("profile", (tmp_path / "search.svg").read_text("utf-8"))
