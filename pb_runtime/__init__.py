"""Run Triton Python-backend models in supervised child processes.

The names below are the public API; every submodule is internal unless the docs
say otherwise. Most are imported on first use, so a stub never loads host code.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pb_runtime.errors import ArenaFull, DeadlineExceeded, InferenceError, StubCrashed

if TYPE_CHECKING:
    from pb_runtime.client import Connection, connect
    from pb_runtime.runtime import Profile, Result, Runtime
    from pb_runtime.wire.device_array import to_numpy

__version__ = "0.1.0"
__all__ = [
    "ArenaFull",
    "Connection",
    "DeadlineExceeded",
    "InferenceError",
    "Profile",
    "Result",
    "Runtime",
    "StubCrashed",
    "connect",
    "to_numpy",
]

_MODULES = {
    "Connection": "client",
    "connect": "client",
    "Profile": "runtime",
    "Result": "runtime",
    "Runtime": "runtime",
    "to_numpy": "wire.device_array",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
