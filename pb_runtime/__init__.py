"""Run Triton Python-backend models in supervised child processes.

The names below are the public API; every submodule is internal unless the docs
say otherwise. `Runtime` is imported on first use, so a stub never loads host code.
"""

from typing import TYPE_CHECKING, Any

from pb_runtime.errors import ArenaFull, DeadlineExceeded, InferenceError, StubCrashed

if TYPE_CHECKING:
    from pb_runtime.runtime import Profile, Result, Runtime

__all__ = [
    "ArenaFull",
    "DeadlineExceeded",
    "InferenceError",
    "Profile",
    "Result",
    "Runtime",
    "StubCrashed",
]


def __getattr__(name: str) -> Any:
    if name in ("Profile", "Result", "Runtime"):
        from pb_runtime import runtime

        return getattr(runtime, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
