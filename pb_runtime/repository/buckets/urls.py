"""A bucket's address, in Triton's forms.

A URL that is refused is never shown, since what is wrong with it may be a password or a token.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import TypeGuard

from pb_runtime.errors import Code, InferenceError

_BUCKET_AND_PATH = r"(?P<bucket>[\w.$-]+)(?P<path>/[^?\0]*)?"
_HOST = r"(?:[\w.-]+|\[[0-9a-fA-F:]+\])"
_PORT = r":(?P<port>\d{1,5})"


@dataclass(frozen=True)
class Provider:
    scheme: str
    extra: str
    forms: str
    host_pattern: str  # of what stands between the scheme and the bucket
    mount_variable: str


_PROVIDERS = (
    Provider(
        "s3",
        "s3",
        "s3://BUCKET/PATH or s3://[https://]HOST:PORT/BUCKET/PATH",
        rf"(?:(?P<host>(?:https?://)?{_HOST}{_PORT})/)?",
        "TRITON_AWS_MOUNT_DIRECTORY",
    ),
    Provider("gs", "gcs", "gs://BUCKET/PATH", "(?P<host>)", "TRITON_GCS_MOUNT_DIRECTORY"),
    Provider(
        "as",
        "azure",
        "as://ACCOUNT/CONTAINER/PATH",
        r"(?P<host>[\w.-]+)/",
        "TRITON_AZURE_MOUNT_DIRECTORY",
    ),
)


@dataclass(frozen=True)
class BucketUrl:
    provider: Provider
    host: str  # S3's endpoint, or Azure's account
    bucket: str
    path: tuple[str, ...]

    def __str__(self) -> str:
        parts = filter(None, (self.host, self.bucket, *self.path))
        return f"{self.provider.scheme}://{'/'.join(parts)}"

    def __truediv__(self, below: str) -> BucketUrl:
        return replace(self, path=(*self.path, *_steps(below)))

    @property
    def key(self) -> str:
        return "/".join(self.path)

    @property
    def name(self) -> str:
        return self.path[-1] if self.path else self.bucket

    @property
    def parent(self) -> BucketUrl:
        return replace(self, path=self.path[:-1])


def parse_url(text: str) -> BucketUrl:
    scheme, _, rest = text.partition("://")
    provider = next((each for each in _PROVIDERS if each.scheme == scheme), None)
    if provider is None:
        raise InferenceError(
            f"cannot read models from {scheme}://; give a local path, or a URL that starts with"
            " s3://, gs:// or as://",
            Code.INVALID_ARG,
        )
    found = re.fullmatch(provider.host_pattern + _BUCKET_AND_PATH, rest, re.ASCII)
    if not _is_valid(found) or ".." in rest.split("/"):
        raise InferenceError(
            f"the {scheme}:// URL must have the form {provider.forms}, with no '..', query or"
            " password; credentials go in environment variables",
            Code.INVALID_ARG,
        )
    return BucketUrl(provider, found["host"] or "", found["bucket"], _steps(found["path"] or ""))


def is_endpoint(text: str) -> bool:
    return _is_valid(re.fullmatch(rf"https?://{_HOST}(?:{_PORT})?(?:/[!-~]*)?", text, re.ASCII))


def _is_valid(found: re.Match[str] | None) -> TypeGuard[re.Match[str]]:
    return found is not None and int(found.groupdict().get("port") or 0) < 1 << 16


def _steps(path: str) -> tuple[str, ...]:
    return tuple(step for step in path.split("/") if step not in ("", "."))
