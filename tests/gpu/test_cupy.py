"""What can be checked against the real CuPy with no GPU: its signatures, and our capsules."""

import ast
import contextlib
import functools
import inspect
import re
import weakref
from pathlib import Path

import numpy as np
import pytest

from pb_runtime.gpu import cuda, errors
from pb_runtime.wire.device_array import DeviceArray, Span

cupy = pytest.importorskip("cupy", reason="`make test-cupy` runs these")

NOWHERE = 0x7F00_0000_0000  # an address that is described, and never used


def uses_of_cupy():
    """Each name that the driver takes from CuPy, and its call if it is called."""
    nodes = list(ast.walk(ast.parse(Path(cuda.__file__).read_text())))
    calls = {node.func: node for node in nodes if isinstance(node, ast.Call)}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            name = re.sub(r"^runtime\.", "cupy.cuda.runtime.", ast.unparse(node))
            if name.startswith("cupy."):
                yield name, calls.get(node)


def parameters_of(function):
    """Whether each has a default. Cython puts the signature at the head of the docstring."""
    if inspect.isfunction(function):
        return [p.default is not p.empty for p in inspect.signature(function).parameters.values()]
    listed = re.match(r"\s*[\w.]+\((.*)\)", function.__doc__)[1]
    return ["=" in parameter for parameter in listed.split(",") if parameter]


def test_every_call_fits_its_real_signature():
    called = set()
    for name, call in uses_of_cupy():
        found = functools.reduce(getattr, name.split(".")[1:], cupy)
        if call is not None and found is not cupy.cuda.runtime.CUDARuntimeError:
            optional = parameters_of(found)
            assert optional.count(False) <= len(call.args) <= len(optional), name
            assert not call.keywords, name
            called.add(name.rpartition(".")[2])
    assert {"ipcGetMemHandle", "ipcOpenMemHandle", "memcpy", "UnownedMemory", "copyto"} <= called


def test_error_numbers_have_cudas_names():
    named = {errors.OUT_OF_MEMORY: "MemoryAllocation"}
    for status, name in (named | errors.NO_IPC | cuda.STICKY).items():
        error = cupy.cuda.runtime.CUDARuntimeError(status)
        assert error.status == status
        # A runtime does not know the errors that came after it.
        assert name in str(error) or (status in (226, 721) and "unrecognized" in str(error))


@pytest.mark.parametrize("dtype", ["BOOL", "UINT8", "INT64", "FP16", "FP64"])
def test_cupy_takes_our_capsule_and_keeps_its_owner(dtype):
    owner = np.empty(0)
    alive = weakref.ref(owner)
    ours = DeviceArray(Span(NOWHERE, 0, (2, 3), dtype, owner))
    theirs = cupy.from_dlpack(ours.__dlpack__())
    assert (theirs.data.ptr, theirs.data.device_id) == (NOWHERE, 0)
    assert (theirs.shape, theirs.dtype, theirs.flags.c_contiguous) == ((2, 3), ours.dtype, True)
    del ours, owner
    assert alive() is not None
    del theirs
    assert alive() is None


def test_a_strided_array_is_described_to_cupy_as_it_lies(monkeypatch):
    copies, bound_after, real = [], [], cuda.Cuda()
    monkeypatch.setattr(cupy, "copyto", lambda *arrays: copies.extend(arrays))
    monkeypatch.setattr(real, "on", contextlib.nullcontext)
    monkeypatch.setattr(cupy.cuda.runtime, "memGetInfo", lambda: bound_after.append(len(copies)))
    real.gather(0, NOWHERE, NOWHERE + 4096, (4, 3), (-24, 8), 4)
    described = [(array.data.ptr, array.shape, array.strides, array.dtype) for array in copies]
    assert described == [(NOWHERE, (4, 3), (12, 4), "u4"), (NOWHERE + 4096, (4, 3), (-24, 8), "u4")]
    assert bound_after == [2]
