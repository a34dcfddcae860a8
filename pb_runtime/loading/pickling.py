"""Pickling a user's object for a stub. The host only writes pickles, and never reads one.

cloudpickle sends what a script or a notebook defines by value, and anything else by its module's
name. Here, two more kinds of module go by value: one that a stub could not import, such as a test
file that pytest has loaded from its path, and one whose import would start a runtime again.
"""

from __future__ import annotations

import gc
import inspect
import linecache
import marshal
import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import IO, Any

import cloudpickle

from pb_runtime import linux
from pb_runtime.errors import Code, InferenceError
from pb_runtime.host.model_object import PickledObject

_MOST_SEARCHED = 100_000
_CACHED_FUNCTION = type(lru_cache(len))
_registry_lock = threading.RLock()  # cloudpickle's list of by-value modules is the process's


def pickle_model(name: str, model: object, is_async: bool, runtime: object) -> PickledObject:
    """The file holds three pickles: the Python version, the object, and source lines."""
    try:
        with open(linux.memfd_create("pb-model"), "wb") as file, _registry_lock:
            pickle.dump(sys.version_info[:2], file, protocol=4)
            with ExitStack() as registered:
                pickler = _Pickler(file, registered, type(runtime))
                pickler.dump_or_name_culprit(name, (model, is_async))
            pickle.dump(pickler.lines, file)
            return PickledObject(file.fileno())
    except OSError as error:
        raise InferenceError(f"cannot keep model '{name}': {error}", Code.UNAVAILABLE) from None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes], registered: ExitStack, runtime_type: type) -> None:
        super().__init__(file)
        # For tracebacks and `inspect`, the text of each file or cell whose code goes by value.
        self.lines: dict[str, list[str]] = {}
        self._registered = registered
        self._runtime_type = runtime_type
        self._judged: set[str] = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        self._latest: object = None

    def dump_or_name_culprit(self, name: str, payload: tuple[object, bool]) -> None:
        try:
            self.dump(payload)
        except Exception as error:  # a `__reduce__` may raise anything
            kind = type(self._latest)
            what = f"a {kind.__module__}.{kind.__qualname__}".replace("builtins.", "")
            if way := _way_to(self._latest, payload[0]):
                what = f"`{way}`, {what},"
            raise InferenceError(
                f"cannot send model '{name}' to its process, because {what} cannot be pickled"
                f" ({error}). Add a class that makes it in __init__, which runs in that process",
                Code.INVALID_ARG,
            ) from None

    def reducer_override(self, value: object) -> Any:
        self._latest = value
        if isinstance(value, ModuleType):
            self._judge(value.__name__)
        elif isinstance(value, (FunctionType, type)):
            self._judge(value.__module__)
        elif isinstance(value, CodeType):  # cloudpickle's own way would drop its file's name
            self.lines[value.co_filename] = linecache.getlines(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)
        elif type(value) is cached_property:  # before Python 3.12, it has a lock
            return cached_property, (value.func,), {"attrname": value.attrname}
        elif type(value) is _CACHED_FUNCTION and not self._goes_by_name(value):
            return _cacher(value.cache_parameters()), (value.__wrapped__,)
        return super().reducer_override(value)

    def _goes_by_name(self, function: Any) -> bool:
        """For what pickle would send by its name, whether or not a stub could find it so."""
        self._judge(name := function.__module__)
        by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        found = sys.modules.get(name)
        for part in getattr(function, "__qualname__", "").split("."):
            found = getattr(found, part, None)
        return found is function and by_value.isdisjoint(_with_packages(name))

    def _judge(self, name: str) -> None:
        module = sys.modules.get(name)
        if name in self._judged or getattr(module, "__name__", None) != name:
            return
        self._judged.add(name)
        imported = filter(None, map(sys.modules.get, _with_packages(name)))
        if not _can_be_imported(name) or any(map(self._starts_runtime, imported)):
            cloudpickle.register_pickle_by_value(module)
            self._registered.callback(cloudpickle.unregister_pickle_by_value, module)

    def _starts_runtime(self, module: object) -> bool:
        """Whether it has a runtime in a global, or is being imported now and so is adding this."""
        names, frame = getattr(module, "__dict__", {}), inspect.currentframe()
        while frame is not None:
            if frame.f_globals is names and frame.f_code.co_name == "<module>":
                return True
            frame = frame.f_back
        return self._runtime_type in map(type, list(names.values()))


def _cacher(parameters: Mapping[str, Any]) -> Callable[[Any], Any]:
    """As a lambda, it goes by value too, so a stub need not import this module."""
    return lambda function: lru_cache(**parameters)(function)


def _with_packages(name: str) -> list[str]:
    """All that an import of this name runs."""
    return list(accumulate(name.split("."), "{}.{}".format))


def _can_be_imported(name: str) -> bool:
    """Whether a new interpreter with our `sys.path` would find the same module or package."""
    path = None
    for prefix in _with_packages(name):
        found = (finder.find_spec(prefix, path) for finder in sys.meta_path)
        if (spec := next(filter(None, found), None)) is None:
            return False
        if spec.origin is not None:  # a namespace package has none, and may hold anything
            loaded = getattr(sys.modules.get(prefix), "__file__", None)
            return not (loaded and spec.has_location) or _is_same_file(loaded, spec.origin)
        path = spec.submodule_search_locations
    return True


def _is_same_file(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def _way_to(culprit: object, model: object) -> str:
    """The names by which the model's code reaches an object, or "" if that cannot be found."""
    start = getattr(model, "__name__", "") if inspect.isclass(model) else "self"
    ways, seen = deque([(start, model)]), {id(model): model}
    while ways and len(seen) < _MOST_SEARCHED:
        way, value = ways.popleft()
        with suppress(Exception):  # what is looked at is the user's
            for step, part in _parts(way, value):
                if part is culprit:
                    return step
                if id(part) not in seen and not isinstance(part, ModuleType):
                    seen[id(part)] = part
                    ways.append((step, part))
    return ""


def _parts(way: str, value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, FunctionType):
        variables = inspect.getclosurevars(value)
        yield from {**variables.globals, **variables.nonlocals}.items()
        yield from ((p.name, p.default) for p in inspect.signature(value).parameters.values())
    elif isinstance(value, MethodType):
        yield from (("self", value.__self__), (way, value.__func__))
    elif isinstance(value, partial):
        yield from ((way, value.func), (f"{way}.args", value.args), *value.keywords.items())
    elif isinstance(value, Mapping):
        yield from ((f"{way}[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, (list, tuple)):
        yield from ((f"{way}[{index}]", item) for index, item in enumerate(value))
    elif not hasattr(value, "__dict__"):  # a set, say, or an object with slots
        yield from ((way, item) for item in gc.get_referents(value))
    else:
        yield from ((f"{way}.{key}", item) for key, item in vars(value).items())
        yield type(value).__name__, type(value)
