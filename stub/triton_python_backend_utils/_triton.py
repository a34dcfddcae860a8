"""Inside the real Triton's stub, this package gives way to Triton's module of the same name.

Triton puts its backend's folder at the end of `sys.path`, so an installed pb-runtime is found
first. Triton cannot run on our classes: it would abort as soon as it loaded a model.
"""

import importlib.machinery
import importlib.util
import sys

_NAME = "triton_python_backend_utils"


def step_aside() -> None:
    """Make the import that is under way return Triton's module, as if ours were not installed."""
    for folder in sys.path:
        spec = importlib.machinery.PathFinder.find_spec(_NAME, [folder])
        # Triton's is a single file. Ours is a package, and may be installed more than once.
        if spec and spec.loader and spec.submodule_search_locations is None:
            sys.modules[_NAME] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return
    raise ImportError(f"this is Triton's stub, but Triton's own {_NAME}.py is not on sys.path")
