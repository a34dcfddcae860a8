"""Feed uncompressed 1080p frames to a server in two ways, and check each result.

A camera is simulated: a ball crosses a noisy background. Each frame is drawn in a free slot, and
its request says only where that slot lies: in a region of system shared memory, for a Triton
client, or in the server's own arena, for a connected process.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import tritonclient.grpc as grpc
from tritonclient.utils import shared_memory

import pb_runtime

MODELS = Path(__file__).parent / "models"
SHAPE = (1080, 1920, 3)
FRAME_BYTES = 1080 * 1920 * 3
SLOTS = 3  # frames in flight
BALL = 32  # pixels


class Camera:
    def __init__(self):
        self.background = np.random.default_rng(0).integers(0, 200, SHAPE, np.uint8)
        self.background_sum = checksum(self.background)

    def draw(self, number, frame):
        """Write a whole frame, and return the position and checksum that the model should find."""
        top, left = 8 * (3 * number % 131), 8 * (5 * number % 236)
        rows = slice(top, top + BALL)
        frame[:] = self.background
        frame[rows, left : left + BALL] = 255
        total = self.background_sum - checksum(self.background[rows]) + checksum(frame[rows])
        return [top, left], total % 2**64


def checksum(pixels):
    return int(pixels.reshape(-1).view(np.uint64).sum())


def feed(track, slots, count):
    """`track(slot)` gives the model's two outputs for that slot. Returns the seconds taken."""
    camera, in_flight = Camera(), deque()

    def check_oldest():
        number, expected, request = in_flight.popleft()
        position, total = request.result()
        if (found := (position.tolist(), total.item())) != expected:
            sys.exit(f"frame {number}: expected {expected}, got {found}")

    for slot in slots:
        slot[:] = 0  # fault the pages in before the clock starts
    with ThreadPoolExecutor(SLOTS) as threads:
        started = time.perf_counter()
        for number in range(count):
            if len(in_flight) == SLOTS:
                check_oldest()  # a slot is ours again once its result is back
            expected = camera.draw(number, slots[number % SLOTS])
            in_flight.append((number, expected, threads.submit(track, number % SLOTS)))
        while in_flight:
            check_oldest()
        return time.perf_counter() - started


def through_a_region(address, count):
    name, size = f"frames-{os.getpid()}", SLOTS * FRAME_BYTES

    def track(slot):
        frame = grpc.InferInput("FRAME", list(SHAPE), "UINT8")
        frame.set_shared_memory(name, FRAME_BYTES, offset=slot * FRAME_BYTES)
        result = client.infer("tracker", [frame])
        return result.as_numpy("POSITION"), result.as_numpy("CHECKSUM")

    with grpc.InferenceServerClient(address) as client, ExitStack() as stack:
        region = shared_memory.create_shared_memory_region(name, f"/{name}", size)
        stack.callback(shared_memory.destroy_shared_memory_region, region)
        client.register_system_shared_memory(name, f"/{name}", size)
        stack.callback(client.unregister_system_shared_memory, name)
        slots = shared_memory.get_contents_as_numpy(region, np.uint8, (SLOTS, *SHAPE))
        return feed(track, slots, count)


def through_a_connection(socket, count):
    def track(slot):
        result = runtime.infer("tracker", {"FRAME": slots[slot]})
        return result["POSITION"], result["CHECKSUM"]

    with pb_runtime.connect(socket) as runtime:
        slots = [runtime.empty(SHAPE, np.uint8) for _ in range(SLOTS)]
        return feed(track, slots, count)


def copy_rate():
    """Bytes a second for a plain copy of frames, as a yardstick."""
    source, slots = np.ones(SHAPE, np.uint8), np.ones((SLOTS, *SHAPE), np.uint8)
    started = time.perf_counter()
    for number in range(60):
        slots[number % SLOTS] = source
    return 60 * FRAME_BYTES / (time.perf_counter() - started)


@contextmanager
def server(socket):
    """Run `pb-runtime serve` on a free port, and give its address."""
    command = [sys.executable, "-m", "pb_runtime", "serve", f"--model-repository={MODELS}"]
    command += [
        f"--listen={socket}",
        "--grpc-port=0",
        "--allow-http=false",
        "--allow-metrics=false",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (started := re.search(r"Started .* at (\S+:\d+)", log)):
                log += process.stderr.readline() or sys.exit(log)
            yield started[1]
        finally:
            process.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=1000)
    count = parser.parse_args().frames

    with tempfile.TemporaryDirectory() as folder, server(socket := f"{folder}/pb.sock") as address:
        ways = {
            "region": through_a_region(address, count),
            "connection": through_a_connection(socket, count),
        }

    print(f"{count} frames each way, every result right")
    for way, seconds in ways.items():
        rate = count * FRAME_BYTES / seconds
        print(f"Through a {way}: {count / seconds:.0f} frames/s, {rate / 1e9:.2f} GB/s")
    print(f"A plain copy runs at {copy_rate() / 1e9:.2f} GB/s here.")


if __name__ == "__main__":
    main()
