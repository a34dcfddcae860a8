"""Every argument of the model API takes every kind of value that it takes in Triton.

models/probe/1/arguments.py has a call for each argument, and kinds.py beside it has the values.
accepted/triton.json holds what Triton makes of each pair, and accepted/pb.json holds the pairs
that only pb-runtime accepts. After a change to either module, run this file with PB_RECORD='*' and
PB_TRITONSERVER set to write both again, and read the difference. A narrower pattern, such as
'Metric*', asks Triton only about those arguments.
"""

import fnmatch
import inspect
import json
import os
from pathlib import Path

import pytest

import triton_python_backend_utils as pb_utils
from differential.backends import Pb, Triton

RECORDS = Path(__file__).parent / "accepted"

# Triton accepts these by accident, and its result is of no use.
DIFFERENT = {
    ("get_input_config_by_name.model_config", "pairs"),  # it finds nothing in any list
    ("get_output_config_by_name.model_config", "pairs"),
    ("using_decoupled_model_transaction_policy.model_config", "pairs"),
    ("serialize_byte_tensor.input_tensor", "fixed text"),  # it gives None, and we give the bytes
    ("deserialize_bytes_tensor.encoded_tensor", "np.str_"),  # it reads the text's UTF-32
    ("MetricFamily.Metric.labels", "key None"),  # it names the label "null"
}
# These call into Triton's main process, and many such calls abort it on a busy machine.
# So Triton makes them only while it is recorded.
RISKY = ("Metric", "load_model", "unload_model", "is_model_ready")
# Triton lacks these, or a model cannot call them there.
NOT_IN_TRITON = (
    *("batched.", "empty.", "to_numpy.", "Tensor.as_numpy.copy", "Tensor.__dlpack__.copy"),
    *("Tensor.__dlpack__.dl_device", "Tensor.__dlpack__.max_version", "InferenceTrace.context"),
    *("InferenceResponseSender.exchange", "ResponseIterator.call"),
    *("Metric.host", "Metric.kind", "Metric.series"),
)


def read(name):
    """The result for each argument and kind. A file groups the kinds by their result."""
    record = json.loads((RECORDS / f"{name}.json").read_text("utf-8"))
    return {
        argument: {kind: result for result, kinds in groups.items() for kind in kinds}
        for argument, groups in record.items()
    }


def write(name, report):
    lines = []
    for argument, results in report.items():
        groups = {}
        for kind, result in results.items():
            groups.setdefault(result, []).append(kind)
        lines.append(f'  "{argument}": {json.dumps(groups, ensure_ascii=False)}')
    (RECORDS / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def without(report, is_left_out):
    return {
        argument: {kind: results[kind] for kind in results if not is_left_out(argument, kind)}
        for argument, results in report.items()
    }


def record_triton(probe, pattern):
    """Each argument is saved at once and the risky ones come last, so an abort loses little."""
    kinds, before = probe("arguments.kinds"), read("triton")
    report = {argument: before.get(argument, {}) for argument in kinds}
    for argument in sorted(fnmatch.filter(kinds, pattern), key=lambda name: name.startswith(RISKY)):
        report |= probe("arguments.survey", wanted={argument: kinds[argument]})
        write("triton", report)


def check(probe, expected):
    wanted = {argument: list(results) for argument, results in expected.items()}
    assert probe("arguments.survey", wanted=wanted) == expected


def signatures():
    for name in pb_utils.__all__:
        member = getattr(pb_utils, name)
        if inspect.isfunction(member):
            yield name, member
        elif inspect.isclass(member):
            for own, method in inspect.getmembers(member, inspect.isfunction):
                if own == "__init__":
                    yield name, method
                elif own == "__dlpack__" or not own.startswith("_"):
                    yield f"{name}.{own}", method


def test_every_argument_takes_what_it_takes_in_triton(backend, probe):
    if os.environ.get("PB_RECORD") and isinstance(backend, Triton):
        record_triton(probe, os.environ["PB_RECORD"])
    expected = without(read("triton"), lambda *pair: pair in DIFFERENT)
    if isinstance(backend, Triton):
        expected = without(expected, lambda argument, _: argument.startswith(RISKY))
    check(probe, expected)


def test_what_only_we_accept_stays_accepted(backend, probe):
    if not isinstance(backend, Pb):
        pytest.skip("Triton refuses these")
    if os.environ.get("PB_RECORD"):
        triton, ours = read("triton"), probe("arguments.survey", wanted=probe("arguments.kinds"))
        write("pb", without(ours, lambda argument, kind: kind in triton[argument]))
    check(probe, read("pb"))


def test_every_argument_of_the_api_is_surveyed():
    arguments = {
        f"{name}.{parameter}"
        for name, function in signatures()
        for parameter in inspect.signature(function).parameters
        if parameter != "self"
    }
    triton, ours = read("triton"), read("pb")
    surveyed = {argument for argument in triton if triton[argument] or ours[argument]}
    assert {name for name in arguments if not name.startswith(NOT_IN_TRITON)} == surveyed


def test_a_message_in_bytes_is_logged_as_text(caplog):
    pb_utils.Logger.log_error("é".encode() + b"\xff")
    assert caplog.messages == ["é\\xff"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_name": 5}, "model_name must be a str or bytes, not int"),
        ({"requested_output_names": b"Y"}, "requested_output_names must be a list"),
        ({"timeout": 1.5}, "timeout must be an integer, not float"),
        ({"flags": -1}, "flags must be from 0 to 4294967295, not -1"),
    ],
)
def test_a_refused_argument_is_named(changes, message):
    arguments = {"model_name": "m", "inputs": [], "requested_output_names": []}
    with pytest.raises(TypeError, match=message):
        pb_utils.InferenceRequest(**arguments | changes)
