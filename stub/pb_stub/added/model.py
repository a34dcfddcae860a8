"""The file of every added object. It reads what `pb_runtime/loading/pickling.py` has written."""

from __future__ import annotations

import linecache
import os
import pickle
import sys
from typing import Any

from pb_runtime.errors import Code, InferenceError
from pb_stub.added.functions import as_model


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "__main__":
            raise InferenceError(
                f"`{name}` can be pickled only by its name, and a model's process does not run"
                " your script or notebook; define it in a module, or where the model uses it",
                Code.INVALID_ARG,
            )
        return super().find_class(module, name)


def _receive() -> Any:
    fd = int(os.environ["PB_STUB_OBJECT"])
    # Opened anew, since all the stubs of a model share the position of this descriptor.
    with open(f"/proc/self/fd/{fd}", "rb") as file:
        os.close(fd)
        if (theirs := pickle.load(file)) != (ours := sys.version_info[:2]):
            raise InferenceError(
                "an object from Python {}.{} cannot run on the Python {}.{} of its environment;"
                " use the same version, or put the model in a model.py".format(*theirs, *ours),
                Code.INVALID_ARG,
            )
        model, is_async = _Unpickler(file).load()
        for name, lines in pickle.load(file).items():
            linecache.cache[name] = (0, None, lines, name)
    del os.environ["PB_STUB_OBJECT"]
    return as_model(model, is_async)


TritonPythonModel = _receive()
