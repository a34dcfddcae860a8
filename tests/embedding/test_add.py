"""Functions, classes and folders that are added to a running runtime."""

import asyncio
import functools
import importlib.metadata
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pb_runtime
import triton_python_backend_utils as pb_utils
from core.cases import descriptors
from pb_runtime import InferenceError, Runtime
from support import wait_until, write_model

X = np.arange(3)
# A batch goes as soon as it has four rows, and not before.
BATCHES_OF_FOUR = {
    "max_batch_size": 4,
    "dynamic_batching": {"max_queue_delay_microseconds": 60_000_000},
}
DOUBLE = """
def execute(requests):
    return [
        pb_utils.InferenceResponse([pb_utils.Tensor("Y", 2 * request.inputs()[0].as_numpy())])
        for request in requests
    ]
"""


@pytest.fixture(scope="module")
def runtime(open_module_runtime):
    return open_module_runtime()


def double(X):
    return {"Y": 2 * X}


def scale(X, by):
    return {"Y": by * X}


async def double_later(X):
    await asyncio.sleep(0)
    return {"Y": 2 * X}


def count(X):
    for step in range(3):
        yield {"Y": X + step}


async def count_later(X):
    for step in range(3):
        await asyncio.sleep(0)
        yield {"Y": X + step}


def decorated(function):
    return functools.wraps(function)(lambda **inputs: function(**inputs))


class Decorated:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, **inputs):
        return self.__wrapped__(**inputs)


class Scaler:
    def __init__(self, by=2):
        self.by, self.built_in = by, os.getpid()

    def __call__(self, X):
        return {"Y": self.by * X, "BUILT_IN": self.built_in}

    def predict(self, X):
        return self(X)


class TritonDoubler:
    def initialize(self, args):
        self.by = 2

    def execute(self, requests):
        x = requests[0].inputs()[0].as_numpy()
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", self.by * x)])]


class TritonScaler(TritonDoubler):
    def __init__(self, factor):
        self.factor = factor

    def initialize(self, args):
        self.by = self.factor


class OnlyDlpack:
    """As PyTorch's tensors are in BF16."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def __array__(self, *arguments, **keywords):
        raise TypeError("Got unsupported ScalarType")


@pytest.mark.parametrize(
    "model",
    [
        lambda X: {"Y": 2 * X},
        double_later,
        decorated(double_later),
        functools.partial(scale, by=2),
        Scaler,
        functools.partial(Scaler, by=2),
        Scaler(),
        Scaler().predict,
        TritonDoubler,
        TritonDoubler(),
        functools.partial(TritonScaler, 2),
        Decorated(double_later),
        lambda X: {"Y": pb_utils.Tensor("other", 2 * X)},
        lambda X: {"Y": OnlyDlpack(2 * X)},
    ],
)
def test_whatever_can_be_called_is_served(runtime, model):
    runtime.add("any", model)
    assert runtime.infer("any", {"X": X})["Y"].tolist() == [0, 2, 4]


def test_a_class_is_built_in_its_stub_and_again_after_a_crash(runtime):
    runtime.add("class", Scaler)
    [first] = runtime.status()["models"]["class"]["pids"]
    assert runtime.infer("class", {"X": X})["BUILT_IN"] == first != os.getpid()
    os.kill(first, signal.SIGKILL)
    wait_until(lambda: runtime.status()["models"]["class"]["restarts"])
    assert runtime.infer("class", {"X": X})["BUILT_IN"] not in (first, os.getpid())


def test_a_preloaded_class_is_built_once_and_its_hooks_run(runtime, tmp_path):
    class Hooked(Scaler):
        def after_fork(self, args):
            (tmp_path / args["model_instance_name"]).touch()

        def finalize(self):
            (tmp_path / "finalized").touch()

    config = {"instance_group": [{"count": 2}], "parameters": {"PB_PRELOAD": "initialize"}}
    runtime.add("forked", Hooked, config=config)
    [template] = runtime.status()["models"]["forked"]["template_pids"]
    assert runtime.infer("forked", {"X": X})["BUILT_IN"] == template
    runtime.unload("forked")
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("model", [count, count_later, decorated(count), Decorated(count)])
def test_a_generator_streams_and_each_request_of_a_batch_gets_its_own_rows(runtime, model):
    runtime.add("count", model, config=BATCHES_OF_FOUR)
    streams = [runtime.stream("count", {"X": [[10 * n]]}) for n in range(4)]
    seen = [[part["Y"].item() for part in stream] for stream in streams]
    assert seen == [[10 * n + step for step in range(3)] for n in range(4)]


@pytest.mark.parametrize("is_async", [False, True])
def test_leaving_a_stream_closes_its_generator(runtime, tmp_path, is_async):
    def endless():
        try:
            while True:
                yield {"Y": [1]}
        finally:
            (tmp_path / "closed").touch()

    async def endless_async():
        try:
            while True:
                yield {"Y": [1]}
        finally:
            (tmp_path / "closed").touch()

    runtime.add("endless", endless_async if is_async else endless)
    next(runtime.stream("endless", {}))
    wait_until((tmp_path / "closed").exists)


def test_a_stream_that_raises_has_sent_what_came_before(runtime):
    def failing():
        yield {"Y": [1]}
        raise ValueError("no more")

    runtime.add("failing", failing)
    stream = runtime.stream("failing", {})
    assert next(stream)["Y"] == [1]
    with pytest.raises(InferenceError, match="ValueError: no more"):
        next(stream)


def test_a_function_gets_whole_batches(runtime):
    def rows(X):
        return {"Y": X, "ROWS": np.full(len(X), len(X))}

    async def call_four():
        return await asyncio.gather(*(runtime.ainfer("rows", {"X": [[n]]}) for n in range(4)))

    runtime.add("rows", rows, config=BATCHES_OF_FOUR)
    answers = [(each["Y"].item(), each["ROWS"].item()) for each in asyncio.run(call_four())]
    assert answers == [(n, 4) for n in range(4)]


@pytest.mark.parametrize(
    "config",
    [
        'name: "other" output { name: "Y" data_type: TYPE_FP32 dims: 2 }',
        {"output": [{"name": "Y", "data_type": "TYPE_FP32", "dims": np.array([2])}]},
    ],
)
def test_a_config_is_text_or_a_dict_and_gives_python_numbers_their_type(runtime, config):
    runtime.add("typed", lambda: {"Y": [1, 2]}, config=config)
    assert runtime.infer("typed", {})["Y"].dtype == np.float32


def test_an_empty_list_and_a_bool_take_the_declared_type(runtime):
    types = {"NAMES": "TYPE_STRING", "COUNT": "TYPE_INT32"}
    config = {"output": [{"name": n, "data_type": t, "dims": [-1]} for n, t in types.items()]}
    runtime.add("typed", lambda: {"NAMES": [], "COUNT": True}, config=config)
    result = runtime.infer("typed", {})
    assert (result["NAMES"].dtype, result["COUNT"].dtype) == (object, np.int32)


@pytest.mark.parametrize("outputs", [[], [{"name": "Y", "data_type": "TYPE_FP32", "dims": [-1]}]])
def test_an_output_that_is_no_array_is_refused_and_not_sent_as_its_text(runtime, outputs):
    cases = [
        (None, "it is a NoneType"),
        ({"label": 1}, "it is a dict"),
        ([1.0, None], "it holds NoneType and float"),
        ([[1], [1, 2]], "inhomogeneous"),
    ]
    runtime.add("odd", lambda N: {"Y": cases[N][0]}, config={"output": outputs})
    for number, (_, why) in enumerate(cases):
        with pytest.raises(InferenceError, match=f"output 'Y' cannot be made an array: .*{why}"):
            runtime.infer("odd", {"N": number})


def test_strings_keep_every_byte(runtime):
    runtime.add("text", lambda: {"Y": [b"a\0", b""], "Z": "é"})
    result = runtime.infer("text", {})
    assert (result["Y"].tolist(), result["Z"].item()) == ([b"a\0", b""], "é".encode())


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        (double, {"x": X}, r"needs 'X', but the request has \['x'\]"),
        (lambda X, by=2: {}, {"X": X, "bye": X}, r"takes the inputs \['X', 'by'\], but"),
        (lambda X: X, {"X": X}, "must return outputs by name"),
        (lambda X: count(X), {"X": X}, "decoupled: true"),
        (lambda X: double_later(X), {"X": X}, "add an `async def` that awaits it"),
        (lambda X: count_later(X), {"X": X}, "add a generator, plain or async"),
        (lambda X: 1 / 0, {"X": X}, r"(?s)ZeroDivisionError.*lambda X: 1 / 0"),
    ],
)
def test_a_call_that_cannot_work_says_why(runtime, model, inputs, message):
    runtime.add("wrong", model)
    with pytest.raises(InferenceError, match=message):
        runtime.infer("wrong", inputs)


@pytest.mark.parametrize(
    ("arguments", "config", "error", "message"),
    [
        (("bad", 3), None, TypeError, "must be a path, a function"),
        (("bad", dict), None, TypeError, "must be a path, a function"),
        (("bad", None), None, TypeError, "must be a path, a function"),
        ((double, "bad"), None, TypeError, "name is a string"),
        (("a/b", double), None, InferenceError, "cannot be a model's name"),
        (("bad", "/no/such/folder"), None, InferenceError, "does not exist"),
        (("bad", double), {"max_batchsize": 1}, InferenceError, 'did you mean "max_batch_size"'),
        (("bad", double), "a/config.pbtxt", InferenceError, "pass the file's text"),
        (("bad", double), {"input": [{"data_type": np.int8}]}, TypeError, "TYPE_FP32"),
        (("bad", double), {"backend": "onnxruntime"}, InferenceError, "pass its folder"),
        (("bad", functools.partial(Scaler, size=1)), None, InferenceError, "argument 'size'"),
    ],
)
def test_an_add_that_fails_says_why_and_leaves_no_trace(runtime, arguments, config, error, message):
    with pytest.raises(error, match=message):
        runtime.add(*arguments, config=config)
    assert "bad" not in runtime.status()["models"]


def test_what_cannot_be_sent_is_named_and_the_old_model_serves_on(runtime):
    settings, holder = {"lock": threading.Lock()}, Scaler()
    holder.by = (n for n in range(3))
    runtime.add("kept", double)
    for model, name in [
        (lambda X: settings, r"`settings\['lock'\]`, a _thread.lock"),
        (lambda X, locks={settings["lock"]}: {}, "`locks`, a _thread.lock"),
        (holder, "`self.by`, a generator"),
        (lambda X: runtime.infer("kept", {"X": X}), "`runtime`.*pb_utils.InferenceRequest"),
    ]:
        with pytest.raises(InferenceError, match=name):
            runtime.add("kept", model)
    with pytest.raises(InferenceError, match="argument 'size'"):
        runtime.add("kept", functools.partial(Scaler, size=1))
    runtime.load("kept")
    assert runtime.infer("kept", {"X": X})["Y"].tolist() == [0, 2, 4]


def test_adding_again_fails_no_request(runtime):
    def call_until_it_is_three():
        seen = [1]
        while seen[-1] != 3:
            seen.append(runtime.infer("again", {"X": 1})["Y"].item())
        return seen

    runtime.add("again", functools.partial(scale, by=1))
    with ThreadPoolExecutor() as pool:
        seen = pool.submit(call_until_it_is_three)
        for by in (2, 3):
            runtime.add("again", functools.partial(scale, by=by))
    assert seen.result() == sorted(seen.result())


def test_added_models_call_each_other_and_make_ensembles(runtime):
    def twice(X):
        request = pb_utils.InferenceRequest(
            model_name="step", inputs=[pb_utils.Tensor("X", X)], requested_output_names=["Y"]
        )
        return {"Y": request.exec().output_tensors()[0].as_numpy()}

    def tensors(x, y):
        return {
            side: [{"name": name, "data_type": "TYPE_INT64", "dims": [-1]}]
            for side, name in (("input", x), ("output", y))
        }

    runtime.add("step", double, config=tensors("X", "Y"))
    runtime.add("caller", twice, config=tensors("X", "Y"))
    steps = [
        {"model_name": name, "model_version": -1, "input_map": {"X": x}, "output_map": {"Y": y}}
        for name, x, y in [("step", "A", "B"), ("caller", "B", "C")]
    ]
    runtime.add("both", None, config={**tensors("A", "C"), "ensemble_scheduling": {"step": steps}})
    assert runtime.infer("both", {"A": X})["C"].tolist() == [0, 4, 8]


def test_a_folder_takes_any_name_and_is_read_again_at_a_load(runtime, tmp_path):
    folder = write_model(tmp_path, "original", DOUBLE, 'name: "original"')
    runtime.add("renamed", folder)
    assert runtime.infer("renamed", {"X": X})["Y"].tolist() == [0, 2, 4]
    runtime.unload("renamed")
    write_model(tmp_path, "original", DOUBLE.replace("2 *", "3 *"), version=2)
    runtime.load("renamed")
    assert runtime.infer("renamed", {"X": X})["Y"].tolist() == [0, 3, 6]
    runtime.add("renamed", str(folder), config={"version_policy": {"all": {}}})
    assert runtime.status()["models"]["renamed"]["versions"] == [1, 2]
    write_model(tmp_path, "neighbour", DOUBLE)
    with pytest.raises(InferenceError, match="pass the folder of one"):
        runtime.add("renamed", tmp_path)


def test_a_runtime_takes_a_list_of_paths_and_async_with(tmp_path):
    async def use():
        paths = [write_model(tmp_path / name, name, DOUBLE) for name in "ab"]
        async with Runtime(paths) as runtime:
            assert sorted(runtime.status()["models"]) == ["a", "b"]
            late = asyncio.ensure_future(runtime.ainfer("b", {"X": X}))
            await asyncio.sleep(0)
        assert (await late)["Y"].tolist() == [0, 2, 4]
        with pytest.raises(InferenceError, match="closed"):
            runtime.add("late", double)

    asyncio.run(use())


def test_in_process_a_function_is_the_object_itself():
    lock, calls = threading.Lock(), []
    with Runtime(in_process=True) as runtime:
        runtime.add("spy", lambda X: calls.append(lock) or {"Y": X})
        runtime.infer("spy", {"X": X})
    assert calls == [lock]


def test_a_replaced_object_leaves_no_file_behind(open_runtime):
    def pickles():
        return sum("memfd:pb-model" in each for each in descriptors())

    before, runtime = pickles(), open_runtime()
    runtime.add("again", double)
    for_one = pickles()
    for _ in range(2):
        runtime.add("again", double)
    wait_until(lambda: pickles() == for_one)
    [stub] = runtime.status()["models"]["again"]["pids"]
    assert not any("pb-model" in each for each in descriptors(stub))
    runtime.close()
    assert pickles() == before < for_one


def test_the_version_is_the_distributions():
    assert pb_runtime.__version__ == importlib.metadata.version("pb-runtime")
