"""Listing and reading one bucket through obstore."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from pb_runtime.errors import Code, InferenceError

from .credentials import find_login
from .failures import CHANGED, FetchFailed, NoIdentity, explain
from .urls import BucketUrl

if TYPE_CHECKING:
    from obstore.store import AzureStore, GCSStore, S3Store

# For one request, with its retries. By itself, obstore tries a dead endpoint for three minutes.
_LISTING_SECONDS = 10
_READING_SECONDS = 120
_CONNECT_SECONDS = 5
_RETRIES = 4


class Stamp(NamedTuple):
    """What tells one content of a key from another."""

    size: int
    etag: str
    modified: float  # only where the server gives no ETag


@dataclass(frozen=True, eq=False)
class RemoteFolder:
    """One model's keys at one moment, by their paths in its folder."""

    client: BucketClient
    url: BucketUrl
    files: Mapping[str, Stamp]


class BucketClient:
    def __init__(self, url: BucketUrl) -> None:
        if find_spec("obstore") is None:
            raise InferenceError(
                f"{url} needs obstore: pip install 'pb-runtime[{url.provider.extra}]'",
                Code.UNSUPPORTED,
            )
        if _first_user() != os.getpid():
            raise InferenceError(
                f"cannot read {url} in a fork of a process that has read a bucket; open it only"
                ' after the fork, or start processes with the "spawn" method',
                Code.UNSUPPORTED,
            )
        self._url = url
        self._login = find_login(url)
        self._connect()

    def list(self) -> dict[str, Stamp]:
        """By key. A folder's marker comes without its slash, so it looks like an empty file."""
        try:
            with self._explained(f"cannot list {self._url}"):
                listed = self._lister.list(self._url.key or None).collect()
        except NoIdentity:
            if not self._login.may_be_anonymous:
                raise
            arguments = self._login.arguments | {"skip_signature": True}
            self._login = replace(self._login, arguments=arguments, may_be_anonymous=False)
            self._connect()
            return self.list()
        return {
            each["path"]: Stamp(
                each["size"],
                each["e_tag"] or "",
                0 if each["e_tag"] else each["last_modified"].timestamp(),
            )
            for each in listed
        }

    def read(self, url: BucketUrl, stamp: Stamp, start: int, end: int) -> memoryview:
        """A range of the content that was listed, and of no newer one."""
        options: Any = {"range": (start, end)} | ({"if_match": stamp.etag} if stamp.etag else {})
        with self._explained(f"cannot download {url}"):
            result = self._reader.get(url.key, options=options)
            meta, content = result.meta, memoryview(result.bytes())
        # Not every server heeds If-Match.
        is_newer = stamp.etag and (meta["e_tag"] or stamp.etag).strip('"') != stamp.etag.strip('"')
        if is_newer or meta["size"] != stamp.size or len(content) != end - start:
            raise FetchFailed(f"cannot download {url}: {CHANGED}")
        return content

    def is_file(self, url: BucketUrl) -> bool:
        """Whether an empty key is a file, and not a folder's marker."""
        with self._explained(f"cannot download {url}"), suppress(FileNotFoundError):
            self._reader.head(url.key)
            return True
        return False

    def _connect(self) -> None:
        with self._explained(f"cannot use {self._url}"):
            self._lister = self._store(_LISTING_SECONDS)
            self._reader = self._store(_READING_SECONDS)

    def _store(self, seconds: float) -> S3Store | GCSStore | AzureStore:
        from obstore.store import AzureStore, GCSStore, S3Store

        kinds: dict[str, Any] = {"s3": S3Store, "gs": GCSStore, "as": AzureStore}
        store: S3Store | GCSStore | AzureStore = kinds[self._url.provider.scheme](
            self._url.bucket,
            client_options={
                "allow_http": True,  # only an endpoint that the user names can be plain HTTP
                "connect_timeout": timedelta(seconds=_CONNECT_SECONDS),
                "timeout": timedelta(seconds=seconds),
            },
            retry_config={"max_retries": _RETRIES, "retry_timeout": timedelta(seconds=seconds)},
            **self._login.arguments,
        )
        return store

    @contextmanager
    def _explained(self, doing: str) -> Iterator[None]:
        from obstore.exceptions import BaseError

        try:
            yield
        except BaseException as error:
            # A panic in Rust is no Exception, and its class cannot be imported.
            is_panic = type(error).__name__ == "PanicException"
            if not (is_panic or isinstance(error, (BaseError, OSError, ValueError))):
                raise
            text = str(error)
            for secret in filter(None, self._login.secrets):
                text = text.replace(secret, "***")
            raise explain(doing, text, self._login.origin) from None


@cache
def _first_user() -> int:
    """obstore's threads do not survive a fork, and a child's request would wait for ever."""
    return os.getpid()
