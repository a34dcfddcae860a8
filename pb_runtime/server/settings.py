"""What a server allows. The defaults are those that are safe inside someone else's app."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

MIB = 1 << 20

# The groups of endpoints that a restriction can name.
APIS = (
    *("health", "metadata", "inference", "shared-memory", "model-config", "model-repository"),
    *("statistics", "trace", "logging"),
)


@dataclass(frozen=True)
class Access:
    """What one face does with a request's headers."""

    forward: re.Pattern[str] | None = None  # those that it matches become parameters
    restricted: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # header and value


@dataclass(frozen=True)
class KeepaliveSettings:
    """Of a gRPC connection, in seconds. The defaults are gRPC's own."""

    time: float = 2 * 3600  # of silence, after which we ping
    timeout: float = 20  # for the answer
    permit_without_calls: bool = False  # our pings, and the client's
    ping_interval: float = 300  # the least between a client's pings, while no message moves
    ping_strikes: int = 2  # pings that may come sooner; 0 for any number
    age: float = 0  # 0 for no limit
    age_grace: float = 0  # for the calls that are open at that age; 0 for no limit


@dataclass(frozen=True)
class Settings:
    name: str = "triton"
    # Each of these is the reason that a client is given, or "" where the feature is on.
    no_shared_memory: str = "this server does not offer it"
    no_model_control: str = "model control is off"
    no_profiling: str = "this server does not offer it"
    no_sequences: str = ""
    strict_readiness: bool = True
    gpu_metrics: bool = True  # in /metrics and in the overview
    max_input_size: int = 2048 * MIB - 1  # of a body or a gRPC message; protobuf's own limit
    max_decoded_size: int = 128 * MIB  # of JSON, and of what a compressed body expands to
    max_json_depth: int = 100
    http: Access = Access()
    grpc: Access = Access()
    keepalive: KeepaliveSettings = KeepaliveSettings()
    grpc_compression_level: int = 0  # zlib's, for replies; 0 for none
