"""What a runtime leaves when it closes. No other is open, since its threads come and go."""

import gc
import threading

import numpy as np
import pytest

from core.cases import LARGE, descriptors, run, write_cases
from pb_runtime import InferenceError, Runtime
from support import is_running, wait_until, write_model


@pytest.mark.parametrize("fails", [False, True], ids=["close", "failed load"])
def test_nothing_is_left_behind(tmp_path, fails):
    write_cases(tmp_path, config="instance_group { count: 2 }")
    gc.collect()
    before, threads = descriptors(), set(threading.enumerate())
    if fails:
        write_model(tmp_path, "broken", "import no_such_package")
        with pytest.raises(InferenceError, match="no_such_package"):
            Runtime(tmp_path)
    else:
        with Runtime(tmp_path) as runtime:
            run(runtime, "copy", x=np.ones(LARGE))
            pids = runtime.status()["models"]["cases"]["pids"]
        assert len(pids) == 2 and not any(map(is_running, pids))
    wait_until(lambda: set(threading.enumerate()) <= threads)
    gc.collect()
    assert set(descriptors()) <= set(before) and len(descriptors()) <= len(before)
