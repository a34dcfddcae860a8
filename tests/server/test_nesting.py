"""Nested lists are never cut into other rows than the ones that were sent."""

import numpy as np
import pytest


def infer(server, shape, data):
    given = {"name": "X", "datatype": "INT32", "shape": shape, "data": data}
    return server.request("POST", "/v2/models/anything/infer", {"inputs": [given]})


@pytest.mark.parametrize("nesting", [(12,), (2, 3, 2), (2, 6), (6, 2), (1, 2, 3, 2), (12, 1)])
def test_nesting_may_join_dimensions_or_add_ones(server, nesting):
    reply = infer(server, [2, 3, 2], np.arange(12).reshape(nesting).tolist())
    [output] = reply.json()["outputs"]
    assert (output["shape"], output["data"]) == ([2, 3, 2], list(range(12)))


@pytest.mark.parametrize(
    ("shape", "data", "phrase"),
    [
        ([3, 2], [[1, 2], [3], [4, 5, 6]], "rows of different lengths, from 1 to 3"),
        ([2, 2, 1], [[[1], [2]], [[], [3, 4]]], "rows of different lengths, from 0 to 2"),
        ([3, 2], [[1, 2, 3], [4, 5, 6]], "nested as [2, 3], but its shape is [3, 2]"),
        ([1, 3, 2], [[1, 2, 3], [4, 5, 6]], "nested as [2, 3]"),
        ([1, 2], [[1], [2]], "nested as [2, 1]"),
        ([4], [[1, 2], [3, 4]], "nested as [2, 2]"),
    ],
)
def test_nesting_that_contradicts_the_shape_is_refused(server, shape, data, phrase):
    reply = infer(server, shape, data)
    assert (reply.status, phrase in reply.error) == (400, True)


@pytest.mark.parametrize("endpoint", ["generate", "generate_stream"])
def test_generate_refuses_ragged_rows(server, endpoint):
    rows = [[1, 2, 3], [4, 5], [6, 7, 8, 9]]
    reply = server.request("POST", f"/v2/models/scores/{endpoint}", {"IN": rows})
    assert (reply.status, "input 'IN' has rows of different lengths" in reply.error) == (400, True)
