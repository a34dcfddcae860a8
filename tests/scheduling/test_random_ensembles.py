"""Random ensembles give what a plain evaluator gives, whatever the timing of their steps."""

import inspect
import random
import zlib
from dataclasses import dataclass

import pytest

from api.puppets import DECOUPLED, PATIENCE, TWO_INSTANCES, write_ensemble, x
from support import write_model


def behave(streams, inputs, names):
    """A step's responses, each as outputs and parameters. They depend on all that it got."""
    seed = zlib.crc32(repr((sorted(inputs.items()), sorted(names))).encode())
    dice = random.Random(seed)
    return [
        (
            {name: dice.randrange(1 << 30) for name in sorted(names) if dice.random() < 0.85},
            {"from": dice.randrange(1 << 30)} if dice.random() < 0.5 else {},
        )
        for _ in range(dice.choice([0, 1, 2, 3, 3, 10]) if streams else 1)
    ]


MODEL = f"""
import random, time, zlib

{inspect.getsource(behave)}

def execute(requests):
    (request,) = requests
    inputs = {{tensor.name(): tensor.as_numpy().item() for tensor in request.inputs()}}
    sender = request.get_response_sender()
    for outputs, parameters in behave(STREAMS, inputs, request.requested_output_names()):
        time.sleep(random.choice([0, 0, 0, 0.001]))
        tensors = [pb_utils.Tensor(name, np.int32([value])) for name, value in outputs.items()]
        sender.send(pb_utils.InferenceResponse(tensors, parameters=parameters))
    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


@dataclass
class Row:
    """One value of a tensor, or None if it was omitted."""

    value: int | None
    responses: dict  # of each streaming step that it descends from
    parameters: tuple  # their rank, and the parameters


def agree(one, other):
    return all(other.responses.get(step, n) == n for step, n in one.responses.items())


def join(names, rows, streams):
    """Each set of rows that belong together, by name. It knows all rows in advance."""
    inner = [n for n in names if not any(streams[n] < streams[other] for other in names)]
    unused = {name: list(rows[name]) for name in names}
    for first in rows[inner[0]]:
        chosen = {inner[0]: first}
        for name in sorted(set(names) - {inner[0]}, key=lambda name: (name not in inner, name)):
            fitting = [r for r in unused[name] if all(agree(r, c) for c in chosen.values())]
            chosen |= {name: fitting[0]} if fitting else {}
        if len(chosen) == len(names):
            for name in inner:
                unused[name] = [row for row in unused[name] if row is not chosen[name]]
            yield chosen, inner


def evaluate(steps, wanted, value):
    rows, streams = {"X": [Row(value, {}, ((-1, -1), {}))]}, {"X": set()}
    for number, (model, inputs, outputs) in enumerate(steps):
        is_stream, count = model == "stream", 0
        inherited = set().union(*(streams[name] for name in inputs))
        own_streams = inherited | ({number} if is_stream else set())
        for name in outputs:
            rows[name], streams[name] = [], own_streams
        for chosen, inner in join(list(inputs), rows, streams):
            given = {name: row.value for name, row in chosen.items() if row.value is not None}
            is_skipped = inherited and given.keys().isdisjoint(inner)
            responses = [] if is_skipped else behave(is_stream, given, outputs)
            for values, parameters in responses or ([({}, {})] if inherited else []):
                descent = {s: n for row in chosen.values() for s, n in row.responses.items()}
                descent |= {number: (count := count + 1)} if is_stream else {}
                latest = max((row.parameters for row in chosen.values()), key=lambda p: p[0])
                latest = ((len(own_streams), number), parameters) if parameters else latest
                for name in outputs:
                    rows[name].append(Row(values.get(name), descent, latest))

    delivered, is_streamed = set(), any(streams[name] for name in wanted)
    for chosen, _ in join(wanted, rows, streams):
        present = {name: row for name, row in chosen.items() if row.value is not None}
        news = {id(row) for name, row in present.items() if streams[name]} - delivered
        delivered |= news
        if news or not is_streamed:
            parameters = max((row.parameters for row in chosen.values()), key=lambda p: p[0])[1]
            yield {name: row.value for name, row in present.items()}, parameters


def random_graph(dice):
    """Steps in an order in which they can run, and the ensemble's outputs."""
    steps, tensors, unread = [], ["X"], {"X"}
    for number in range(dice.randint(2, 5)):
        inputs = dice.sample(tensors, min(dice.choice([1, 1, 2, 3]), len(tensors)))
        outputs = [f"t{number}_{n}" for n in range(dice.randint(1, 2))]
        streams = dice.random() < 0.45 and sum(step[0] == "stream" for step in steps) < 3
        same = [{name: name for name in names} for names in (inputs, outputs)]
        steps.append(("stream" if streams else "plain", *same))
        tensors += outputs
        unread = unread - set(inputs) | set(outputs)
    return steps, sorted(unread | {dice.choice(tensors[1:])})


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("random_ensembles")


@pytest.fixture(scope="module")
def runtime(root, open_module_runtime):
    write_model(root, "plain", MODEL + "STREAMS = False", TWO_INSTANCES)
    write_model(root, "stream", MODEL + "STREAMS = True", DECOUPLED + TWO_INSTANCES)
    return open_module_runtime(root)


@pytest.mark.parametrize("seed", range(60))
def test_a_random_ensemble_pairs_outputs_and_parameters_by_their_origin(runtime, root, seed):
    steps, wanted = random_graph(random.Random(seed))
    write_ensemble(root, "random", steps, wanted)
    runtime.load("random")
    streams = [runtime.stream("random", x(value), timeout=PATIENCE) for value in range(4)]
    for value, stream in enumerate(streams):
        got = [({name: a.item() for name, a in r.items()}, r.parameters) for r in stream]
        assert got == list(evaluate(steps, wanted, value))
