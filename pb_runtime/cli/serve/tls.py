"""From the flags that name certificates to the ports' TLS settings."""

from __future__ import annotations

import ssl
from argparse import Namespace

from pb_runtime.cli.usage import UsageError
from pb_runtime.server.refusals import log


def for_http(flags: Namespace) -> ssl.SSLContext | None:
    certificate, key = flags.http_server_cert, flags.http_server_key
    if certificate is None and key is None:
        return None
    if not (certificate and key):
        raise UsageError("HTTP over TLS needs both --http-server-cert and --http-server-key")
    return _context("http", certificate, key, "http/1.1")


def for_grpc(flags: Namespace) -> ssl.SSLContext | None:
    certificate, key, root = flags.grpc_server_cert, flags.grpc_server_key, flags.grpc_root_cert
    if not (flags.grpc_use_ssl or flags.grpc_use_ssl_mutual):
        if certificate or key or root:
            log.warning("gRPC is not encrypted: its certificates are unused without --grpc-use-ssl")
        return None
    needed = {"root-cert": root} if flags.grpc_use_ssl_mutual else {}
    for name, path in (needed | {"server-cert": certificate, "server-key": key}).items():
        if not path:
            raise UsageError(f"gRPC over TLS needs --grpc-{name}")
    context = _context("grpc", certificate, key, "h2")
    if flags.grpc_use_ssl_mutual:
        context.verify_mode = ssl.CERT_REQUIRED
        try:
            context.load_verify_locations(root)
        except OSError as error:
            problem = f"--grpc-root-cert={root} must hold PEM certificates: {error.strerror}"
            raise UsageError(problem) from None
    return context


def _context(face: str, certificate: str, key: str, protocol: str) -> ssl.SSLContext:
    # Not `create_default_context`, which from Python 3.13 on refuses many home-made certificates.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols([protocol])
    try:
        context.load_cert_chain(certificate, key, password="")  # or it would ask at the terminal
    except OSError as error:
        raise UsageError(
            f"--{face}-server-cert={certificate} and --{face}-server-key={key} must be a PEM"
            f" certificate and its unencrypted key: {error.strerror}"
        ) from None
    return context
