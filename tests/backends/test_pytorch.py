"""TorchScript on the `pytorch` backend. Tests of what holds in any process run in this one."""

import re

import ml_dtypes
import numpy as np
import pytest

from backends.batching import together
from pb_runtime import InferenceError, Runtime

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch

from backends.torch_models import (  # noqa: E402
    IN_THREES,
    listed,
    parameters,
    place,
    signature,
    tensors,
    write_script,
)

SAME = "def forward(self, x): return x"
SUBTRACT = "def forward(self, a, b): return a - b, a + b"
TYPES = {
    "BOOL": bool, "FP16": np.float16, "BF16": ml_dtypes.bfloat16, "FP32": np.float32,
    "FP64": np.float64,
    **{name.upper(): name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
}  # fmt: skip


@pytest.fixture
def serve(tmp_path, open_runtime):
    def serve(source, config, **attributes):
        write_script(tmp_path, "m", source, config, **attributes)
        return open_runtime(tmp_path, in_process=True)

    return serve


@pytest.mark.parametrize(
    "selector", ["", 'backend: "pytorch"', 'platform: "pytorch_libtorch"', 'platform: "libtorch"']
)
def test_each_of_tritons_selectors_finds_the_backend(serve, selector):
    assert listed(serve(SAME, signature() + selector).infer("m", {"X": [2]})) == {"Y": [2]}


@pytest.mark.parametrize(
    ("declared", "first", "second"),
    [
        ("b a", "a", "b"),
        ("IN__1 other__0", "other__0", "IN__1"),
        ("Q P", "Q", "P"),
        ("b IN__0", "b", "IN__0"),  # no rule fits both, so the order decides
    ],
)
def test_inputs_go_by_name_or_number_or_order(serve, declared, first, second):
    runtime = serve(SUBTRACT, signature(declared, "LESS MORE"))
    assert listed(runtime.infer("m", {first: [5], second: [2]})) == {"LESS": [3], "MORE": [7]}


def test_outputs_go_by_number(serve):
    runtime = serve(SUBTRACT, signature("a b", "OUT__1 OUT__0"))
    assert listed(runtime.infer("m", {"a": [5], "b": [2]})) == {"OUT__0": [3], "OUT__1": [7]}
    assert listed(runtime.infer("m", {"a": [5], "b": [2]}, outputs=["OUT__1"])) == {"OUT__1": [7]}


def test_dicts_go_by_name(serve):
    source = """
    def forward(self, given: Dict[str, Tensor]):
        return {"unused": given["P"], "less": given["P"] - given["Q"], "same": given["Q"]}
    """
    runtime = serve(source, signature("Q P", "same less"))
    assert listed(runtime.infer("m", {"P": [5], "Q": [2]})) == {"less": [3], "same": [2]}


def test_a_key_that_a_dict_lacks_is_named(serve):
    runtime = serve('def forward(self, x): return {"logits": x}', signature())
    with pytest.raises(InferenceError, match=r"output 'Y', but the model returns \['logits'\]"):
        runtime.infer("m", {"X": [1]})


def test_lists_of_tensors_and_numbers_are_outputs(serve):
    config = signature("x", "A B") + tensors("output", "N", data_type="INT32")
    runtime = serve("def forward(self, x): return [x, -x], x.numel()", config)
    assert listed(runtime.infer("m", {"x": [1, 2]})) == {"A": [1, 2], "B": [-1, -2], "N": [2]}


def test_an_optional_input_takes_its_default(serve):
    source = """
    def forward(self, x, bias: Optional[Tensor], scale: int = 10):
        return x * scale if bias is None else x * scale + bias
    """
    runtime = serve(source, signature("x") + tensors("input", "bias", more="optional: true"))
    assert listed(runtime.infer("m", {"x": [1]})) == {"Y": [10]}
    assert listed(runtime.infer("m", {"x": [1], "bias": [2]})) == {"Y": [12]}


@pytest.mark.parametrize("name", TYPES)
def test_every_type_is_joined_and_split(serve, name):
    runtime = serve(SAME, IN_THREES + signature(data_type=name))
    arrays = [np.array(rows, TYPES[name]) for rows in ([[0, 1]], [[1, 1], [1, 0]])]
    results = together(runtime, "m", *(({"X": array}, None) for array in arrays))
    for result, array in zip(results, arrays, strict=True):
        np.testing.assert_array_equal(result["Y"], array, strict=True)


def test_strings_are_lists_along_the_batch(serve):
    source = """
    def forward(self, words: List[str]):
        return [word + "/" + str(len(words)) for word in words]
    """
    config = signature(data_type="STRING", dims=1, more="reshape { shape: [] }")
    runtime = serve(source, IN_THREES + config)
    first, bad, last = together(
        runtime, "m", *(({"X": [[word]]}, None) for word in ("é\0", b"\xff", ""))
    )
    assert (listed(first), listed(last)) == ({"Y": [["é\0/2".encode()]]}, {"Y": [[b"/2"]]})
    assert (bad.code, "'X' must be UTF-8" in bad.message) == ("INVALID_ARG", True)


def test_a_request_that_fails_leaves_its_batch_unharmed(serve):
    source = "def forward(self, x): return torch.tensor([10, 11])[x]"
    runtime = serve(source, IN_THREES + signature(data_type="INT64"))
    first, bad, last = together(runtime, "m", *(({"X": [[at]]}, None) for at in (1, 7, 0)))
    assert (listed(first), listed(last)) == ({"Y": [[11]]}, {"Y": [[10]]})
    assert re.search("PyTorch execute failure.*index 7 is out of bounds", bad.message, re.DOTALL)


def test_an_output_of_another_type_fails_by_its_name(serve):
    runtime = serve("def forward(self, x): return x.long()", signature())
    with pytest.raises(InferenceError, match=r"'Y' is TYPE_FP32 in .* returned TYPE_INT64"):
        runtime.infer("m", {"X": [1]})


def test_ragged_inputs_come_flat_and_a_batch_output_is_scattered(serve):
    source = """
    def forward(self, values, counts):
        return values + torch.repeat_interleave(counts.long(), counts.long()) * 10 + len(counts)
    """
    config = f"""{IN_THREES} {tensors("input", "X", more="allow_ragged_batch: true")}
        {tensors("output", "Y")} batch_output {{ target_name: "Y" source_input: "X" }}
        batch_input {{
            target_name: "N" kind: BATCH_ELEMENT_COUNT data_type: TYPE_INT32 source_input: "X"
        }}"""
    rows = ([100, 200], [300], [400, 500, 600])
    results = together(serve(source, config), "m", *(({"X": [row]}, None) for row in rows))
    assert [each["Y"].tolist() for each in results] == [[[123, 223]], [[313]], [[433, 533, 633]]]


@pytest.mark.parametrize(
    ("x", "before", "start", "total", "after"),
    [
        ("X__1", "BEFORE__2", "START__0", "SUM__1", "AFTER__0"),
        ("x", "before", "start", "SUM__1", "AFTER__0"),
    ],
)
def test_each_sequence_has_its_own_state(serve, x, before, start, total, after):
    source = """
    def forward(self, start, x, before):
        total = torch.where(start, x, x + before)
        return total, -total
    """
    config = f"""max_batch_size: 2 {signature(x, total, dims=1)} sequence_batching {{
        max_sequence_idle_microseconds: 60000000
        control_input {{ name: "{start}" control {{ bool_false_true: [false, true] }} }}
        state {{ input_name: "{before}" output_name: "{after}" data_type: TYPE_FP32 dims: 1 }}
    }}"""
    runtime = serve(source, config)
    answers = [
        runtime.infer("m", {x: [[value]]}, sequence_id=key, sequence_start=is_first)[total].item()
        for key, value, is_first in ((1, 1, True), (2, 10, True), (1, 2, False), (2, 20, False))
    ]
    assert answers == [-1, -10, -3, -30]


@pytest.mark.parametrize(("value", "expected"), [(None, 1), ("true", 1), ("false", 0)])
def test_inference_mode_is_on_unless_it_is_turned_off(serve, value, expected):
    source = "def forward(self, x): return x + int(torch.is_inference(x + 1))"
    config = signature() + (parameters(INFERENCE_MODE=value) if value else "")
    assert listed(serve(source, config).infer("m", {"X": [0]})) == {"Y": [expected]}


@pytest.mark.parametrize(
    ("source", "config", "message"),
    [
        (SAME, None, "the config declares no input, and only a .pt2 file can supply them"),
        (SUBTRACT, signature("a"), "needs the input 'b', which the config does not declare"),
        (SAME, signature("P Q"), "'Q' is number 1, counting from 0, but the model takes ['x']"),
        (SUBTRACT, signature("A__0 B__0"), "'A__0' and 'B__0' are both the model's 'a'"),
        (SAME, signature("x", "Y__1"), "output 'Y__1' is number 1, counting from 0, but the model"),
        (SAME, signature(data_type="STRING"), "List[str], but RESULT has the type Tensor"),
        ("def forward(self, n: int): return torch.ones(n)", signature(), "'n' has the type int"),
        (
            "def forward(self, x: List[str]): return x",
            signature(data_type="STRING", dims=[2, 2]),
            "has the shape [2, 2] in the config, but a List[str] has one dimension",
        ),
        (
            SAME,
            tensors("input", "x", more="optional: true") + tensors("output", "Y"),
            "needs the input 'x', which the config makes optional",
        ),
        ("def other(self, x): return x", signature(), "its module has no forward method"),
        (SAME, signature() + "model_transaction_policy { decoupled: true }", "cannot be decoupled"),
        (SAME, signature() + parameters(INFERENCE_MODE="maybe"), "must be true or false"),
        (SAME, signature() + parameters(INTRA_OP_THREAD_COUNT="many"), "must be a whole number"),
    ],
)  # fmt: skip
def test_a_config_that_contradicts_its_file_fails_the_load(serve, source, config, message):
    with pytest.raises(InferenceError, match=re.escape(message)):
        serve(source, config)


def flip_a_weight(path):
    data = path.read_bytes()
    path.write_bytes(data.replace(np.float32(7).tobytes(), np.float32(8).tobytes(), 1))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "may have been cut short"),
        (lambda path: path.write_bytes(b""), "not a whole zip archive"),
        (flip_a_weight, "it is damaged: Bad CRC-32"),
        (lambda path: torch.save({"w": torch.ones(1)}, path), "Weights from torch.save need"),
        (
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
            "run `git lfs pull`",
        ),
        (lambda path: (path.unlink(), path.mkdir()), "it is a folder"),
    ],
)
def test_a_damaged_file_fails_the_load(tmp_path, damage, message):
    source = "def forward(self, x): return x * self.weights"
    damage(path := write_script(tmp_path, "m", source, signature(), weights=torch.full([9], 7.0)))
    with pytest.raises(InferenceError, match=f"cannot load {path}.*{re.escape(message)}") as caught:
        Runtime(tmp_path, in_process=True)
    assert "Traceback" not in str(caught.value)


def test_the_file_can_have_another_name(tmp_path, open_runtime):
    path = write_script(tmp_path, "m", SAME, None)
    config = signature() + 'backend: "pytorch" default_model_filename: "net.torchscript"'
    path.rename(place(tmp_path, "m", config, "net.torchscript"))
    assert listed(open_runtime(tmp_path, in_process=True).infer("m", {"X": [2]})) == {"Y": [2]}
