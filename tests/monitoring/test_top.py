"""`pb-runtime top` on real servers: printed once, and live in a terminal."""

import io
import os
import pty
import select
import subprocess
import sys
import termios
from contextlib import contextmanager

import pytest
from rich.console import Console

from monitoring import measured
from pb_runtime.cli import main
from pb_runtime.cli.top.rows import rows_of
from pb_runtime.cli.top.screen import print_once
from pb_runtime.cli.top.source import OverviewSource
from pb_runtime.cli.top.table import table
from serving import Server, free_port, make_certificate
from support import wait_until, write_model

ODD_NAME = "[bold]:smile:\x1b[2J"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    measured.write_pipeline(root := tmp_path_factory.mktemp("top"))
    write_model(root, ODD_NAME, measured.ECHO, measured.TENSORS)
    write_model(root, "broken", "raise ValueError")
    with Server(root, "--exit-on-error=false") as started:
        for _ in range(100):
            measured.infer(started, "pipeline")
        yield started


@pytest.fixture
def top(capsys):
    def run(*arguments):
        status = main(["top", "--interval=0.25", *arguments])
        return status, "".join(capsys.readouterr())

    return run


def test_one_table_shows_rates_and_puts_what_is_broken_or_slow_first(server, top):
    with measured.traffic(server, "pipeline"):
        status, text = top(server.http, "--once", "--interval=0.5")
    title, headings, *lines = text.splitlines()
    assert status == 0
    assert "5 models, 1 not ready   arena" in title
    rows = {
        line.split()[0]: dict(zip(headings.split(), line.split(), strict=True)) for line in lines
    }
    first, *slow, fast, unused = rows
    assert (first, set(slow), fast) == ("broken", {"pipeline", "score"}, "prepare")
    assert unused == r"[bold]:smile:\x1b[2J"
    assert rows["broken"]["STATE"] == "unavailable"
    score = rows["score"]
    assert float(score["REQ/S"]) > 0
    assert float(score["P99"].removesuffix("ms")) >= 59
    assert (score["BATCH"], score["ERRS"], score["INST"]) == ("1", "0", "1")
    assert (score["CPU"][-1], score["MEM"][-1]) == ("%", "M")


@pytest.mark.parametrize("width", [20, 40, 60, 80, 160])
def test_many_long_names_fit_the_terminal(server, width):
    overview = OverviewSource(server.http).read()
    score = overview["models"][-1]
    overview["models"] = [{**score, "name": f"{'模型' * 30}_{n:03}"} for n in range(200)]
    lines = table(rows_of(None, overview, "p99", "*"), "p99", width, 22)
    assert len(lines) == 22
    assert "P99" in lines[0].plain
    assert "_019 " in lines[-2].plain
    assert lines[-1].plain.startswith("and 180 more")
    assert len({line.cell_len for line in lines[:-1]}) == 1
    assert lines[0].cell_len <= width


def test_the_table_can_be_exported_as_a_picture(server):
    console = Console(record=True, width=100, file=io.StringIO())
    print_once(console, OverviewSource(server.http), 0, pattern="s*")
    picture = console.export_svg()
    assert "score" in picture
    assert "prepare" not in picture


def test_it_says_why_there_is_no_table(server, top):
    for address, phrase in (
        (f"127.0.0.1:{free_port()}", "Connection refused. Is `pb-runtime serve` running there?"),
        (server.metrics, "has no /v2/overview"),
        (server.grpc, "gave no HTTP reply"),
    ):
        status, text = top(address)
        assert status == 1
        assert phrase in text


@pytest.mark.parametrize(
    "argument", ["ftp://localhost", "localhost:port", "--header=key", "--interval=0"]
)
def test_wrong_usage_is_refused(top, argument):
    with pytest.raises(SystemExit, match="2"):
        top("127.0.0.1:1", argument) if argument.startswith("--") else top(argument)


def test_it_reaches_a_restricted_server_over_https(tmp_path, top):
    key, certificate = make_certificate(tmp_path)
    (models := tmp_path / "models").mkdir()
    flags = (f"--http-server-key={key}", f"--http-server-cert={certificate}")
    with Server(models, *flags, "--http-restricted-api=statistics:admin-key=s=1") as server:
        url, trust = f"https://{server.http}", f"--ca-file={certificate}"
        assert "Pass its certificate with --ca-file" in top(url)[1]
        assert "expecting header 'admin-key'. Pass --header" in top(url, trust)[1]
        assert "0 models" in top(url, trust, "-H", "Admin-Key: s=1")[1]


@contextmanager
def in_terminal(address):
    """Gives the process, our end of its terminal, and what waits for a text to be drawn."""
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "pb_runtime", "top", address, "--interval=0.25"]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "160", "LINES": "24"}
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, env=environment)

    def wait_for(text):
        drawn = bytearray()

        def is_drawn():
            while select.select([ours], [], [], 0)[0]:
                drawn.extend(os.read(ours, 1 << 16))
            return text.encode() in drawn

        wait_until(is_drawn)

    try:
        yield process, ours, wait_for
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def test_the_live_view_outlasts_a_restart_and_restores_the_terminal(tmp_path):
    write_model(tmp_path, "echo", measured.ECHO)
    with Server(tmp_path) as first, in_terminal(first.http) as (process, terminal, wait_for):
        wait_for("sort: p99")
        os.write(terminal, b"s")
        wait_for("sort: rate")
        first.stop()
        wait_for("still trying")
        with Server(tmp_path, f"--http-port={first.http.rpartition(':')[2]}"):
            wait_for("The server restarted")
        os.write(terminal, b"q")
        wait_for("\x1b[?1049l")  # back from the other screen
        assert process.wait() == 0
        assert termios.tcgetattr(terminal)[3] & termios.ECHO
