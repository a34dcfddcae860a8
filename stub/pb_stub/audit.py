"""For `smoke`: report arrays that this runtime takes and Triton refuses. Only the stub sees them.

The check wraps `Tensor`'s constructor, so that no other stub pays for it.
"""

from __future__ import annotations

from typing import Any

from triton_python_backend_utils import Tensor, _host


def install() -> None:
    construct = Tensor.__init__
    reported: set[str] = set()

    def checked(self: Tensor, name: Any, numpy_array: Any) -> None:
        construct(self, name, numpy_array)
        dtype = numpy_array.dtype
        if (dtype.kind in "UT" or not dtype.isnative) and name not in reported:
            reported.add(name)
            cure = "object" if dtype.kind in "UT" else f"np.{dtype.name}"
            problem = f"tensor '{name}' has the NumPy type {dtype}, which is refused"
            _host.current().notify("audit", finding=f"{problem}; use astype({cure})")

    Tensor.__init__ = checked  # type: ignore[method-assign]
