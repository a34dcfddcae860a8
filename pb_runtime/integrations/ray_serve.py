"""A model repository as a Ray Serve application: one runtime in each replica.

Any request may reach any replica, so whatever would leave state on only one of them is refused.
"""

from __future__ import annotations

import asyncio
import inspect
import os
from typing import Any

from pb_runtime.errors import Code, InferenceError
from pb_runtime.runtime import Runtime
from pb_runtime.server import require_extra

try:
    from ray import serve

    require_extra()
except ImportError as error:
    raise ImportError(
        f"the Ray Serve integration needs its extra: pip install 'pb-runtime[ray]' ({error})"
    ) from error

from pb_runtime.server.core import Core
from pb_runtime.server.http.asgi import HttpApp
from pb_runtime.server.settings import Settings

__all__ = ["deployment"]

_SETTINGS = Settings(
    no_sequences=(
        "Ray Serve may send each request to another replica, and a sequence's state is on one."
        " Serve this model with `pb-runtime serve`"
    ),
    no_shared_memory=(
        "a region is registered with one replica on one machine, and Ray Serve may send each"
        " request to another replica. Send tensors in the request"
    ),
    no_model_control=(
        "Ray Serve would send this to one replica only. Change the repository, and deploy it again"
    ),
)
# Ray's own default, 5, would keep a dynamic batcher from filling its batches.
_DEFAULTS: dict[str, Any] = {"name": "pb-runtime", "max_ongoing_requests": 128}


def deployment(repository: str | os.PathLike[str], **options: Any) -> Any:
    """An application for `serve.run`, whose replicas answer the KServe HTTP routes.

    Args:
        repository: As for `Runtime`. Each replica reads this path on its own machine.
        options: The keywords of `Runtime`, such as `arena_limit`, and those of
            `ray.serve.deployment`, such as `num_replicas` and `ray_actor_options`.
    """
    ours, theirs = _keywords(Runtime), _keywords(serve.deployment)
    if unknown := sorted(options.keys() - ours - theirs):
        raise TypeError(
            f"deployment() has no option '{unknown[0]}'; it takes those of Runtime"
            f" ({', '.join(sorted(ours))}) and of ray.serve.deployment"
        )
    for_runtime = {key: options.pop(key) for key in ours & options.keys()}
    replica = serve.deployment(**_DEFAULTS | options)(serve.ingress()(_Replica))
    return replica.bind(os.fspath(repository), for_runtime)


def _keywords(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters) - {"path", "_func_or_class"}


class _Replica:
    def __init__(self, repository: str, options: dict[str, Any]) -> None:
        self._runtime = Runtime(repository, **options)

    def __serve_build_asgi_app__(self) -> HttpApp:
        return HttpApp(Core(self._runtime._engine, _SETTINGS))

    async def check_health(self) -> None:
        """A model that is restarting, or that another unloaded, needs no new replica."""
        status = await asyncio.to_thread(self._runtime.status)
        for name, model in status["models"].items():
            if model["state"] == "UNAVAILABLE" and model["versions"]:
                message = f"model '{name}' is unavailable: {model['reason']}"
                raise InferenceError(message, Code.UNAVAILABLE)

    async def __del__(self) -> None:
        """Ray Serve awaits this once the replica has drained."""
        if hasattr(self, "_runtime"):
            await asyncio.to_thread(self._runtime.close)
