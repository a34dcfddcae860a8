import subprocess
import sys
from pathlib import Path

FEED = Path(__file__).parents[2] / "examples/video/feed.py"


def test_every_frame_is_checked_and_the_region_is_removed():
    command = [sys.executable, FEED, "--frames", "30"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as client:
        output, errors = client.communicate()
    assert (client.returncode, errors) == (0, b"")
    assert output.startswith(b"30 frames each way, every result right")
    assert b"Through a region" in output and b"Through a connection" in output
    assert not Path(f"/dev/shm/frames-{client.pid}").exists()
