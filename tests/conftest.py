"""Fixtures that every test folder shares."""

import gc
import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from pb_runtime import Runtime


def runtime_opener():
    with ExitStack() as opened:
        yield lambda *args, **options: opened.enter_context(Runtime(*args, **options))


@pytest.fixture
def open_runtime():
    """`Runtime(...)`, closed when the test ends."""
    yield from runtime_opener()


@pytest.fixture(scope="module")
def open_module_runtime():
    """`Runtime(...)`, closed when the module's last test ends."""
    yield from runtime_opener()


@pytest.fixture(scope="module")
def collector_off():
    """No cyclic garbage collector runs by itself, here or in the processes that the tests start.

    A block that a reference cycle holds then stays in use, where a test can see it.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("collector_off")), os.pathsep)
        gc.disable()
        yield
        gc.enable()
