"""The slabs that a stub has been told of, and the end of a stub whose CUDA is broken.

The host reuses a block as soon as it is released, while the model's kernels may
still be running on it. So a release waits for the device, and is retried if that fails.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from pb_runtime.arena.segment import OFFSET_BITS, Segment
from pb_runtime.arena.slab import Slab, exported
from pb_runtime.errors import InferenceError
from pb_runtime.gpu import driver
from pb_runtime.gpu.errors import DeviceError
from pb_runtime.wire import doorbell
from pb_runtime.wire.structs import Doorbell, SlabShm

if TYPE_CHECKING:
    from pb_stub.link import Link

_MOST_TEXT = 8000
_MOST_RETRIES = 100  # for each doorbell; a full one would be followed by another at once


class Slabs:
    def __init__(self, segments: dict[int, Segment], releases: deque[int]) -> None:
        self.known: dict[int, Slab] = {}
        self._segments = segments
        self._releases = releases
        self._withheld: deque[int] = deque()

    def admit(self, slab_id: int, datagram: bytes) -> None:
        size, pci_address, staged, handle = SlabShm.unpack_from(datagram, Doorbell.size)
        # A stub that is a thread of the host cannot open the host's handle, and has no need to.
        backing = self._segments[slab_id] if staged else exported.get(handle)
        slab = Slab(slab_id, size, pci_address, backing, handle)
        self.known[slab_id] = self._segments[slab_id] = slab

    def recall(self, message: bytes | None, slab_id: int, handle: int) -> None:
        self._releases.append(self.known[slab_id].own_handle)

    def settle(self, handles: list[int]) -> list[int]:
        """Those of these releases that are safe to send. Call it under the link's lock."""
        held_up: set[int] = set()
        for slab_id in {handle >> OFFSET_BITS for handle in handles} & self.known.keys():
            try:
                self._finish_with(self.known[slab_id], handles)
            except DeviceError:
                held_up.add(slab_id)
        self._withheld += [handle for handle in handles if handle >> OFFSET_BITS in held_up]
        for _ in range(min(len(self._withheld), _MOST_RETRIES)):
            self._releases.append(self._withheld.popleft())
        return [handle for handle in handles if handle >> OFFSET_BITS not in held_up]

    def _finish_with(self, slab: Slab, handles: list[int]) -> None:
        if slab.mapped and not slab.staging:
            driver.current().synchronize(slab.device)
        if slab.own_handle in handles:
            slab.unmap()
            del self.known[slab.id], self._segments[slab.id]


def leave_if_broken(link: Link, error: InferenceError | None = None) -> None:
    """After a sticky CUDA error only a new process helps, so say why and exit."""
    if link.is_process and (fault := driver.current().fault()):
        arguments = {"fault": fault, "details": "" if error is None else str(error)[-_MOST_TEXT:]}
        link.leave(doorbell.pack_call("device_lost", arguments))
