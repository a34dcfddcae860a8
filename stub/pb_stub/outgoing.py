"""A model's tensors, on their way into the arena.

    the tensor is                         it goes
    untouched since it arrived            by handle
    a read-only view of the arena         by handle
    `pb_utils.empty`, in a blocking call  by handle, as the caller's own array
    a writable view of the arena          by handle if the model let go of it, else copied
    a caller's `empty`                    copied, if it could be read after that caller's answer
    less than half of an arena array      copied, or a kept slice would pin the whole block
    on the heap                           copied

The same holds on a GPU, where nothing is sent until the device has finished its work.

Packing has two steps so that, between them, the stub can drop its own references
to the model's objects and see which arrays the model has kept.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from pb_runtime.arena.block import Array, Block
from pb_runtime.gpu import driver
from pb_runtime.gpu.errors import DeviceError
from pb_runtime.wire import device
from pb_runtime.wire import tensor as wire
from pb_runtime.wire.device_array import Span, transfer
from pb_runtime.wire.structs import CALLERS_OWN
from pb_runtime.wire.tables import ON_CPU
from pb_stub.device_faults import leave_if_broken
from pb_stub.link import Link
from triton_python_backend_utils import Tensor
from triton_python_backend_utils._device_tensor import DeviceTensor

# Tensors that may need a block, each with its values or with the lease that decides it.
Unplaced = list[tuple[wire.WireTensor, Any]]


def never_shared(tensor: wire.WireTensor) -> bool:
    """A stub records no loans: the host knows who else holds a block."""
    return False


def own_if_lent(tensor: wire.WireTensor) -> int:
    return CALLERS_OWN if tensor.shared == CALLERS_OWN else 0


def stage(
    link: Link,
    tensors: list[Tensor],
    unplaced: Unplaced,
    lent: set[int] | None,
    holds_answers: Callable[[], bool] | None,
) -> list[wire.WireTensor]:
    """A BLS call's inputs. If the model waits for its end, `lent` gets the handles of its own.

    `holds_answers` tells whether that wait also keeps the model from answering its callers.
    """
    staged = []
    for tensor in tensors:
        ready = None
        if (array := tensor._array) is not None:
            ready = wire.small(tensor._name, array)
            if ready is None and lent is not None:
                ready = _lend(link, tensor._name, array, lent)
        if ready is None:
            ready = stage_other(link, tensor, unplaced)
            # A caller may change its array once it is answered, so no call may outlast that.
            if callers_block(ready) and not (holds_answers and holds_answers()):
                copy_later(ready, unplaced)
        staged.append(ready)
    return staged


def _lend(link: Link, name: str, array: Array, lent: set[int]) -> wire.WireTensor | None:
    found = wire.in_place(name, array)
    if found is None or not found[1].is_lendable or not _is_ours(link, found[1].block):
        return None
    staged, lease = found
    staged.shared = CALLERS_OWN
    lent.add(lease.block.handle)
    return staged


def stage_other(link: Link, tensor: Tensor, unplaced: Unplaced) -> wire.WireTensor:
    """For a tensor that is not just a small array."""
    received = (tensor._origin or tensor)._wire if type(tensor) is DeviceTensor else tensor._wire
    if received is not None and _is_ours(link, received.data):
        received.shared = isinstance(received.data, Block)
        return received.alias(tensor._name)
    if type(tensor) is DeviceTensor:
        return _stage_device(link, tensor._name, tensor._memory(), unplaced)
    array = tensor.as_numpy() if tensor._strings is None else tensor._strings
    found = wire.in_place(tensor._name, array)
    if found is not None and _is_ours(link, found[0].data) and 2 * array.nbytes >= found[1].nbytes:
        staged, lease = found
        if lease.flags.writeable:
            unplaced.append((staged, weakref.ref(lease)))
        return staged
    staged, values = wire.prepare(tensor._name, array)
    if values is not None:
        unplaced.append((staged, values))
    return staged


def _stage_device(link: Link, name: str, span: Span, unplaced: Unplaced) -> wire.WireTensor:
    found = device.in_place(name, span)
    if (
        found is not None
        and _is_ours(link, found[0].data)
        and 2 * span.nbytes >= found[1].block.size
    ):
        staged, lease = found
        if lease.writable:
            unplaced.append((staged, weakref.ref(lease)))
        return staged
    staged = device.prepare(name, span)
    unplaced.append((staged, span))
    return staged


def callers_block(tensor: wire.WireTensor) -> Block | None:
    """Its block, if that is an array which some caller made with `empty`."""
    return tensor.data if type(tensor.data) is Block and tensor.data.may_alias else None


def copy_later(tensor: wire.WireTensor, unplaced: Unplaced) -> None:
    """Have `place` copy a tensor that was staged to go by handle."""
    on_cpu = tensor.slab() is None
    unplaced.append((tensor, tensor.to_array(writable=False) if on_cpu else device.span_of(tensor)))


def note_owner(tensor: wire.WireTensor) -> bool:
    """Mark the block of a tensor that has just arrived, if it is a caller's own array."""
    assert isinstance(tensor.data, Block)
    tensor.data.may_alias = tensor.shared == CALLERS_OWN
    return tensor.data.may_alias


def place(link: Link, unplaced: Unplaced) -> None:
    """Copy into the arena what cannot go by handle. Raises the host's refusal, or the device's."""
    try:
        copies = _choose_copies(unplaced)
        if copies:
            _copy(link, copies)
    except DeviceError as error:
        leave_if_broken(link, error)
        raise


def _choose_copies(unplaced: Unplaced) -> list[tuple[wire.WireTensor, Array | Span]]:
    copies: list[tuple[wire.WireTensor, Array | Span]] = []
    moved_on = set()
    while unplaced:
        tensor, source = unplaced.pop()
        if not isinstance(source, weakref.ref):
            copies.append((tensor, source))
        elif (slab := tensor.slab()) is None:
            if source() is not None:
                copies.append((tensor, tensor.to_array()))
        elif source() is not None:
            copies.append((tensor, device.span_of(tensor)))
        else:
            moved_on.add(slab.device)
    for ordinal in moved_on:
        driver.current().synchronize(ordinal)
    return copies


def _copy(link: Link, copies: list[tuple[wire.WireTensor, Array | Span]]) -> None:
    memories = [device.memory_of(v) if isinstance(v, Span) else ON_CPU for _, v in copies]
    blocks = link.allocate([tensor.nbytes for tensor, _ in copies], memories)
    transfers = []
    for (tensor, values), block in zip(copies, blocks, strict=True):
        if isinstance(values, Span):
            transfers.append((values, device.address_of(block)))
            tensor.data, tensor.start = block, 0
        else:
            wire.fill(tensor, block, values)
    if transfers:
        transfer(transfers)


def _is_ours(link: Link, data: bytes | Block) -> bool:
    """A forked child inherits blocks that are on loan to its parent."""
    return isinstance(data, bytes) or data.returns is link.releases
