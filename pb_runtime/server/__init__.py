"""The KServe v2 protocol, with Triton's extensions: one core, and thin HTTP and gRPC faces.

Only `create_app` is public. A face turns a message into a `plan.RequestPlan` and tensors,
`inference` runs it, and `admin` answers everything that is not an inference.
"""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pb_runtime.client import Connection
    from pb_runtime.runtime import Runtime
    from pb_runtime.server.http.asgi import App

__all__ = ["create_app"]

_NEEDS = ("httptools", "orjson", "posix_ipc", "prometheus_client", "uvloop")


def create_app(
    runtime: Runtime | Connection,
    *,
    allow_client_shm: bool = False,
    allow_model_control: bool = False,
    metrics: bool = False,
) -> App:
    """An ASGI app that serves the runtime's models as Triton's HTTP endpoint does.

    Args:
        runtime: A `Runtime`, or a connection to one. It stays yours to close.
        allow_client_shm: Let clients register shared memory. They can then read and write
            any shared memory object that this process can.
        allow_model_control: Let clients load and unload models. They can then upload code.
        metrics: Serve `/metrics` for Prometheus too, with the summaries and histograms.
    """
    require_extra()
    from pb_runtime.server.core import Core
    from pb_runtime.server.http.asgi import HttpApp
    from pb_runtime.server.settings import Settings

    settings = Settings(
        no_shared_memory="" if allow_client_shm else "pass allow_client_shm=True to create_app",
        no_model_control=(
            ""
            if allow_model_control
            else "model control is off; pass allow_model_control=True to create_app"
        ),
    )
    core = Core(runtime._engine, settings, owner=runtime)
    if not metrics:
        return HttpApp(core)
    from pb_runtime.server.http.routes import Routes
    from pb_runtime.server.metrics import MetricSettings, metrics_route

    everything = MetricSettings(summary_latencies=True, histogram_latencies=True)
    return HttpApp(core, metrics_route(core, everything, Routes(core).serve))


def require_extra(*also: str) -> None:
    """Raise ImportError unless the HTTP face's modules, and those named, are installed."""
    if missing := [name for name in (*_NEEDS, *also) if find_spec(name) is None]:
        raise ImportError(
            f"the server needs {', '.join(missing)}: pip install 'pb-runtime[server]'"
        )
