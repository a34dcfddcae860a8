"""Whether an output is what the user expects. Only floating-point values get a tolerance."""

from __future__ import annotations

import numpy as np

from pb_runtime.arena.block import Array
from pb_runtime.cli.smoke.findings import comparable
from pb_runtime.cli.smoke.input_data import Content
from pb_runtime.cli.smoke.plan import SmokePlan
from pb_runtime.server.nesting import contradicts
from pb_runtime.wire import dtypes


def mismatch(parts: list[Array], expected: Array | Content, plan: SmokePlan) -> str:
    """What is wrong, or "". `parts` holds the output of each response that had it."""
    if not parts:
        return "was expected, but did not come"
    shape: tuple[int, ...] | None
    if isinstance(expected, Content):
        try:
            content, expected = expected, expected.to_array(dtypes.from_numpy(parts[0].dtype))
        except ValueError as error:
            return f"cannot be compared: {error}"
        if content.shape and expected.ndim > 1 and contradicts(expected.shape, content.shape):
            return (
                f"cannot be compared: {content.place}: its lists are nested as"
                f" {list(expected.shape)}, but the shape is {list(content.shape)}"
            )
        shape = content.shape or (expected.shape if expected.ndim > 1 else None)
    else:
        shape = expected.shape
    came = parts[0].shape
    if len(parts) == 1 and shape is not None and came not in (shape, (1, *shape)):
        return f"has the shape {list(came)}, but {list(shape)} was expected"

    actual = np.concatenate([comparable(part).ravel() for part in parts])
    wanted = comparable(expected).ravel()
    if actual.size != wanted.size:
        return f"has {actual.size} values, but {wanted.size} were expected"
    tolerance = ""
    if actual.dtype.kind == "f" and wanted.dtype != object:
        as_doubles = actual.astype(float), wanted.astype(float)
        agrees = np.isclose(*as_doubles, rtol=plan.rtol, atol=plan.atol, equal_nan=True)
        tolerance = f" by more than --rtol {plan.rtol:g} --atol {plan.atol:g}"
    else:
        agrees = actual == wanted
    if agrees.all():
        return ""
    first = int(np.argmin(agrees))
    index = list(map(int, np.unravel_index(first, came))) if len(parts) == 1 else [first]
    return (
        f"differs in {np.count_nonzero(~agrees)} of {actual.size} values{tolerance};"
        f" at {index} it is {actual[first]!s}, but {wanted[first]!s} was expected"
    )
