"""`ModelConfig` lets a model add to its config, but not contradict it."""

import json

import numpy as np
import pytest

from pb_runtime.repository import complete_config, parse_config
from triton_python_backend_utils._config import (
    ModelConfig,
    get_input_config_by_name,
    get_output_config_by_name,
    using_decoupled_model_transaction_policy,
)

TENSOR = {"name": "T", "data_type": "TYPE_FP32", "dims": [4]}


def model_config(text=""):
    return ModelConfig(json.dumps(parse_config(f'name: "m" {text}', "test")))


def test_additions_equal_the_same_config_written_out():
    config = model_config('input { name: "T" } dynamic_batching { preferred_batch_size: 2 }')
    config.set_max_batch_size(np.int64(8))
    config.set_dynamic_batching()
    config.add_input(TENSOR)
    config.add_input(TENSOR | {"name": "U", "dims": (np.int32(-1), 2), "optional": True})
    config.add_output(TENSOR)
    config.add_output(TENSOR | {"dims": (4,)})
    config.set_model_transaction_policy({"decoupled": True})
    written = model_config("""
        max_batch_size: 8
        input { name: "T" data_type: TYPE_FP32 dims: 4 }
        input { name: "U" data_type: TYPE_FP32 dims: [-1, 2] optional: true }
        output { name: "T" data_type: TYPE_FP32 dims: 4 }
        dynamic_batching { preferred_batch_size: 2 }
        model_transaction_policy { decoupled: true }
    """)
    assert complete_config(config.as_dict()) == complete_config(written.as_dict())


def test_an_input_can_be_made_ragged():
    config = model_config('input { name: "T" }')
    for name in "TU":
        config.add_input(TENSOR | {"name": name, "allow_ragged_batch": True})
    inputs = complete_config(config.as_dict())["input"]
    assert [entry["allow_ragged_batch"] for entry in inputs] == [True, True]
    with pytest.raises(ValueError, match="allow_ragged_batch False; the config has True"):
        config.add_input(TENSOR | {"allow_ragged_batch": False})


def test_changes_through_as_dict_count():
    config = model_config()
    config.as_dict()["max_batch_size"] = 3
    assert json.loads(str(config))["max_batch_size"] == 3


@pytest.mark.parametrize(
    ("method", "arguments", "fault"),
    [
        ("set_max_batch_size", [2], "cannot lower max_batch_size to 2"),
        ("set_dynamic_batching", [], "the config has sequence_batching"),
        ("add_input", [TENSOR | {"data_type": "TYPE_INT8"}], "the config has TYPE_FP32"),
        ("add_input", [TENSOR | {"dims": [5]}], r"the config has \[4\]"),
        ("add_input", [TENSOR | {"optional": True}], "optional True; the config has False"),
        ("add_input", [{"name": "U", "dims": [1]}], "input 'U' is missing 'data_type'"),
        ("add_output", [{}], "an output is missing 'name'"),
        ("add_output", [TENSOR | {"optional": True}], "cannot set 'optional'"),
        ("set_model_transaction_policy", [{"decoupled": True}], "the config has False"),
        ("set_model_transaction_policy", [{"coupled": True}], "cannot set 'coupled'"),
    ],
)
def test_contradiction_is_refused_and_changes_nothing(method, arguments, fault):
    config = model_config("""
        max_batch_size: 4 sequence_batching {} model_transaction_policy {}
        input { name: "T" data_type: TYPE_FP32 dims: 4 }
    """)
    before = str(config)
    with pytest.raises(ValueError, match=f"model 'm'.*{fault}"):
        getattr(config, method)(*arguments)
    assert str(config) == before


def test_helpers_read_a_config():
    config = {"input": [TENSOR], "model_transaction_policy": {"decoupled": True}}
    assert get_input_config_by_name(config, "T") is TENSOR
    assert get_input_config_by_name(config, "U") is None
    assert get_output_config_by_name(config, "T") is None
    assert get_output_config_by_name({"output": [TENSOR]}, "T") is TENSOR
    assert using_decoupled_model_transaction_policy(config) is True
    assert using_decoupled_model_transaction_policy({}) is False
