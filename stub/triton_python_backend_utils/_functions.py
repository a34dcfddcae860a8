"""The module's plain functions: type conversions and control of other models."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from pb_runtime.arena.block import Array
from pb_runtime.wire import dtypes, strings
from triton_python_backend_utils import _host
from triton_python_backend_utils._convert import Text, any_text, text

_TYPES = {
    code: dtypes.to_numpy(name).type
    for code, name in enumerate(dtypes.NAMES)
    if name not in ("INVALID", "BF16")
}
_BF16 = dtypes.NAMES.index("BF16")

TRITON_STRING_TO_NUMPY: dict[str, Any] = {
    f"TYPE_{dtypes.NAMES[code]}".replace("BYTES", "STRING"): scalar
    for code, scalar in _TYPES.items()
} | {"TYPE_BOOL": bool}


def triton_string_to_numpy(triton_type_string: str) -> Any:
    """The NumPy type for a config's `data_type`, such as "TYPE_FP32"."""
    if triton_type_string == "TYPE_BF16":
        return dtypes.to_numpy("BF16")
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    """The NumPy type for a Triton type's number, or None."""
    if data_type == _BF16:
        return dtypes.to_numpy("BF16")
    # Compared one by one, since the number may come as an array, which has no hash.
    return next((scalar for code, scalar in _TYPES.items() if data_type == code), None)


def numpy_to_triton_type(data_type: Any) -> int | None:
    """The Triton type's number for a NumPy type, or None."""
    if data_type is None:  # which NumPy would read as float64
        return None
    try:
        name = dtypes.from_numpy(np.dtype(data_type))
    except TypeError:
        return None
    return None if name is None else dtypes.NAMES.index(name)


def serialize_byte_tensor(input_tensor: Array) -> Any:
    """The bytes of a string array as a BYTES tensor lays them out.

    As in Triton, an empty array gives `()` and a numeric one gives None.
    """
    if input_tensor.size == 0:
        return ()
    is_strings = dtypes.from_numpy(input_tensor.dtype) == "BYTES"
    return strings.serialize(input_tensor) if is_strings else None


def deserialize_bytes_tensor(encoded_tensor: Any) -> Array:
    """A flat object array of `bytes`, from what `serialize_byte_tensor` made."""
    return strings.deserialize(bytes(encoded_tensor))


def get_model_dir() -> str:
    """The folder of this model's version."""
    return _host.current().model_dir()


def load_model(
    model_name: Text, config: Text = "", files: Mapping[Text, Text] | None = None
) -> None:
    """Load or reload a model, optionally with a JSON config and files in place of its own."""
    _host.current().call(
        "load_model",
        name=text("model_name", model_name),
        config=text("config", config or ""),
        files={
            text("a file's name", name): _content(data) for name, data in dict(files or {}).items()
        },
    )


def _content(data: Any) -> bytes:
    if isinstance(data, str):
        return data.encode()
    if isinstance(data, (bytes, bytearray, memoryview)):
        return bytes(data)
    raise TypeError(f"a file's content must be bytes or a str, not {type(data).__name__}")


def unload_model(model_name: Text, unload_dependents: bool = False) -> None:
    """Take a model out of service, and with `unload_dependents` an ensemble's steps too."""
    name = any_text(model_name)
    _host.current().call("unload_model", name=name, dependents=bool(unload_dependents))


def is_model_ready(model_name: Text, model_version: Text | int = "") -> bool:
    """Whether a model, by default its latest version, can serve now."""
    name, version = any_text(model_name), any_text(model_version)
    return bool(_host.current().call("is_model_ready", name=name, version=version))
