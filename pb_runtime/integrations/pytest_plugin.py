"""The `model_runtime` fixture. pytest imports this file in every run, so it imports nothing."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pb_runtime import Runtime


@pytest.fixture
def model_runtime() -> Iterator[Callable[..., Runtime]]:
    """`model_runtime(path, **options)` is a pb_runtime.Runtime that is closed after the test.

    With `stand_ins={"name": function}`, the function serves as that model: it gets inputs
    as keywords, and returns or yields outputs by name.
    """

    def start(
        path: str | os.PathLike[str],
        *,
        stand_ins: Mapping[str, Callable[..., Any]] | None = None,
        **options: Any,
    ) -> Runtime:
        from pb_runtime.integrations.stand_ins import RuntimeWithStandIns

        return opened.enter_context(RuntimeWithStandIns(path, stand_ins or {}, **options))

    with ExitStack() as opened:
        # So that a failing test's report has all that its models logged.
        logger = logging.getLogger("pb_runtime.model")
        opened.callback(logger.setLevel, logger.level)
        logger.setLevel(logger.level or logging.DEBUG)
        yield start
