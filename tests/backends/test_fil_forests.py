"""The backend's answers and refusals, on real files but without a stub for each case."""

import json
import pickle
import re

import numpy as np
import pytest
import treelite
import xgboost
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    RandomForestRegressor,
)

import triton_python_backend_utils as pb_utils
from backends.forests import (
    LEGACY,
    ROWS,
    THREE,
    TWO,
    VALUE,
    VALUES,
    by_lightgbm,
    by_sklearn,
    by_xgboost,
    config_text,
    tensors,
)
from pb_runtime import repository
from pb_stub.backends.fil.model import TritonPythonModel

BINARY = {"objective": "binary:logistic"}
BATCHED = "max_batch_size: 512"
TRAINERS = {
    "xgboost": lambda: ("xgboost", (LEGACY / "xgboost.model").read_bytes(), None),
    "xgboost_json": lambda: by_xgboost(VALUE),
    "xgboost_ubj": lambda: by_xgboost(VALUE, "xgboost_ubj"),
    "lightgbm": lambda: by_lightgbm(VALUE),
    "treelite_checkpoint": lambda: by_sklearn(RandomForestRegressor(5, random_state=0), VALUE),
}


@pytest.fixture
def answer(tmp_path):
    """Loads a file as the runtime would, and gives its answers for ROWS."""

    def run(model_type, data, text="", kind="CPU", **parameters):
        (tmp_path / "forest").write_bytes(data)
        text = f'name: "m" default_model_filename: "forest" {text}'
        parameters = {"model_type": model_type, "is_classifier": "false"} | parameters
        given = {key: value for key, value in parameters.items() if value is not None}
        config = repository.parse_config(config_text(text, **given), "config")
        completed = TritonPythonModel.auto_complete_config(pb_utils.ModelConfig(json.dumps(config)))
        model = TritonPythonModel()
        config = repository.complete_config(completed.as_dict())
        model.initialize({"model_config": json.dumps(config), "model_instance_kind": kind})
        request = pb_utils.InferenceRequest(
            model_name="m",
            inputs=[pb_utils.Tensor("input__0", ROWS)],
            requested_output_names=["output__0"],
        )
        [response] = model.execute([request])
        assert response.error() is None
        return response.output_tensors()[0].as_numpy()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pb_utils, "get_model_dir", lambda: str(tmp_path))
        yield run


def assert_same(answers, expected):
    expected = np.asarray(expected, np.float32).reshape(len(ROWS), -1)
    assert (answers.shape, answers.dtype) == (expected.shape, np.float32)
    np.testing.assert_allclose(answers, expected, atol=1e-5)


@pytest.mark.parametrize(
    "train",
    [
        lambda: by_xgboost(VALUE),
        lambda: by_xgboost(VALUE, "xgboost_ubj", booster="dart", rate_drop=0.3),
        lambda: by_xgboost(VALUE, "xgboost"),  # UBJSON, as XGBoost now writes a `.model`
        lambda: by_xgboost(VALUES),
        lambda: by_xgboost(THREE, objective="count:poisson"),
        lambda: by_lightgbm(VALUE),
        lambda: by_lightgbm(VALUE, zero_as_missing=True),
        lambda: by_lightgbm(VALUE, use_missing=False),
        lambda: by_lightgbm(VALUE, min_data_in_leaf=1000),  # one tree, with no split
        lambda: by_sklearn(RandomForestRegressor(5, random_state=0), VALUES),
    ],
)
def test_a_regressor_gives_its_librarys_values(answer, train):
    model_type, data, values = train()
    assert_same(answer(model_type, data), values)


@pytest.mark.parametrize(
    "train",
    [
        lambda: by_xgboost(THREE, objective="multi:softprob", num_class=3),
        lambda: by_lightgbm(THREE, objective="multiclass", num_class=3),
        lambda: by_lightgbm(THREE, objective="multiclassova", num_class=3),
        lambda: by_sklearn(RandomForestClassifier(5, random_state=0), THREE, "predict_proba"),
        lambda: by_sklearn(HistGradientBoostingClassifier(max_iter=3), THREE, "predict_proba"),
    ],
)
def test_a_classifier_gives_its_librarys_classes_and_probabilities(answer, train):
    model_type, data, each = train()
    assert_same(answer(model_type, data, is_classifier="true"), each.argmax(axis=1))
    assert_same(answer(model_type, data, is_classifier="true", predict_proba="true"), each)


@pytest.mark.parametrize(
    "train",
    [
        lambda: by_xgboost(TWO, **BINARY),
        lambda: by_lightgbm(TWO, objective="binary"),
        lambda: by_sklearn(RandomForestClassifier(7, random_state=0), TWO, "predict_proba"),
    ],
)
def test_a_binary_classifier_follows_its_threshold_and_dims(answer, train):
    model_type, data, scores = train()
    p = scores.reshape(len(ROWS), -1)[:, -1]

    def classify(width=1, **parameters):
        text = BATCHED + tensors(width=width)
        return answer(model_type, data, text, is_classifier="true", **parameters)

    assert np.any((p > 0.5) != (p > 0.4))
    assert_same(classify(), p > 0.5)
    assert_same(classify(threshold="0.4"), p > 0.4)
    assert_same(classify(predict_proba="true"), p)
    assert_same(classify(2, predict_proba="true"), np.c_[1 - p, p])


def test_each_target_gets_its_own_class(answer):
    model_type, data, scores = by_xgboost(VALUES > 0, **BINARY)
    assert_same(answer(model_type, data, is_classifier="true"), scores > 0.5)
    forest = RandomForestClassifier(5, random_state=0)
    model_type, data, classes = by_sklearn(forest, np.c_[TWO, THREE])
    assert_same(answer(model_type, data, is_classifier="true"), classes)


def test_a_lightgbm_file_may_have_windows_line_ends(answer):
    model_type, data, values = by_lightgbm(VALUE, zero_as_missing=True)
    assert_same(answer(model_type, data.replace(b"\n", b"\r\n")), values)


@pytest.mark.filterwarnings("ignore:.*unknown key")
def test_an_unknown_field_needs_its_parameter(answer):
    model_type, data, values = by_xgboost(VALUE)
    data = data.replace(b'"learner":{', b'"learner":{"novelty":1,', 1)
    with pytest.raises(pb_utils.TritonModelException, match="xgboost_allow_unknown_field"):
        answer(model_type, data)
    assert_same(answer(model_type, data, xgboost_allow_unknown_field="true"), values)


@pytest.mark.parametrize("model_type", TRAINERS)
def test_a_damaged_file_is_named(answer, tmp_path, model_type):
    _, data, _ = TRAINERS[model_type]()
    half = len(data) // 2
    for damaged in (b"", b"<html>" * 50, data[:half], data[:half] + bytes(half)):
        with pytest.raises(pb_utils.TritonModelException, match=f"load {tmp_path}/forest: ."):
            answer(model_type, damaged)


def test_a_lightgbm_file_that_ends_between_two_trees_is_refused(answer):
    model_type, data, _ = by_lightgbm(VALUE)
    with pytest.raises(pb_utils.TritonModelException, match="it is cut short"):
        answer(model_type, data[: data.index(b"Tree=3")])


@pytest.mark.parametrize(
    ("pattern", "instead", "message"),
    [
        (rb"(?s)Tree=2.*?(?=Tree=3)", b"", "it has 4 trees, but lists 5"),
        (rb"(?<=leaf_value=)\S+ ", b"", "tree 0 is damaged: its line 'leaf_value' has"),
        (rb"(?<=\nthreshold=...)..", bytes(2), "it holds a zero byte"),
        (rb"(?<=\nthreshold=...).", b"x", "'threshold' holds something other than numbers"),
        (rb"left_child=.*", b"", "its line 'left_child' is missing"),
        (rb"(?<=left_child=)\S+", b"0", "do not make a tree"),
        (rb"(?<=left_child=)\S+", b"99999999", "do not make a tree"),
        (rb"(?<=cat_boundaries=)0", b"99999999", "out of order"),
        (rb"num_cat=[1-9]\d*", b"num_cat=0", "refers to categories that it lacks"),
    ],
)
def test_a_lightgbm_file_that_has_lost_a_part_is_refused(answer, pattern, instead, message):
    model_type, data, _ = by_lightgbm(VALUE, min_data_per_group=5)
    with pytest.raises(pb_utils.TritonModelException, match=message):
        answer(model_type, re.sub(pattern, instead, data, count=1))


def test_a_lightgbm_file_needs_no_tree_sizes(answer):
    model_type, data, values = by_lightgbm(VALUE)
    assert_same(answer(model_type, re.sub(rb"tree_sizes=.*\n", b"", data)), values)


def test_a_checkpoint_with_a_wrong_length_is_refused_before_room_is_made_for_it(answer):
    model_type, data, _ = TRAINERS["treelite_checkpoint"]()
    model = treelite.Model.deserialize_bytes(data)
    at = data.index(model.get_tree_accessor(1).get_field("cleft").tobytes())
    for damaged, message in (
        (data[: at - 8] + (1 << 60).to_bytes(8, "little") + data[at:], "tree 1 runs past its end"),
        (data[: at - 8] + bytes(8) + data[at:], "tree 1 is damaged"),
        (data[:at] + data[at + 3 :], "tree 1 "),
        (data[:-1], "tree 4 runs past its end"),
    ):
        with pytest.raises(pb_utils.TritonModelException, match=message):
            answer(model_type, damaged)


def test_linear_leaves_are_refused(answer):
    model_type, data, _ = by_lightgbm(VALUE, linear_tree=True)
    with pytest.raises(pb_utils.TritonModelException, match="trained with linear_tree"):
        answer(model_type, data)


@pytest.mark.parametrize(
    ("field", "value"),
    [("cleft", 0), ("cright", 9999), ("split_index", 4), ("cmp", 48), ("leaf_vector_end", 9)],
)
def test_a_checkpoint_whose_walks_go_astray_is_refused(answer, field, value):
    model = treelite.Model.deserialize_bytes(TRAINERS["treelite_checkpoint"]()[1])
    tree = model.get_tree_accessor(1)
    values = tree.get_field(field).copy()
    values[0] = value
    tree.set_field(field, values)
    with pytest.raises(pb_utils.TritonModelException, match="tree 1 is damaged"):
        answer("treelite_checkpoint", model.serialize_bytes())


@pytest.mark.parametrize("field", ["target_id", "class_id", "num_class"])
def test_a_checkpoint_that_would_write_outside_its_answer_is_refused(answer, field):
    model = treelite.Model.deserialize_bytes(TRAINERS["treelite_checkpoint"]()[1])
    header = model.get_header_accessor()
    header.set_field(field, header.get_field(field) + 7)
    with pytest.raises(pb_utils.TritonModelException, match="its header is damaged"):
        answer("treelite_checkpoint", model.serialize_bytes())


def test_a_file_that_is_no_saved_forest_is_told_apart(answer):
    booster = xgboost.Booster(model_file=bytearray(by_xgboost(VALUE)[1]))
    linear = xgboost.train({"booster": "gblinear"}, xgboost.DMatrix(ROWS, VALUE), 1)
    for data, message in (
        (pickle.dumps(booster), "it is a pickle"),
        (f"[\n{booster.get_dump(dump_format='json')[0]}]".encode(), "comes from dump_model"),
        (linear.save_raw("json"), "its booster is gblinear"),
    ):
        with pytest.raises(pb_utils.TritonModelException, match=message):
            answer("xgboost_json", data)


def test_a_gpu_instance_answers_on_the_cpu_and_says_so(answer, monkeypatch):
    warnings = []
    monkeypatch.setattr(pb_utils.Logger, "log_warn", warnings.append)
    model_type, data, values = by_xgboost(VALUE)
    answer(model_type, data)
    assert_same(answer(model_type, data, kind="GPU"), values)
    assert ["runs on the CPU" in warning for warning in warnings] == [True]


@pytest.mark.parametrize("actual", TRAINERS)
def test_a_file_of_another_type_is_recognized(answer, actual):
    _, data, _ = TRAINERS[actual]()
    named = "xgboost_json" if actual == "lightgbm" else "lightgbm"
    with pytest.raises(pb_utils.TritonModelException, match=f"'{named}', but .* like '{actual}'"):
        answer(named, data)


@pytest.mark.parametrize(
    ("text", "parameters", "message"),
    [
        (BATCHED + tensors(5), {}, "the dims [5] in the config, but the model takes 4 features"),
        (tensors(), {}, "(with no max_batch_size, the first counts rows)"),
        (BATCHED + tensors(), {"predict_proba": "true"}, "but the model gives 3 for each row"),
        (BATCHED + tensors(4, 3), {"is_classifier": "true"}, "as predict_proba is not true"),
        ('input { name: "X" }', {}, "one input, named 'input__0', but the config declares ['X']"),
        ('input { name: "input__0" data_type: TYPE_FP64 }', {}, "must be TYPE_FP32, not TYPE_FP64"),
        ('output [{ name: "output__0" }, { name: "treeshap_output" }]', {}, "no Shapley values"),
        ("model_transaction_policy { decoupled: true }", {}, "remove 'decoupled'"),
        ('batch_input { target_name: "N" }', {}, "remove 'batch_input'"),
        ("", {"is_classifier": None}, "needs the parameter is_classifier"),
        ("", {"is_classifier": "maybe"}, "is_classifier must be true or false, not 'maybe'"),
        ("", {"is_classifier": "true", "threshold": "nan"}, "threshold must be a number"),
        ("", {"cpu_nthread": "all"}, "cpu_nthread must be"),
    ],
)
def test_a_config_that_contradicts_the_forest_names_the_cause(answer, text, parameters, message):
    model_type, data, _ = by_lightgbm(THREE, objective="multiclass", num_class=3)
    with pytest.raises(pb_utils.TritonModelException, match=re.escape(message)):
        answer(model_type, data, text, **parameters)


def test_an_unknown_model_type_is_refused(answer):
    with pytest.raises(pb_utils.TritonModelException, match="model_type must be one of xgboost,"):
        answer("catboost", b"")
