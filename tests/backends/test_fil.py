"""Tree models in real stubs. test_fil_forests.py has the many kinds of forest and of fault."""

import json

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier

from backends.batching import together
from backends.forests import (
    LEGACY,
    ROWS,
    THREE,
    TWO,
    VALUE,
    by_lightgbm,
    by_sklearn,
    by_xgboost,
    config_text,
    tensors,
)
from pb_runtime import InferenceError, Runtime


def write_forest(root, name, file, data, config):
    (root / name / "1").mkdir(parents=True)
    (root / name / "1" / file).write_bytes(data)
    (root / name / "config.pbtxt").write_text(config)


@pytest.fixture(scope="module")
def served(tmp_path_factory, open_module_runtime):
    root, expected = tmp_path_factory.mktemp("fil"), {}

    def add(name, file, trained, text="", **parameters):
        model_type, data, expected[name] = trained
        write_forest(root, name, file, data, config_text(text, model_type=model_type, **parameters))

    add(
        "for_a_gpu",
        "named.json",
        by_xgboost(TWO, objective="binary:logistic"),
        f"""max_batch_size: 512 {tensors(width=2)} instance_group {{ kind: KIND_GPU }}
        default_model_filename: "named.json" dynamic_batching {{}}""",
        output_class="true",
        predict_proba="true",
        algo="ALGO_AUTO",
        storage_type="AUTO",
    )
    add(
        "completed",
        "checkpoint.tl",
        by_sklearn(RandomForestClassifier(40, random_state=0), THREE, "predict_proba"),
        is_classifier="true",
        predict_proba="true",
        cpu_nthread=4096,  # more than Treelite takes, and there are trees enough to use threads
    )
    add(
        "any_width",
        "model.txt",
        by_lightgbm(VALUE),
        f"""max_batch_size: 3 {tensors(-1)}
        dynamic_batching {{ max_queue_delay_microseconds: 60000000 }}""",
        is_classifier="false",
        PB_PRELOAD="initialize",
        cpu_nthread=2,
    )
    config = config_text(tensors([-1, 4], -1), is_classifier="false")
    write_forest(root, "legacy", "xgboost.model", (LEGACY / "xgboost.model").read_bytes(), config)
    return open_module_runtime(root, strict=True, cpu_fallback=True), expected


def predict(runtime, model, rows=ROWS):
    return runtime.infer(model, {"input__0": rows})["output__0"]


def test_a_config_written_for_triton_on_a_gpu_gives_xgboosts_answers(served):
    runtime, expected = served
    p = expected["for_a_gpu"]
    np.testing.assert_allclose(predict(runtime, "for_a_gpu"), np.c_[1 - p, p], atol=1e-6)


def test_a_config_is_completed_from_the_file(served):
    runtime, expected = served
    np.testing.assert_allclose(predict(runtime, "completed"), expected["completed"], atol=1e-6)
    with pytest.raises(InferenceError, match=r"Expected \[-1,4\], got \[300,3\]"):
        predict(runtime, "completed", ROWS[:, :3])


def test_a_legacy_binary_gives_the_answers_of_the_xgboost_that_wrote_it(served):
    record = json.loads((LEGACY / "answers.json").read_text())
    answers = predict(served[0], "legacy", record["rows"])
    np.testing.assert_allclose(answers, record["answers"], atol=1e-6)


def test_each_request_of_a_batch_gets_its_own_rows(served):
    runtime, expected = served
    requests = [({"input__0": rows}, None) for rows in (ROWS[:1], ROWS[1:3])]
    first, second = (result["output__0"] for result in together(runtime, "any_width", *requests))
    np.testing.assert_allclose(first, expected["any_width"][:1, None], atol=1e-6)
    np.testing.assert_allclose(second, expected["any_width"][1:3, None], atol=1e-6)


@pytest.mark.parametrize("width", [3, 5])
def test_a_row_of_another_width_is_refused(served, width):
    with pytest.raises(InferenceError, match="the model takes 4 features in each row") as caught:
        predict(served[0], "any_width", np.zeros((3, width), np.float32))
    assert caught.value.code == "INVALID_ARG"


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    write_forest(tmp_path / "models", "m", "xgboost.model", b"", config_text(is_classifier="true"))
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['treelite'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(InferenceError, match=r"pip install 'pb-runtime\[trees\]'"):
        Runtime(tmp_path / "models")
