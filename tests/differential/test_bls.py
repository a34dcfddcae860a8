"""Models call other models."""

import pytest

from differential.helpers import read_note, x


def test_a_call_returns_the_requested_outputs(probe):
    assert probe("bls.call", callee="mirror", x=[1, 2]) == {"Y": [2, 3]}


def test_requesting_no_output_returns_them_all(probe):
    assert sorted(probe("bls.call", callee="mirror", outputs=[])) == ["REPORT", "Y"]


@pytest.mark.parametrize("correlation_id", [7, "chat"])
def test_the_callee_sees_every_field_of_the_request(probe, correlation_id):
    fields = {
        "correlation_id": correlation_id,
        "flags": 3,
        "timeout": 60_000_000,
        "parameters": {"text": "é", "count": 1, "on": True},
    }
    seen = probe("bls.call", callee="mirror", outputs=["REPORT"], request_id="r1", **fields)
    assert {key: seen["REPORT"][key] for key in [*fields, "id"]} == {**fields, "id": "r1"}


@pytest.mark.parametrize(("asked", "served"), [(2, "2"), (-1, "10")])
def test_a_call_can_choose_the_version(probe, asked, served):
    seen = probe("bls.call", callee="versioned", outputs=["REPORT"], model_version=asked)
    assert seen["REPORT"]["version"] == served


def test_a_call_takes_preferred_memory_and_a_trace(probe):
    assert probe("bls.with_memory_and_trace") == [True, {"Y": [2]}]


def test_a_call_can_go_to_an_ensemble(probe):
    assert probe("bls.call", callee="pipeline", x=[1]) == {"Y": [3]}


def test_the_callees_writes_do_not_reach_a_forwarded_input(probe):
    assert probe("bls.forward_input", x([5])) == [{"Y": [6]}, {"Y": [6]}, [5]]


@pytest.mark.parametrize("case", ["from_threads", "from_forked_children"])
def test_concurrent_callers_each_get_their_own_answer(probe, case):
    assert probe(f"bls.{case}", values=[10, 20, 30, 40]) == [11, 21, 31, 41]


def test_an_async_model_awaits_plain_and_decoupled_calls(backend):
    assert backend.infer("coroutine", x([10]))["Y"].tolist() == [11, 21, 0, 1]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"callee": "ghost"}, "Model 'ghost' is not ready"),
        ({"callee": "mirror", "model_version": 9}, "Model 'mirror' is not ready"),
        ({"callee": "mirror", "outputs": ["Q"]}, "unexpected inference output 'Q'"),
        ({"callee": "mirror", "parameters": {"fail_in": "mirror"}}, "told to fail"),
        ({"callee": "streamer", "case": "silent"}, "decoupled=True"),
    ],
    ids=["unknown_model", "unknown_version", "unknown_output", "callee_error", "decoupled_callee"],
)
def test_a_failed_call_is_an_error_response(probe, options, phrase):
    assert phrase in probe("bls.call", **options)["error"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"callee": "streamer", "case": "final_alone"}, [{"Y": [0]}, {"Y": [1]}, {"Y": [2]}, {}]),
        ({"callee": "streamer", "case": "final_with_response"}, [{"Y": [0]}, {"Y": [1]}]),
        ({"callee": "streamer", "case": "silent"}, [{}]),
        ({"callee": "mirror"}, [{"Y": [2]}]),
    ],
    ids=["final_alone", "final_with_response", "silent", "plain_callee"],
)
def test_an_iterator_yields_every_send_and_can_be_read_again(probe, options, expected):
    assert probe("bls.iterate_twice", **options) == [expected, expected]


@pytest.mark.parametrize(
    ("case", "parts", "expected"),
    [
        ("final_alone", [1, 2, 9], [[0], [1, 2], [None]]),
        ("final_alone", [9, 1, 2, 9, 1], [[0, 1, 2, None], [0], [1, 2], [None], [0]]),
        ("final_alone", [4, 1, 9], [[0, 1, 2, None], [0], [1, 2, None]]),
        ("final_with_response", [1, 1, 1, 1, 9], [[0], [1], [0], [1], [0, 1]]),
    ],
    ids=["first_pass", "second_pass", "left_at_the_final_flag", "left_at_the_last_response"],
)
def test_an_iterator_goes_on_after_a_break_and_starts_again_at_its_end(
    probe, case, parts, expected
):
    assert probe("bls.iterate_in_parts", callee="streamer", case=case, parts=parts) == expected


def test_an_async_call_starts_before_it_is_awaited(probe):
    assert probe("bls.await_in_turn") == [{"Y": [2]}, {"Y": [1]}]


def test_an_iterator_over_an_unknown_model_yields_one_error(probe):
    (response,), _ = probe("bls.iterate_twice", callee="ghost")
    assert "'ghost'" in response["error"]


@pytest.mark.usefixtures("documented_only")
def test_cancelling_an_iterator_reaches_the_callee(probe, tmp_path):
    probe("bls.cancel_stream", folder=str(tmp_path))
    assert read_note(tmp_path) == "cancelled"
