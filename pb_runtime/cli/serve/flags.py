"""tritonserver's flags, and a few of our own.

A flag that is not supported is accepted with a warning, but only if it is listed:
an unknown one may be a mistyped restriction, so the server does not start.
"""

from __future__ import annotations

import argparse
import math
from typing import Any

# Each is a flag of tritonserver that takes a value, and whose loss costs no security.
IGNORED = (
    *("model-load-retry-count", "model-namespacing"),
    *("enable-peer-access", "strict-model-config", "http-thread-count", "grpc-infer-thread-count"),
    *("grpc-infer-allocation-pool-size", "grpc-max-response-pool-size"),
    *("allow-sagemaker", "sagemaker-address", "sagemaker-port", "sagemaker-safe-port-range"),
    *("sagemaker-thread-count", "allow-vertex-ai", "vertex-ai-port", "vertex-ai-thread-count"),
    *("vertex-ai-default-model", "repoagent-directory", "cache-config", "cache-directory"),
    *("response-cache-byte-size", "rate-limit", "rate-limit-resource", "host-policy"),
    *("pinned-memory-pool-byte-size", "cuda-memory-pool-byte-size", "cuda-virtual-address-size"),
    *("min-supported-compute-capability", "buffer-manager-thread-count", "model-load-gpu-limit"),
)
OLD_TRACE_FLAGS = ("file", "level", "rate", "count", "log-frequency")
COMPRESSION_LEVELS = {"none": 0, "low": 1, "medium": 3, "high": 6}  # zlib's
# Each flag's field of KeepaliveSettings. Its times are in milliseconds.
KEEPALIVE_TIMES = {
    "grpc-keepalive-time": "time",
    "grpc-keepalive-timeout": "timeout",
    "grpc-http2-min-recv-ping-interval-without-data": "ping_interval",
    "grpc-max-connection-age": "age",
    "grpc-max-connection-age-grace": "age_grace",
}


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "on", "1", "false", "off", "0"):
        raise argparse.ArgumentTypeError(f"expected true or false, got {text!r}")
    return text.lower() in ("true", "on", "1")


def _number(low: int, high: int = 2**63 - 1) -> dict[str, Any]:
    def number(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"expected {low} to {high}, got {text}")
        return int(text)

    return {"type": number, "metavar": "N"}


def seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of seconds, got {text}")
    return float(text)


def _switch(default: bool | None) -> dict[str, Any]:
    return {"type": boolean, "nargs": "?", "const": True, "default": default, "metavar": "BOOL"}


def _repeated(metavar: str) -> dict[str, Any]:
    return {"action": "append", "default": [], "metavar": metavar}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = True  # as in tritonserver, whose users write --model-repo
    parser.usage = "%(prog)s --model-repository DIR [FLAG ...]"
    parser.epilog = "tritonserver's other flags are not supported, and get a warning."
    _add_models(parser.add_argument_group("models").add_argument)
    _add_endpoints(parser.add_argument_group("endpoints").add_argument)
    _add_security(parser.add_argument_group("security").add_argument)
    _add_limits(parser.add_argument_group("limits").add_argument)
    _add_logging(parser.add_argument_group("logs and traces").add_argument)
    for name in IGNORED:
        parser.add_argument(f"--{name}", help=argparse.SUPPRESS)
    parser.add_argument(
        "--disable-auto-complete-config", action="store_true", help=argparse.SUPPRESS
    )


def add_config_name(add: Any) -> None:
    add(
        "--model-config-name",
        type=_config_name,
        default="",
        metavar="NAME",
        help="use a model's configs/NAME.pbtxt, where it has one, in place of its config.pbtxt",
    )


def _config_name(text: str) -> str:
    from pb_runtime.repository.discovery import check_config_name  # `--help` does without it

    try:
        return check_config_name(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _add_models(add: Any) -> None:
    add(
        "--model-repository",
        "--model-store",
        required=True,
        **_repeated("DIR"),
        help="a repository, a model's folder, a .py file or a bucket's URL; may be repeated",
    )
    add_config_name(add)
    add(
        "--model-control-mode",
        choices=("none", "poll", "explicit"),
        type=str.lower,
        default="none",
        help="load all models once (the default), follow the files, or load on request",
    )
    add(
        "--load-model",
        **_repeated("NAME"),
        help="in explicit mode, load this at the start; * is all",
    )
    add("--repository-poll-secs", type=seconds, default=15.0, metavar="S", help="default: 15")
    add("--exit-on-error", **_switch(True), help="exit if a model fails to load (default: true)")
    add("--strict-readiness", **_switch(True), help="ready only if every model is (default: true)")
    add("--exit-timeout-secs", type=seconds, default=30.0, metavar="S", help="default: 30")
    add(
        "--backend-config",
        **_repeated("BACKEND,KEY=VALUE"),
        help="onnxruntime's default-max-batch-size and thread counts",
    )
    add("--backend-directory", metavar="DIR", help="where Python-based backends are")
    add(
        "--cpu-fallback", **_switch(False), help="run KIND_GPU models on the CPU if there is no GPU"
    )
    add(
        "--model-option",
        **_repeated("KEY=VALUE"),
        help="a PB_* parameter, for each model whose config does not set it",
    )
    add("--model-load-thread-count", **_number(1), help="models that load at once (default: all)")
    add("--strict", **_switch(False), help="fail outputs that contradict the model's config")


def _add_endpoints(add: Any) -> None:
    for name, port in (("http", 8000), ("grpc", 8001), ("metrics", 8002)):
        add(f"--allow-{name}", **_switch(True), help="default: true")
        address = "that of HTTP" if name == "metrics" else "127.0.0.1"
        add(f"--{name}-address", metavar="HOST", help=f"default: {address}")
        add(f"--{name}-port", **_number(0, 65535), default=port, help=f"default: {port}")
    for name in ("http", "grpc"):
        add(f"--reuse-{name}-port", **_switch(False), help="share the port with other servers")
        add(
            f"--{name}-header-forward-pattern",
            metavar="REGEX",
            help="headers that become request parameters",
        )
    add("--listen", metavar="PATH", help="a socket for pb_runtime.connect() in other processes")
    add("--id", default="triton", help="the server's name in its metadata")
    add(
        "--metrics-config",
        **_repeated("KEY=VALUE"),
        help="counter_latencies, summary_latencies, summary_quantiles or histogram_latencies",
    )
    add("--allow-cpu-metrics", **_switch(True), help="default: true")
    add("--allow-gpu-metrics", **_switch(True), help="they need nvidia-ml-py (default: true)")
    add(
        "--metrics-interval-ms",
        **_number(0),
        default=2000,
        help="of CPU and GPU metrics (default: 2000)",
    )
    add(
        "--grpc-infer-response-compression-level",
        choices=COMPRESSION_LEVELS,
        type=str.lower,
        default="none",
    )
    for name in KEEPALIVE_TIMES:
        add(f"--{name}", **_number(0, 2**31 - 1), help="milliseconds")
    add("--grpc-keepalive-permit-without-calls", **_switch(False))
    add("--grpc-http2-max-ping-strikes", **_number(0, 2**31 - 1), default=2, help="default: 2")
    add(
        "--grpc-http2-max-pings-without-data",
        **_number(0, 2**31 - 1),
        help="no effect: gRPC applies it only to clients",
    )


def _add_security(add: Any) -> None:
    add(
        "--allow-client-shm",
        **_switch(None),
        help="let clients register shared memory (default: only on loopback)",
    )
    add(
        "--allow-profiling",
        **_switch(None),
        help="let clients sample the models' stacks (default: only on loopback)",
    )
    add("--listen-user", **_repeated("USER"), help="another user who may connect to --listen")
    for name in ("--http-restricted-api", "--grpc-restricted-protocol"):
        add(name, **_repeated("APIS:KEY=VALUE"), help="require a header for these APIs")
    add(
        "--http-server-cert", metavar="PEM", help="serve HTTP over TLS, with this certificate chain"
    )
    add("--http-server-key", metavar="PEM")
    add("--grpc-use-ssl", **_switch(False), help="serve gRPC over TLS")
    add("--grpc-use-ssl-mutual", **_switch(False), help="and require clients' certificates")
    add("--grpc-server-cert", metavar="PEM")
    add("--grpc-server-key", metavar="PEM")
    add("--grpc-root-cert", metavar="PEM", help="what signs clients' certificates")


def _add_limits(add: Any) -> None:
    add("--arena-limit", **_number(1 << 20), help="bytes of shared memory (default: half of RAM)")
    add("--spin", **_switch(None), help="poll before sleeping (default: unless under a CPU quota)")
    add("--memory-limit", **_number(1 << 20), help="bytes of memory for the models' processes")
    add(
        "--http-max-input-size",
        **_number(1),
        help="bytes of a body or gRPC message (default: 2 GiB)",
    )
    add(
        "--http-max-decoded-size",
        **_number(1),
        help="bytes of JSON, or of a body once decompressed (default: 128 MiB)",
    )
    add("--max-json-depth", **_number(4, 500), help="levels of nesting (default: 100)")
    add(
        "--max-queue-size",
        **_number(1),
        help="requests that may wait for a model whose config sets no limit (default: 100000)",
    )


def _add_logging(add: Any) -> None:
    add("--log-verbose", type=verbosity, nargs="?", const=1, default=0, metavar="N")
    for name in ("info", "warning", "error"):
        add(f"--log-{name}", **_switch(True), help="default: true")
    add("--log-format", choices=("default", "ISO8601", "json"), default="default")
    add("--log-file", default="", metavar="FILE", help="in place of stderr")
    add("--trace-config", **_repeated("[MODE,]KEY=VALUE"), help="tracing, as in tritonserver")
    for key in OLD_TRACE_FLAGS:
        add(f"--trace-{key}", **_repeated("VALUE"), help=argparse.SUPPRESS)


def verbosity(text: str) -> int:
    return min(int(text), 2**32 - 1) if text.isdecimal() else int(boolean(text))
