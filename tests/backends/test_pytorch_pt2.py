"""`.pt2` files: plain exported programs, and packages that AOTInductor has compiled."""

import re
import shutil

import numpy as np
import pytest

from backends.batching import together
from pb_runtime import InferenceError, Runtime

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.torch, pytest.mark.timeout(900)]

from backends.torch_models import (  # noqa: E402
    IN_THREES,
    listed,
    place,
    signature,
    tensors,
    write_exported,
)

X = np.arange(9, dtype=np.float32).reshape(3, 3)
MASK = np.array([[1, 0], [0, 1], [1, 1]])
TOTALS = [4, 13, 23]


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weights", torch.tensor([2.0, 3.0, 4.0]))

    def forward(self, x, *, mask):
        return {"scores": x * self.weights, "total": x.sum(1) + mask.sum(1)}


def export(function, *examples, **options):
    module = type("Function", (torch.nn.Module,), {"forward": function})()
    return torch.export.export(module, examples, **options)


@pytest.fixture(scope="module", params=["exported", "compiled"])
def scorer(request, tmp_path_factory):
    rows, width = torch.export.Dim("rows", max=16), torch.export.Dim("width")
    program = torch.export.export(
        Scorer(),
        (torch.ones(4, 3),),
        {"mask": torch.ones(4, 5, dtype=torch.int64)},
        dynamic_shapes={"x": {0: rows}, "mask": {0: rows, 1: width}},
    )
    path = tmp_path_factory.mktemp("scorer") / f"{request.param}.pt2"
    if request.param == "exported":
        torch.export.save(program, path)
    else:
        torch._inductor.aoti_compile_and_package(program, package_path=str(path))
    return path


@pytest.fixture
def serve(tmp_path, scorer, open_runtime):
    def serve(config, in_process=True):
        shutil.copy(scorer, place(tmp_path, "m", config, "model.pt2"))
        return open_runtime(tmp_path, in_process=in_process)

    return serve


def declared(x="INPUT__0", mask="INPUT__1", scores="OUTPUT__0", x_type="FP32", x_dims=3):
    inputs = tensors("input", mask, data_type="INT64")
    inputs += tensors("input", x, data_type=x_type, dims=x_dims)
    return inputs + tensors("output", scores, dims=3)


def test_a_file_with_no_config_completes_one(serve, scorer):
    runtime = serve(None, in_process=False)
    config = runtime._engine.find("m").config
    x = "x" if scorer.stem == "exported" else "INPUT__0"  # a package forgets positional names
    assert [(t["name"], t["data_type"], t["dims"]) for t in config["input"] + config["output"]] == [
        (x, "TYPE_FP32", [3]),
        ("mask", "TYPE_INT64", [-1]),
        ("scores", "TYPE_FP32", [3]),
        ("total", "TYPE_FP32", [1]),
    ]
    assert (config["max_batch_size"], "dynamic_batching" in config) == (4, True)
    result = runtime.infer("m", {x: X, "mask": MASK})
    assert listed(result) == {"scores": (X * [2, 3, 4]).tolist(), "total": [[4], [13], [23]]}
    assert runtime.infer("m", {x: X[:1], "mask": MASK[:1]})["total"].tolist() == [[4]]


@pytest.mark.parametrize(
    "names",
    [
        ("INPUT__0", "INPUT__1", "OUTPUT__0"),
        ("ARGS[0]", "KWARGS[mask]", "RESULT[scores]"),
        ("INPUT__0", "mask", "scores"),
    ],
)
def test_a_batch_goes_by_numbers_or_paths_or_names(serve, names):
    x, mask, scores = names
    runtime = serve(f'platform: "torch_aoti" {IN_THREES} {declared(*names)}')
    parts = (slice(0, 1), slice(1, 3))
    results = together(runtime, "m", *(({x: X[at], mask: MASK[at]}, None) for at in parts))
    assert [row for each in results for row in each[scores].tolist()] == (X * [2, 3, 4]).tolist()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (declared(x_type="FP64"), "'INPUT__0' is TYPE_FP64 in the config, but TYPE_FP32"),
        (declared(x_dims=4), "'INPUT__0' has the shape [-1, 4] in the config"),
        (declared(scores="logits"), "output 'logits', but the model returns ['scores', 'total']"),
        (declared(mask="KWARGS[other]"), "the config declares the input 'KWARGS[other]'"),
        (signature("INPUT__0", "scores", dims=3), "needs the input 'mask'"),
    ],
)
def test_a_config_that_contradicts_the_file_fails_the_load(serve, config, message):
    with pytest.raises(InferenceError, match=re.escape(message)):
        serve(f"max_batch_size: 4 {config}")


def test_an_output_of_another_type_is_named(serve, scorer):
    config = f"max_batch_size: 4 {declared()}" + tensors("output", "total", data_type="INT32")
    with pytest.raises(InferenceError, match="'total' is TYPE_INT32 in the config") as caught:
        serve(config).infer("m", {"INPUT__0": X, "INPUT__1": MASK})
    # A package does not record its outputs, so there it takes a request.
    assert ("execute failure" in caught.value.message) == (scorer.stem == "compiled")


def test_a_batch_size_beyond_the_exported_one_fails_the_load(serve):
    with pytest.raises(InferenceError, match="exported for batches of at most 16"):
        serve(f"max_batch_size: 17 {declared()}")


def test_a_request_of_a_shape_that_was_not_exported_is_refused(serve):
    config = tensors("input", "INPUT__0", dims=[-1, -1]) + tensors("output", "total")
    runtime = serve(config + tensors("input", "mask", data_type="INT64", dims=[-1, -1]))
    with pytest.raises(InferenceError, match=re.escape("[3, 2], but the model was exported for")):
        runtime.infer("m", {"INPUT__0": X[:, :2], "mask": MASK})
    with pytest.raises(InferenceError):  # the two share their first dimension
        runtime.infer("m", {"INPUT__0": X, "mask": MASK[:2]})
    assert runtime.infer("m", {"INPUT__0": X, "mask": MASK})["total"].tolist() == TOTALS


def test_a_damaged_file_fails_the_load(tmp_path, scorer):
    data = bytearray(scorer.read_bytes())
    place(tmp_path, "m", None, "model.pt2").write_bytes(data[: len(data) // 2])
    with pytest.raises(InferenceError, match=r"model\.pt2: it is not a whole zip archive"):
        Runtime(tmp_path, in_process=True)


def test_fixed_shapes_scalars_and_constants_need_no_config(tmp_path, open_runtime):
    program = export(lambda _, x, by, n: (x * by + n, x.sum()), torch.ones(2), torch.tensor(1.0), 5)
    write_exported(tmp_path, "m", program)
    runtime = open_runtime(tmp_path, in_process=True)
    assert runtime._engine.find("m").config["max_batch_size"] == 0
    result = runtime.infer("m", {"x": [1, 2], "by": [10]})
    assert listed(result) == {"OUTPUT__0": [15, 25], "OUTPUT__1": [3]}


@pytest.mark.parametrize("layer", [torch.nn.Dropout(), torch.nn.BatchNorm1d(3)])
@pytest.mark.parametrize("trains", [False, True])
def test_an_export_in_training_mode_is_warned_of(tmp_path, open_runtime, caplog, layer, trains):
    write_exported(tmp_path, "m", torch.export.export(layer.train(trains), (torch.ones(2, 3),)))
    open_runtime(tmp_path, in_process=True).close()
    assert caplog.text.count("call eval() on the module") == trains


def test_a_nested_argument_goes_by_its_path(tmp_path, open_runtime):
    example = {"a": torch.ones(1), "b": [torch.ones(1)]}
    program = export(lambda _, given: given["a"] - given["b"][0], example)
    write_exported(tmp_path, "m", program, signature("ARGS[0][b][0] ARGS[0][a]", "RESULT"))
    inputs = {"ARGS[0][a]": [5], "ARGS[0][b][0]": [2]}
    assert listed(open_runtime(tmp_path, in_process=True).infer("m", inputs)) == {"RESULT": [3]}


def test_state_is_left_out_of_a_completed_config(tmp_path, open_runtime):
    def add(_, x, before):
        return {"total": x + before, "after": x + before}

    config = """sequence_batching { max_sequence_idle_microseconds: 60000000 state {
        input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: 1
        initial_state { name: "zero" data_type: TYPE_FP32 dims: 1 zero_data: true }
    } }"""
    write_exported(tmp_path, "m", export(add, torch.ones(1), torch.ones(1)), config)
    runtime = open_runtime(tmp_path, in_process=True)
    runtime.infer("m", {"x": [2]}, sequence_id=1, sequence_start=True)
    assert listed(runtime.infer("m", {"x": [3]}, sequence_id=1)) == {"total": [5]}
