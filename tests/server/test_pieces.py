"""Whatever the size of a piece, work in steps gives what work in one step gives."""

import asyncio
import base64
import json
import math
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from pb_runtime.errors import InferenceError
from pb_runtime.server import steps
from pb_runtime.server.grpc import plans
from pb_runtime.server.grpc.schema import service_pb2
from pb_runtime.server.http import documents, endpoints, outline, replies
from pb_runtime.server.http.characters import Characters
from pb_runtime.server.http.generate_plans import plan_for
from pb_runtime.server.http.infer_plans import parse_head, parse_small
from pb_runtime.server.settings import Settings
from pb_runtime.wire import strings
from pb_runtime.wire.tensor import WireTensor

DEPTH = 6
MODELS = {
    "open": SimpleNamespace(inputs={}),
    "declared": SimpleNamespace(inputs={"x": SimpleNamespace(dtype="BYTES", outer=(-1, -1))}),
}
CORE = SimpleNamespace(settings=Settings(max_json_depth=DEPTH), model=lambda name, _: MODELS[name])

thorough = settings(max_examples=100, deadline=None)
pieces = st.integers(16, 60)
texts = st.text('ab ,:[]{}"\\\n\0éu€😀', max_size=30)
scalars = st.booleans() | st.integers(-9, 300) | st.floats() | texts
values = st.recursive(
    st.none() | scalars,
    lambda inner: st.lists(inner) | st.dictionaries(texts, inner),
    max_leaves=12,
)
parameters = st.dictionaries(texts, scalars, max_size=6)
ELEMENTS = {
    "BOOL": st.booleans(),
    "INT8": st.integers(-128, 128),
    "INT64": st.integers(-(2**63), 2**63 - 1),
    "FP32": st.floats(width=32),
    "FP64": st.floats(),
    "BYTES": texts,
}


@st.composite
def inputs(draw):
    dtype = draw(st.sampled_from(list(ELEMENTS)))
    shape = draw(st.lists(st.integers(0, 4), min_size=1, max_size=3))
    size = math.prod(shape)
    data = draw(st.lists(ELEMENTS[dtype], min_size=size, max_size=size))
    if draw(st.booleans()):
        data = np.array(data, object).reshape(shape).tolist()
    members = {"name": "x" + draw(texts), "datatype": dtype, "shape": shape, "data": data}
    return dict(draw(st.permutations(list(members.items()))))


@st.composite
def damaged(draw, messages, marks):
    """Half of them are left whole."""
    message = draw(messages)
    if draw(st.booleans()):
        at = draw(st.integers(0, len(message)))
        message = message[:at] + draw(marks) + message[at + draw(st.integers(0, 2)) :]
    return message


def written(documents):
    def write(document, indent, is_ascii):
        return json.dumps(document, indent=indent, ensure_ascii=is_ascii).encode()

    whole = st.builds(write, documents, st.sampled_from([None, 0, 9]), st.booleans())
    return damaged(whole, st.sampled_from([b"", b"\xff", b"[1]", *map(str.encode, '[]{},:"\\1 ')]))


def outcome(work, piece):
    """Of a text that is both malformed and too deep, either may be said."""
    with patch.object(steps, "PIECE", piece):
        try:
            return repr(asyncio.run(work()))
        except InferenceError as error:
            syntax = ("failed to parse", "levels deep", "not a ModelInferRequest")
            return any(phrase in error.message for phrase in syntax)


def assert_same(work, piece):
    assert outcome(work, piece) == outcome(work, 1 << 20)


def described(plan):
    tensors = [
        (*spec[:4], spec.data if isinstance(spec.data, bytes | None) else b"".join(spec.data))
        for spec in plan.inputs
    ]
    own = sorted(json.loads(plan.parameters or "{}").items())
    return tensors, plan.outputs, own, plan.request_id, plan.priority


async def rebuilt(value):
    if isinstance(value, outline.LongString):
        return await outline.text_in(value)
    parts = [await outline.load(part) for part in outline.parts_of(value)]
    if isinstance(value, list | outline.LongArray):
        return [await rebuilt(each) for part in parts for each in part]
    if isinstance(value, dict | outline.LongObject):
        return {key: await rebuilt(each) for part in parts for key, each in part.items()}
    return value


@thorough
@given(written(st.dictionaries(texts, values)), pieces)
@example(b'{"a":[1,%b,2]}' % (b" " * 40), 16)
@example(b'{"a":[%b]}' % (b"1," * 40), 16)
@example(b'{"a":"%b"}' % (rb"a\ud83d\ude00\\\"" * 20), 17)
@example(b'{"a":%b1%b}' % (b"[" * DEPTH, b"]" * DEPTH), 16)
def test_any_json_is_read_the_same(text, piece):
    assert_same(lambda: documents.read(text, DEPTH, rebuilt), piece)


@pytest.mark.parametrize(
    "number",
    ["1.{}", "-0.{}25e2001", "12{}e-2000", "1e{}2", "0.{}", "1{}", "{}1", "1.{}e", "1.{}x", "1{}."],
)
def test_a_number_of_any_length_is_read_the_same(number):
    text = b'{"a":%b}' % number.format("0" * 2000).encode()
    assert_same(lambda: documents.read(text, DEPTH, rebuilt), 16)


REQUESTS = st.fixed_dictionaries(
    {"inputs": st.lists(inputs(), max_size=2)},
    optional={
        "id": texts,
        "parameters": parameters.map(lambda own: own | {"priority": 3}),
        "outputs": st.lists(st.fixed_dictionaries({"name": texts, "parameters": parameters})),
        "ignored": values,
    },
)


@thorough
@given(written(REQUESTS), pieces)
def test_an_infer_request_has_the_same_plan(text, piece):
    async def work():
        return described((await parse_head(CORE, "open", -1, text))[0])

    assert_same(work, piece)


@thorough
@given(written(REQUESTS))
@example(b'{"parameters":{"a":NaN,"b":1.0,"c":1e20},"inputs":[]}')
@example(b'{"id":null,"inputs":[{"name":"x","datatype":"INT8","shape":[1],"data":null}]}')
def test_an_infer_request_has_the_same_plan_by_way_of_its_layout(text):
    async def whole():
        return described((await parse_head(CORE, "open", -1, text))[0])

    async def by_layout():
        plan, _, specs, request_id = parse_small("open", text, DEPTH)
        return described(replace(plan, inputs=specs, request_id=request_id))

    assert outcome(by_layout, 1 << 20) == outcome(whole, 1 << 20)


GENERATED = st.fixed_dictionaries(
    {"x": inputs().map(lambda entry: entry["data"]) | values},
    optional={"id": texts, "other": scalars, "parameters": parameters},
)


@thorough
@given(written(GENERATED), st.sampled_from(list(MODELS)), pieces)
def test_a_generate_request_has_the_same_plan(text, model, piece):
    async def plan(document):
        return described((await plan_for(CORE, model, "", document))[0])

    assert_same(lambda: documents.read(text, DEPTH, plan), piece)


@thorough
@given(damaged(st.binary().map(base64.encodebytes), st.sampled_from([b"", b"=", b"!"])), pieces)
def test_an_uploaded_file_has_the_same_bytes(encoded, piece):
    text = json.dumps({"parameters": {"file:1/a": encoded.decode()}}).encode()
    assert_same(lambda: documents.read(text, DEPTH, endpoints._overrides), piece)


@st.composite
def messages(draw):
    message = service_pb2.ModelInferRequest(model_name="m")
    for entry in draw(st.lists(inputs(), max_size=2)):
        dtype, data = entry["datatype"], np.array(entry["data"], object).ravel().tolist()
        tensor = message.inputs.add(name=entry["name"], datatype=dtype, shape=entry["shape"])
        data = [each.encode() for each in data] if dtype == "BYTES" else data
        getattr(tensor.contents, plans._CONTENTS[dtype]).extend(data)
    for name in draw(st.lists(texts, max_size=2)):
        message.outputs.add(name=name).parameters["classification"].int64_param = 2
    for key, text in draw(st.dictionaries(texts, texts, max_size=3)).items():
        message.parameters[key].string_param = text
    return message.SerializeToString()


UNPACKED = b"\x0a\x01x\x12\x04INT8\x18\x28\x2a\x50" + b"\x10\x07" * 40
GROUP = b"\x7b" + b"\x08\x01" * 30 + b"\x7c"


@thorough
@given(damaged(messages(), st.binary(max_size=1)), pieces)
@example(b"\x2a%c%b%b" % (len(UNPACKED), UNPACKED, GROUP), 16)
def test_a_grpc_request_has_the_same_plan(head, piece):
    async def work():
        with patch.object(plans, "LONGEST_CACHED", 0):
            plan, *model = await plans.plan_of(head, ())
        return described(plan), model

    # A damaged message may have several faults, and then any of them may be named.
    whole, stepwise = outcome(work, 1 << 20), outcome(work, piece)
    assert whole == stepwise or (type(whole), type(stepwise)) == (bool, bool)


def assert_written_the_same(tensors, make_strings, piece):
    async def write(in_steps):
        writer = make_strings()
        return [
            json.loads(
                await replies.filled(replies.mark(0), [(tensor, writer)])
                if in_steps
                else replies.values_of(tensor, writer)
            )
            for tensor in tensors
        ]

    with patch.object(replies, "_MOST_NUMBERS", 3):
        assert outcome(lambda: write(True), piece) == outcome(lambda: write(False), piece)


@thorough
@given(arrays.arrays(np.float16, st.integers(0, 20)))
def test_numbers_are_written_the_same(array):
    tensor = WireTensor("y", "FP16", array.shape, array.nbytes, array.tobytes())
    assert_written_the_same([tensor], lambda: None, 16)


@thorough
@given(
    st.lists(st.lists(texts.map(str.encode) | st.binary(max_size=70), max_size=6), max_size=3),
    st.sampled_from([Characters, lambda: replies.Strings("strict")]),
    pieces,
)
def test_strings_are_written_the_same(responses, make_strings, piece):
    contents = [(len(each), strings.serialize(np.array(each, object))) for each in responses]
    tensors = [WireTensor("y", "BYTES", (count,), len(data), data) for count, data in contents]
    assert_written_the_same(tensors, make_strings, piece)


def test_many_tasks_take_one_step_in_each_turn_of_the_loop():
    events = []

    async def work():
        for _ in range(5):
            await steps.pause()
            events.append("step")

    async def main():
        tasks = asyncio.gather(*(work() for _ in range(20)))
        while not tasks.done():
            events.append("turn")
            await asyncio.sleep(0)

    with patch.object(steps, "_SHARE_SECONDS", 0):
        asyncio.run(main())
    assert (events.count("step"), "stepstep" in "".join(events)) == (100, False)
