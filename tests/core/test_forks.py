"""Across a fork an array is as any NumPy array: its values stay, and writes are private."""

import numpy as np
import pytest

from core.cases import LARGE, host_program, run, write_cases

CASES = """
children = []

def fork(work):
    '''Run `work` in a child, once `finish` lets it go.'''
    gate, opener = os.pipe()
    if not (pid := os.fork()):
        os.read(gate, 1)
        os._exit(0 if work() else 1)
    children.append((pid, opener))

def finish(request):
    pid, opener = children.pop()
    os.write(opener, b"!")
    return answer(status=os.waitpid(pid, 0)[1])

def read_and_scribble(x):
    was_intact = (x == 1).all()
    x /= 255
    return was_intact

def fork_with_array(request):
    x = tensor(request).as_numpy()
    fork(lambda: read_and_scribble(x))
    return answer(x=x)

def fork_with_tensor(request):
    fork(lambda: read_and_scribble(tensor(request).as_numpy()))
    return forward(request)

def fork_with_view(request):
    x = tensor(request).as_numpy(copy=False)
    fork(lambda: (x == 1).all())
    return answer(x=x)

def fork_with_empty(request):
    y = pb_utils.empty(tensor(request).shape(), np.float32)
    y[:] = 1
    fork(lambda: read_and_scribble(y))
    return answer(x=y)

def fork_and_write(request):
    x = tensor(request).as_numpy()
    response = answer(x=x.copy())
    fork(lambda: read_and_scribble(x))
    x[:] = 3
    return response

def fork_with_strings(request):
    fork(lambda: set(tensor(request).as_numpy()) == {b"mine"})
    return answer()
"""


@pytest.mark.parametrize("home", [np, "runtime"], ids=["heap", "arena"])
@pytest.mark.parametrize(
    "how", ["with_array", "with_tensor", "with_view", "with_empty", "and_write"]
)
def test_a_models_child_keeps_its_values_and_its_writes(runtime, how, home):
    x = (runtime if home == "runtime" else home).empty(LARGE, np.float32)
    x[:] = 1
    result = run(runtime, f"fork_{how}", x=x)["x"]
    assert (result == 1).all()
    x[:] = result[:] = 2
    others = [run(runtime, "forward", x=x.copy())["x"] for _ in range(4)]
    assert run(runtime, "finish")["status"] == 0
    assert all((array == 2).all() for array in (x, result, *others))


def test_a_models_child_keeps_strings_that_were_not_read_yet(runtime):
    run(runtime, "fork_with_strings", x=[b"mine"] * 10_000)
    others = [run(runtime, "forward", x=[b"else"] * 10_000) for _ in range(4)]
    assert run(runtime, "finish")["status"] == 0
    assert set(others[0]["x"]) == {b"else"}


@pytest.mark.parametrize("count", [5, 1500], ids=["few", "many"])
def test_a_hosts_child_keeps_its_values_and_its_writes(tmp_path, count):
    program = """
    import os, sys
    import numpy as np
    from pb_runtime import Runtime

    def arrays(value):
        made = [runtime.empty(size, np.int32) for size in (3, 3000, 70_000)]
        for array in made:
            array[:] = value
        given = {"x": np.full(5000, value, np.int32)}
        return made + [runtime.infer("cases", given)["x"] for _ in range(int(sys.argv[2]))]

    def all_are(value, *groups):
        return all((array == value).all() for group in groups for array in group)

    with Runtime(sys.argv[1]) as runtime:
        kept, dropped = arrays(1), arrays(1)
        gate, opener = os.pipe()
        if not os.fork():
            os.read(gate, 1)
            if os.fork():  # a grandchild too
                os._exit(os.wait()[1] or not all_are(1, kept, dropped))
            was_intact = all_are(1, kept, dropped)
            for array in kept + dropped:
                array[:] = -1
            os._exit(not was_intact)
        del dropped
        later = arrays(2)
        for array in kept:
            array[:] = 2
        os.write(opener, b"!")
        print(os.wait()[1], all_are(2, kept, later))
    """
    with host_program(program, write_cases(tmp_path), count) as host:
        assert host.stdout.readline() == "0 True\n"
