"""From the arguments of `infer` and its kin to a request. Whatever is wrong is named."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, TypedDict

import numpy as np

from pb_runtime.arena.block import Array, Block
from pb_runtime.calls import timed_out
from pb_runtime.door import Door
from pb_runtime.errors import Code, InferenceError
from pb_runtime.request import Request
from pb_runtime.tensors import from_array, from_device
from pb_runtime.tracing.application import API, join_current_span
from pb_runtime.wire import device_array, dlpack, dtypes
from pb_runtime.wire.parameters import Parameters, encode_parameters
from pb_runtime.wire.structs import SEQUENCE_END, SEQUENCE_START
from pb_runtime.wire.tensor import WireTensor, small

_PYTHON_VALUES = (list, tuple, str, bytes, int, float)


class CallOptions(TypedDict, total=False):
    """The keywords that `infer`, `ainfer`, `stream` and `astream` share."""

    outputs: Iterable[str] | None
    version: int | str | None
    request_id: str | None
    parameters: Parameters | None
    priority: int | None
    timeout: float | None
    sequence_id: int | str | None
    sequence_start: bool
    sequence_end: bool


def make_request(
    engine: Door, model: str, inputs: Mapping[str, Any], options: CallOptions
) -> tuple[Request, list[Block]]:
    """Also the blocks of those inputs that are from `runtime.empty`."""
    request, aliased = Request(model, []), []
    try:
        if options:
            _apply(request, options)
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise _invalid(f"inputs must map names to arrays, and not be a {type(inputs).__name__}")
        for name, value in inputs.items():
            if not isinstance(name, str) or not name:
                raise _invalid(f"an input's name must be a string that is not empty, not {name!r}")
            if type(value) is not np.ndarray:
                tensor = _from_other(engine, request, name, value)
            else:
                tensor = small(name, value) or from_array(engine.arena, name, value)
            request.inputs.append(tensor)
            if type(tensor.data) is Block and tensor.data.may_alias:
                aliased.append(tensor.data)
    except InferenceError as error:
        error.model = error.model or model
        raise
    if API in sys.modules:
        request.trace = join_current_span(request)
    return request, aliased


def _apply(request: Request, options: CallOptions) -> None:
    if unknown := options.keys() - CallOptions.__optional_keys__:
        known = ", ".join(CallOptions.__annotations__)
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}; there are {known}")
    if (outputs := options.get("outputs")) is not None:
        request.outputs = tuple(
            map(_text, [outputs] if isinstance(outputs, (str, bytes)) else outputs)
        )
    if (version := options.get("version")) not in (None, ""):
        if isinstance(version, str) and version.isdecimal():
            version = int(version)
        request.model_version = _whole("version", version, -1, 1 << 63)
    request.request_id = _text(options.get("request_id") or "")
    request.priority = _whole("priority", options.get("priority") or 0, 0, 1 << 64)
    try:
        request.parameters = encode_parameters(options.get("parameters"))
    except TypeError as error:
        raise _invalid(str(error)) from None
    sequence_id = options.get("sequence_id") or 0
    request.correlation_id = (
        sequence_id
        if isinstance(sequence_id, str)
        else _whole("sequence_id", sequence_id, 0, 1 << 64)
    )
    request.flags |= SEQUENCE_START if options.get("sequence_start") else 0
    request.flags |= SEQUENCE_END if options.get("sequence_end") else 0
    if (timeout := options.get("timeout")) is not None:
        if not isinstance(timeout, (int, float, np.number)) or math.isnan(timeout):
            raise _invalid(f"timeout must be a number of seconds, not {timeout!r}")
        if timeout <= 0:
            raise timed_out(request.model_name, timeout)
        request.timeout = math.ceil(min(float(timeout) * 1e6, 1 << 63))


def _text(value: object) -> str:
    """A name that was read from a BYTES tensor is `bytes`."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _whole(name: str, value: Any, low: int, high: int) -> int:
    with suppress(TypeError):
        if low <= (number := operator.index(value)) < high:
            return number
    raise _invalid(f"{name} must be a whole number from {low} to {high - 1}, not {value!r}")


def _from_other(engine: Door, request: Request, name: str, value: Any) -> WireTensor:
    """An array on a GPU, or whatever NumPy can make an array of."""
    try:
        if getattr(value, "requires_grad", False) is True:
            value = value.detach()  # PyTorch exports no tensor that records gradients
        span = None if isinstance(value, _PYTHON_VALUES) else device_array.describe(value)
    except InferenceError:
        raise
    except Exception as error:  # the value's own methods may raise anything
        raise _invalid(f"input '{name}' cannot be made a tensor: {error}") from None
    if span is None:
        return from_array(engine.arena, name, _to_array(engine, request, name, value))
    model = engine.find(request.model_name, request.model_version)
    return from_device(engine.arena, name, span, model.takes_cpu_inputs_only)


def _to_array(engine: Door, request: Request, name: str, value: Any) -> Array:
    """Python's own numbers have no width, so they take the one that the config declares."""
    try:
        if not isinstance(value, _PYTHON_VALUES) or isinstance(value, np.generic):
            return _from_foreign(value)
        declared = _declared_type(engine, request, name)
        leaves = np.array(value, object)
        if leaves.size and all(isinstance(leaf, (str, bytes)) for leaf in leaves.flat):
            return leaves  # NumPy's own string types would drop trailing NULs
        array = np.asarray(value)
        if array.dtype == object:
            raise TypeError("it holds something other than numbers of up to 64 bits, or strings")
        if declared is None or (declared == "BYTES" and array.size):
            return array
        target = dtypes.to_numpy(declared)
        is_float = declared.startswith(("FP", "BF")) and array.dtype.kind in "iuf"
        converted = array.astype(target)
        return converted if is_float or np.array_equal(converted, array) else array
    except InferenceError:
        raise
    except Exception as error:  # the value's own methods may raise anything
        raise _invalid(f"input '{name}' cannot be made an array: {error}") from None


def _from_foreign(value: Any) -> Array:
    """A framework's array on the CPU. DLPack carries those that NumPy has no type for, as BF16."""
    try:
        array = np.asarray(value)
        if array.dtype == object and not isinstance(value, np.ndarray):
            raise TypeError(f"it is a {type(value).__name__}")
    except TypeError:
        capsule = dlpack.capsule_of(value) if hasattr(value, "__dlpack__") else value
        header = dlpack.header_of(capsule)
        if header is None or header.device_type in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            raise
        array, dtype = dlpack.consume(capsule, header)
        return array.view(dtype)
    return array


def _declared_type(engine: Door, request: Request, name: str) -> str | None:
    declared = engine.find(request.model_name, request.model_version).inputs.get(name)
    return declared.dtype if declared else None


def _invalid(message: str) -> InferenceError:
    return InferenceError(message, Code.INVALID_ARG)
