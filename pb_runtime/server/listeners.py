"""What the HTTP and gRPC ports serve."""

from __future__ import annotations

import ssl
from functools import partial

from pb_runtime.server.core import Core
from pb_runtime.server.crowding import Crowd
from pb_runtime.server.http.connection import HttpConnection
from pb_runtime.server.http.exchange import Serve
from pb_runtime.server.ports import Address, Port

_READ_BYTES = 256 << 10


def http_port(
    core: Core, serve: Serve, address: Address, crowd: Crowd, tls: ssl.SSLContext | None = None
) -> Port:
    return Port(address, partial(HttpConnection, serve, core), crowd, tls)


def grpc_port(core: Core, address: Address, crowd: Crowd, tls: ssl.SSLContext | None) -> Port:
    from pb_runtime.server.grpc import connection, service  # building its schemas takes time

    buffer = memoryview(bytearray(_READ_BYTES))
    connect = partial(connection.GrpcConnection, core, service.Service(core).serve, buffer)
    return Port(address, connect, crowd, tls)
