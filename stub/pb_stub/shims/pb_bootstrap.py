"""Finding our packages from the model's environment, where pb-runtime may not be installed.

Each package is found by its own path, so the host's site-packages stay off `sys.path`.

This folder leads a stub's `sys.path`. A worker that the model starts, by multiprocessing or
joblib, inherits that path and nothing else of the stub's. So the other files here stand in for
the modules that such a worker may import first, and set the worker up when it does.
"""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec


class PathFinder:
    def __init__(self, paths: dict[str, str]) -> None:
        self._paths = paths

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._paths:
            return None
        return importlib.util.spec_from_file_location(name, self._paths[name])


def find_our_packages() -> None:
    paths = json.loads(os.environ["PB_STUB_PACKAGES"])
    # The environment's own msgpack, if it has one, is the one that the model expects.
    sys.meta_path.append(PathFinder({"msgpack": paths.pop("msgpack")}))
    sys.meta_path.insert(0, PathFinder(paths))


def set_up_worker() -> None:
    if not any(isinstance(finder, PathFinder) for finder in sys.meta_path):
        find_our_packages()
        importlib.import_module("pb_stub.loader").prepare_worker()


def replace_shim(name: str) -> None:
    """Put the real module in the place of the shim that is being imported."""
    del sys.modules[name]
    set_up_worker()
    importlib.import_module(name)
