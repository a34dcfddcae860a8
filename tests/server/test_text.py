"""Text reaches a client as the model or the label file had it."""

import json
import math

import pytest

from server import models
from serving import Server
from support import wait_until, write_model

# Sends one response for each list of PARTS, whose elements are in hexadecimal.
SPEAKER = """
import json

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL

def execute(requests):
    for request in requests:
        sender, asked = request.get_response_sender(), json.loads(request.parameters())
        parts, ending = json.loads(request.inputs()[0].as_numpy()[0]), asked.pop("ending", "")
        for number, part in enumerate(parts, 1):
            tensor = pb_utils.Tensor("TEXT", np.array(list(map(bytes.fromhex, part)), object))
            is_final = ending == "with the last" and number == len(parts)
            sender.send(pb_utils.InferenceResponse([tensor], parameters=asked), FINAL * is_final)
        if ending == "error":
            sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError("no")), FINAL)
        elif not ending:
            sender.send(flags=FINAL)
"""
SPEAKER_CONFIG = """
    input { name: "PARTS" data_type: TYPE_STRING dims: 1 }
    output { name: "TEXT" data_type: TYPE_STRING dims: -1 }
    model_transaction_policy { decoupled: true }
"""
LABELS = "café\n\n犬\n"
LABEL_FILES = {
    "bom": LABELS.encode("utf-8-sig"),
    "utf16": LABELS.replace("\n", "\r\n").encode("utf-16"),
    "utf16be": LABELS.encode("utf-16-be"),
    "utf32": LABELS.replace("\n", "\r").encode("utf-32"),
    "doubled_cr": LABELS.replace("\n", "\r\r\n").encode(),
}
ODD_FILES = {
    "legacy": "a\ncafé\n".encode("cp1252"),
    "cut": LABELS.encode("utf-16")[:-1],
    "pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
}
YOU, SMILE = "你".encode(), "🙂".encode()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("text")
    write_model(root, "speaker", SPEAKER, SPEAKER_CONFIG)
    files = LABEL_FILES | ODD_FILES
    config = "".join(
        f'output {{ name: "{name}" data_type: TYPE_INT64 dims: 3 label_filename: "{name}" }}'
        for name in files
    )
    answer = "def answer(r): return dict.fromkeys(r.requested_output_names(), np.int64([3, 2, 1]))"
    folder = write_model(root, "classes", models.source(answer), config)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    with Server(root, "--allow-grpc=false", "--http-header-forward-pattern=x-user") as started:
        (folder / "bom").write_text("labels are read at the load, so this edit changes no answer")
        yield started


def speak(server, parts, endpoint="generate_stream", headers=None, **parameters):
    parts = [[each.hex() for each in (p if isinstance(p, list) else [p])] for p in parts]
    body = {"PARTS": json.dumps(parts), **parameters}
    return server.request("POST", f"/v2/models/speaker/{endpoint}", body, headers)


def classes(server, output):
    outputs = [{"name": output, "parameters": {"classification": 3}}]
    return server.request("POST", "/v2/models/classes/infer", {"inputs": [], "outputs": outputs})


@pytest.mark.parametrize(
    ("parts", "texts"),
    [
        ([b"a" + YOU[:2], YOU[2:] + b"b"], ["a", "你b"]),
        ([SMILE[:1], b"", SMILE[1:2], SMILE[2:3], SMILE[3:]], ["", "", "", "", "🙂"]),
        ([[YOU[:1], SMILE[:3]], [YOU[1:], SMILE[3:]]], [["", ""], ["你", "🙂"]]),
        ([b"a" + YOU[:1], b"a" + YOU[:2], b"", b"a" + YOU], ["a", "a", "", "a你"]),
    ],
    ids=["two parts", "byte by byte", "two elements", "the whole text each time"],
)
def test_a_character_that_spans_responses_arrives_whole(server, parts, texts):
    assert [event["TEXT"] for event in speak(server, parts).events()] == texts


@pytest.mark.parametrize(
    ("ending", "texts"),
    [("", ["a", "\ufffd"]), ("with the last", ["a\ufffd"]), ("error", ["a", "\ufffd", None])],
)
def test_a_character_that_is_never_finished_is_marked(server, ending, texts):
    events = speak(server, [b"a" + YOU[:2]], ending=ending).events()
    assert [event.get("TEXT") for event in events] == texts


def test_bytes_that_are_not_text_can_be_recovered(server):
    data = b"\x89PNG\xff" + YOU + b"\xe4."
    assert speak(server, [data], "generate").json()["TEXT"].encode(errors="surrogateescape") == data
    events = speak(server, [YOU[:1], b"a", data]).events()
    text = "".join(event["TEXT"] for event in events)
    assert text.encode(errors="surrogateescape") == YOU[:1] + b"a" + data


def test_a_responses_parameters_may_be_any_number(server):
    answer = speak(server, [b"a"], "generate", a=math.nan, b=math.inf, c=0.1, d=-3).json()
    assert (math.isnan(answer["a"]), answer["b"], answer["c"], answer["d"]) == (
        True,
        math.inf,
        0.1,
        -3,
    )


def test_a_header_or_a_path_that_is_not_utf8_is_refused_and_not_altered(server):
    assert speak(server, [b"a"], "generate", {"x-user": "josé".encode()}).json()["x-user"] == "josé"
    refused = speak(server, [b"a"], "generate", {"x-user": "josé".encode("latin-1")})
    assert (refused.status, "the header x-user" in refused.error) == (400, True)
    assert "URL is not valid" in server.request("GET", "/v2/models/caf%E9").error


@pytest.mark.parametrize("file", LABEL_FILES)
def test_labels_read_the_same_however_they_were_saved(server, file):
    assert classes(server, file).json()["outputs"][0]["data"] == ["3:0:café", "2:1", "1:2:犬"]


def test_a_label_file_that_cannot_be_read_is_named(server):
    assert "classes/cut: not valid UTF-16" in classes(server, "cut").error
    assert "classes/pointer: it is a Git LFS pointer" in classes(server, "pointer").error
    assert classes(server, "legacy").json()["outputs"][0]["data"][0] == "3:0:a"
    wait_until(lambda: "classes/legacy:2 is not UTF-8" in server.log())
