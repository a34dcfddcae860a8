"""An ensemble whose second step calls a third model: every kind of part that a trace can have."""

from support import write_model

_TENSORS = """
input { name: "IN" data_type: TYPE_FP32 dims: -1 }
output { name: "OUT" data_type: TYPE_FP32 dims: -1 }
"""
_DOUBLE = """
    def execute(requests):
        x = requests[0].inputs()[0].as_numpy()
        if x[0] < 0:
            raise ValueError("below zero")
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", 2 * x)])]
"""
_CALLER = """
    def execute(requests):
        pb_utils.Logger.log_warn(f"context {requests[0].trace().get_context()}")
        call = pb_utils.InferenceRequest(
            model_name="callee", inputs=requests[0].inputs(), requested_output_names=["OUT"]
        )
        return [call.exec()]
"""
_STEP = """step { model_name: "%s" model_version: -1
    input_map { key: "IN" value: "%s" } output_map { key: "OUT" value: "%s" } }"""


def write_pipeline(root):
    for name, source in {"first": _DOUBLE, "caller": _CALLER, "callee": _DOUBLE}.items():
        write_model(root, name, source, _TENSORS)
    steps = _STEP % ("first", "IN", "between") + _STEP % ("caller", "between", "OUT")
    (root / "pipeline/1").mkdir(parents=True)
    config = f'platform: "ensemble" {_TENSORS} ensemble_scheduling {{ {steps} }}'
    (root / "pipeline/config.pbtxt").write_text(config)
    return root
