"""From the command line to a server's settings.

A flag that protects something either takes effect, or keeps the server from starting.
"""

from __future__ import annotations

import ipaddress
import os
import re
import socket
from argparse import Namespace
from pathlib import Path
from typing import Any

from pb_runtime.cli.serve import tls
from pb_runtime.cli.serve.flags import COMPRESSION_LEVELS, IGNORED, KEEPALIVE_TIMES
from pb_runtime.cli.serve.metric_flags import metric_settings
from pb_runtime.cli.serve.patterns import header_pattern
from pb_runtime.cli.serve.trace_flags import trace_settings
from pb_runtime.cli.usage import UsageError
from pb_runtime.errors import InferenceError
from pb_runtime.options import Options, check_model_options
from pb_runtime.repository.buckets.urls import parse_url
from pb_runtime.repository.discovery import absolute, is_url
from pb_runtime.server.logs import Logs
from pb_runtime.server.ports import Address
from pb_runtime.server.process import Launch
from pb_runtime.server.refusals import log
from pb_runtime.server.settings import APIS, Access, KeepaliveSettings, Settings

_LOOPBACK = "127.0.0.1"
_ONNX_SETTINGS = ("default-max-batch-size", "intra_op_thread_count", "inter_op_thread_count")


def open_logs(flags: Namespace) -> Logs:
    settings = {key: getattr(flags, key) for key in ("log_info", "log_warning", "log_error")}
    settings |= {"log_verbose_level": flags.log_verbose, "log_format": flags.log_format}
    try:
        return Logs(flags.log_file, settings)
    except OSError as error:
        raise UsageError(f"--log-file: cannot open {flags.log_file}: {error.strerror}") from None


def from_flags(flags: Namespace) -> Launch:
    _warn_of_ignored(flags)
    http_host = flags.http_address or _LOOPBACK
    http = _address(flags, "http", http_host)
    grpc = _address(flags, "grpc", flags.grpc_address or _LOOPBACK)
    if not (http or grpc or flags.listen):
        raise UsageError("--allow-http and --allow-grpc are both false, so nothing can be served")
    if flags.listen_user and not flags.listen:
        raise UsageError("--listen-user needs --listen")
    polls = flags.model_control_mode == "poll" and flags.repository_poll_secs
    return Launch(
        roots=list(dict.fromkeys(map(_root, flags.model_repository))),
        models=_models(flags),
        poll_seconds=flags.repository_poll_secs if polls else None,
        arena_limit=flags.arena_limit,
        options=_options(flags),
        settings=_settings(flags, [address for address in (http, grpc) if address]),
        http=http,
        grpc=grpc,
        metrics=_address(flags, "metrics", flags.metrics_address or http_host),
        listen=absolute(flags.listen) if flags.listen else None,
        listen_users=flags.listen_user,
        http_tls=tls.for_http(flags),
        grpc_tls=tls.for_grpc(flags),
        metric_settings=metric_settings(flags),
        trace_settings=trace_settings(flags),
        exit_on_error=flags.exit_on_error,
        exit_seconds=flags.exit_timeout_secs,
    )


def _value(flags: Namespace, name: str) -> Any:
    return getattr(flags, name.replace("-", "_"), None)


def _warn_of_ignored(flags: Namespace) -> None:
    for name in (*IGNORED, "disable-auto-complete-config"):
        if _value(flags, name):
            log.warning("--%s is not supported, and is ignored", name)


def _root(text: str) -> Path | str:
    try:
        return str(parse_url(text)) if is_url(text) else absolute(text)
    except InferenceError as error:
        raise UsageError(f"--model-repository: {error.message}") from None


def _models(flags: Namespace) -> list[str] | None:
    names: list[str] = flags.load_model
    if flags.model_control_mode != "explicit":
        if names:
            raise UsageError("--load-model needs --model-control-mode=explicit")
        return None
    if "*" in names and len(names) > 1:
        raise UsageError("--load-model=* loads every model, so it must be the only --load-model")
    return None if "*" in names else names


def _options(flags: Namespace) -> Options:
    backends = flags.backend_directory
    return Options(
        cpu_fallback=flags.cpu_fallback,
        spin=flags.spin,
        strict=flags.strict,
        model_config_name=flags.model_config_name,
        logs_output=True,
        memory_limit=flags.memory_limit,
        loads_at_once=flags.model_load_thread_count,
        model_options=_model_options(flags.model_option),
        queue_limit=flags.max_queue_size or Options.queue_limit,
        backend_directory=Path(os.path.abspath(backends)) if backends else None,
        backend_parameters={"onnxruntime": _onnx_parameters(flags.backend_config)},
    )


def _model_options(settings: list[str]) -> dict[str, str]:
    if any("=" not in setting for setting in settings):
        raise UsageError("--model-option takes KEY=VALUE")
    try:
        return check_model_options(dict(setting.split("=", 1) for setting in settings))
    except ValueError as error:
        raise UsageError(f"--model-option: {error}") from None


def _onnx_parameters(settings: list[str]) -> dict[str, str]:
    """No other backend has a use for a setting: Triton shows none to a model.py either."""
    general: dict[str, str] = {}
    own: dict[str, str] = {}
    for setting in settings:
        name, equals, value = setting.partition("=")  # the value may be a secret, so is not shown
        backend, _, key = name.rpartition(",")
        if not (key and equals):
            raise UsageError("--backend-config takes [BACKEND,]KEY=VALUE")
        if backend not in ("", "onnxruntime") or key not in _ONNX_SETTINGS:
            hint = "; the arena grows as needed, up to --arena-limit" if "byte-size" in key else ""
            log.warning("--backend-config=%s is not supported, and is ignored%s", name, hint)
        elif not value.isdecimal():
            raise UsageError(f"--backend-config={name} must be a whole number, 0 or more")
        else:
            (own if backend else general)[key] = value
    return general | own


def _address(flags: Namespace, name: str, host: str) -> Address | None:
    if not _value(flags, f"allow-{name}"):
        return None
    reuse = bool(_value(flags, f"reuse-{name}-port"))
    return Address(host.strip("[]"), _value(flags, f"{name}-port"), reuse, name == "grpc")


def _settings(flags: Namespace, addresses: list[Address]) -> Settings:
    no_model_control = (
        "explicit model load / unload is not allowed if polling is enabled, or if models are"
        " loaded once; start the server with --model-control-mode=explicit"
    )
    limits = {
        "max_input_size": flags.http_max_input_size,
        "max_decoded_size": flags.http_max_decoded_size,
        "max_json_depth": flags.max_json_depth,
    }
    return Settings(
        name=flags.id,
        no_shared_memory=_unless_allowed(flags, "allow-client-shm", addresses),
        no_profiling=_unless_allowed(flags, "allow-profiling", addresses),
        no_model_control="" if flags.model_control_mode == "explicit" else no_model_control,
        strict_readiness=flags.strict_readiness,
        gpu_metrics=flags.allow_gpu_metrics,
        http=_access(flags, "http-header-forward-pattern", "http-restricted-api"),
        grpc=_access(flags, "grpc-header-forward-pattern", "grpc-restricted-protocol"),
        keepalive=_keepalive(flags),
        grpc_compression_level=COMPRESSION_LEVELS[flags.grpc_infer_response_compression_level],
        **{key: value for key, value in limits.items() if value is not None},
    )


def _unless_allowed(flags: Namespace, name: str, addresses: list[Address]) -> str:
    """Why a feature that is on by default only on loopback is off, or ""."""
    if (is_allowed := _value(flags, name)) is False:
        return f"the server was started with --{name}=false"
    if is_allowed is None and not all(map(_is_loopback, addresses)):
        return f"a server that listens beyond loopback needs --{name}=true"
    return ""


def _is_loopback(address: Address) -> bool:
    try:
        found = socket.getaddrinfo(address.host, None)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot listen on {address.host!r}: {error}") from None
    return all(ipaddress.ip_address(where[0]).is_loopback for *_, where in found)


def _access(flags: Namespace, forward_flag: str, restrict_flag: str) -> Access:
    restricted: dict[str, tuple[str, str]] = {}
    for text in _value(flags, restrict_flag):
        found = re.fullmatch(r"([^:]+):([\w.-]+)=(.+)", text, re.ASCII)
        if found is None:
            raise UsageError(f"--{restrict_flag} takes API[,API...]:KEY=VALUE")
        for api in found[1].split(","):
            if api not in APIS:
                raise UsageError(f"--{restrict_flag}: {api!r} is not one of {', '.join(APIS)}")
            if api in restricted:
                raise UsageError(f"--{restrict_flag}: {api!r} is restricted twice")
            restricted[api] = (found[2], found[3])
    pattern = _value(flags, forward_flag)
    try:
        return Access(header_pattern(pattern) if pattern else None, restricted)
    except re.error as error:
        raise UsageError(f"--{forward_flag} is not a regular expression: {error}") from None


def _keepalive(flags: Namespace) -> KeepaliveSettings:
    times = {field: _value(flags, name) for name, field in KEEPALIVE_TIMES.items()}
    return KeepaliveSettings(
        permit_without_calls=flags.grpc_keepalive_permit_without_calls,
        ping_strikes=flags.grpc_http2_max_ping_strikes,
        **{field: ms / 1000 for field, ms in times.items() if ms is not None},
    )
