"""Every kind of request, each with an answer that can be checked."""

import asyncio
import itertools
from pathlib import Path

import numpy as np

from core.cases import LARGE, MIB, SMALL, descriptors, used
from pb_runtime import InferenceError
from support import is_running, write_model

PARTS = 5
HANG_SECONDS = 90
_TENSORS = """
input { name: "x" data_type: TYPE_INT32 dims: -1 }
output { name: "y" data_type: TYPE_INT32 dims: -1 }
"""
_BATCHED = "max_batch_size: 8\n" + _TENSORS
_HELPERS = """
def x_of(request):
    return request.inputs()[0].as_numpy()

def answer(y):
    return pb_utils.InferenceResponse([pb_utils.Tensor("y", y)])
"""
_ADD_ONE = """
def execute(requests):
    return [answer(x_of(request) + 1) for request in requests]
"""
_STREAM = f"""
def execute(requests):
    for request in requests:
        sender = request.get_response_sender()
        for part in range({PARTS}):
            sender.send(answer(x_of(request) + part))
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
_CALL = """
def execute(requests):
    return [
        pb_utils.InferenceRequest(
            model_name="plain", inputs=request.inputs(), requested_output_names=["y"]
        ).exec()
        for request in requests
    ]
"""
_SUM = """
sums = {}

def execute(requests):
    (request,) = requests
    starts = request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START
    total = x_of(request) + (0 if starts else sums.pop(request.correlation_id()))
    if not request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
        sums[request.correlation_id()] = total
    return [answer(total)]
"""
_STEP = """{ model_name: "%s" model_version: -1
    input_map { key: "x" value: "%s" } output_map { key: "y" value: "%s" } }"""
_STEPS = f"{_STEP % ('plain', 'x', 'between')}, {_STEP % ('batched', 'between', 'y')}"

MODELS = {
    "plain": (_ADD_ONE, _BATCHED),
    "batched": (_ADD_ONE, _BATCHED + "dynamic_batching { max_queue_delay_microseconds: 200 }"),
    "stream": (_STREAM, _BATCHED + "model_transaction_policy { decoupled: true }"),
    "caller": (_CALL, _BATCHED),
    "summer": (
        _SUM,
        _TENSORS + "max_batch_size: 1 sequence_batching {"
        " max_sequence_idle_microseconds: 60000000 oldest { max_candidate_sequences: 1000 } }",
    ),
}

_sequence_ids = itertools.count(1)


def write_one(root, name):
    source, config = MODELS[name]
    return write_model(root, name, _HELPERS + source, config)


def write_models(root):
    for name in MODELS:
        write_one(root, name)
    (Path(root) / "pipeline/1").mkdir(parents=True)
    (Path(root) / "pipeline/config.pbtxt").write_text(
        f'platform: "ensemble"\n{_BATCHED} ensemble_scheduling {{ step [{_STEPS}] }}'
    )
    return root


def payload(mark, size=SMALL):
    return np.arange(mark, mark + size, dtype=np.int32)[None]


def check(result, expected):
    assert np.array_equal(result["y"], expected), f"wrong answer: {result['y']} for {expected}"


def plain(runtime, x, **options):
    check(runtime.infer("plain", {"x": x}, **options), x + 1)


def large(runtime, x, **options):
    plain(runtime, payload(x[0, 0], MIB // 4 if x[0, 0] % 8 == 0 else LARGE), **options)


def batched(runtime, x, **options):
    streams = [runtime.stream("batched", {"x": x + index}, **options) for index in range(4)]
    for index, results in enumerate(streams):
        check(next(results), x + index + 1)


def stream(runtime, x, **options):
    parts = 0
    for result in runtime.stream("stream", {"x": x}, **options):
        check(result, x + parts)
        parts += 1
    assert parts == PARTS


def bls(runtime, x, **options):
    check(runtime.infer("caller", {"x": x}, **options), x + 1)


def ensemble(runtime, x, **options):
    check(runtime.infer("pipeline", {"x": x}, **options), x + 2)


def sequence(runtime, x, **options):
    options["sequence_id"] = next(_sequence_ids)
    for step in (1, 2, 3):
        flags = {"sequence_start": step == 1, "sequence_end": step == 3}
        check(runtime.infer("summer", {"x": x}, **flags, **options), x * step)


def awaited(runtime, x, **options):
    check(asyncio.run(runtime.ainfer("plain", {"x": x}, **options)), x + 1)


KINDS = [plain, large, batched, stream, bls, ensemble, sequence, awaited]


def all_ready(runtime):
    return all(model["state"] == "READY" for model in runtime.status()["models"].values())


def restarts(runtime):
    return sum(model["restarts"] for model in runtime.status()["models"].values())


def children():
    """This process's living children."""
    listings = Path("/proc/self/task").glob("*/children")
    pids = set()
    for listing in listings:
        try:
            pids.update(map(int, listing.read_text().split()))
        except OSError:  # the thread has ended
            continue
    return set(filter(is_running, pids))


def holdings(runtime):
    segments = len(runtime._engine.arena.segments)  # they stay, with two descriptors each
    return {
        "arena bytes": used(runtime),
        "descriptors": len(descriptors()) - 2 * segments,
        "processes": len(children()),
    }


def attempt(kind, runtime, x):
    try:
        kind(runtime, x, timeout=HANG_SECONDS)
    except InferenceError as error:
        if "SIGKILL" in error.message:
            return "errors that name the kill"
        # A sequence that the repair has ended is unknown to the new scheduler.
        if "interrupt" in error.message or (kind is sequence and "START" in error.message):
            return "errors that follow a signal"
        raise
    return "right answers"
