"""The shared memory that clients have registered.

A request holds a reference to each region that it uses, and a region closes when
its last reference goes. So unregistering only forgets a name, and is always safe.
Every range is checked here, before a region of any kind sees it.
"""

from __future__ import annotations

import resource
from collections.abc import Callable
from typing import Any, Protocol

from pb_runtime.arena.source import BlockSource
from pb_runtime.errors import Code, InferenceError
from pb_runtime.server.plan import Input, Place
from pb_runtime.server.refusals import invalid
from pb_runtime.wire.tensor import WireTensor

_MOST_LISTED = 20


class Region(Protocol):
    """Offsets count from the start of what was registered."""

    kind: str  # "system" or "cuda"
    byte_size: int

    def status(self) -> dict[str, Any]:
        """Its fields in a status response, apart from the name."""

    def read(self, arena: BlockSource, spec: Input, offset: int) -> WireTensor:
        """A tensor of its own, which the client can no longer change."""

    def write(self, tensor: WireTensor, offset: int) -> None: ...


class Regions:
    """One namespace for every kind, and for every client."""

    def __init__(self, refusal: str, secret: bool = False) -> None:
        """Where registering needs a key, names are `secret`: whoever knows one can use it."""
        self._refusal = refusal
        self._secret = secret
        self._regions: dict[str, Region] = {}

    def register(self, name: str, open_region: Callable[[], Region]) -> None:
        self._require_allowed()
        if not name:
            raise invalid("a shared memory region needs a name")
        if name in self._regions:
            message = f"shared memory region '{name}' already in manager; unregister it first"
            raise InferenceError(message, Code.ALREADY_EXISTS)
        # Each one holds a descriptor, and connections and stubs need theirs.
        if len(self._regions) >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
            raise InferenceError(
                f"{len(self._regions)} shared memory regions are registered, which is half of the"
                " server's limit on open files; unregister some, or raise `ulimit -n`",
                Code.UNAVAILABLE,
            )
        self._regions[name] = open_region()

    def unregister(self, kind: str, name: str) -> None:
        """Without a name, every region of that kind. Clients do this to start clean."""
        for each in [name] if name else list(self._regions):
            if each in self._regions and self._regions[each].kind == kind:
                del self._regions[each]

    def status(self, kind: str, name: str) -> list[dict[str, Any]]:
        found = [
            {"name": each, **region.status()}
            for each, region in sorted(self._regions.items())
            if region.kind == kind and name in ("", each)
        ]
        if name and not found:
            raise self._unknown(f"Unable to find {kind} shared memory region: '{name}'")
        return found

    def find(self, place: Place, tensor: str) -> Region:
        """The region that holds all of `place`."""
        region = self._regions.get(place.region)
        if region is None:
            self._require_allowed()
            raise self._unknown(f"Unable to find shared memory region: '{place.region}'")
        if place.offset + place.nbytes > region.byte_size:
            what = "offset" if place.offset >= region.byte_size else "offset + byte size"
            raise invalid(
                f"Invalid {what} for shared memory region: '{place.region}'. It has"
                f" {region.byte_size} bytes, and '{tensor}' takes {place.nbytes}"
                f" from offset {place.offset}"
            )
        return region

    def _require_allowed(self) -> None:
        if self._refusal:
            raise invalid(f"Client shared memory is disabled: {self._refusal}")

    def _unknown(self, phrase: str) -> InferenceError:
        names = sorted(self._regions)
        more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
        listed = "restricted" if self._secret else f"{names[:_MOST_LISTED]}{more}"
        return InferenceError(
            f"{phrase}. The registered regions are {listed}. Note that an"
            " unregister without a name removes every client's regions, as does a restart",
            Code.NOT_FOUND,
        )
