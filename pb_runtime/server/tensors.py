"""Views of arena blocks, for I/O that goes straight in and straight out."""

from __future__ import annotations

from functools import partial

import numpy as np

from pb_runtime.arena.block import Block
from pb_runtime.arena.source import BlockSource
from pb_runtime.server.plan import Input
from pb_runtime.server.steps import copied
from pb_runtime.wire.tensor import WireTensor

_BYTE = np.dtype(np.uint8)


async def reserve(arena: BlockSource, nbytes: int) -> Block:
    """Pages that are not at hand cost about as much as a copy."""
    return arena.take(nbytes) or await copied(nbytes, partial(arena.allocate, nbytes))


def blank(block: Block, spec: Input) -> tuple[WireTensor, memoryview]:
    """A tensor in a new block, and the bytes that the caller must fill, all of them."""
    tensor = WireTensor(spec.name, spec.dtype, spec.shape, spec.nbytes, block)
    return tensor, memoryview(tensor.buffer())


def held(tensor: WireTensor) -> bytes | memoryview:
    """A tensor's bytes, which stay valid for as long as a transport keeps them."""
    if isinstance(tensor.data, bytes):
        return tensor.data
    if tensor.slab() is not None:
        return tensor.buffer()  # a copy, which owns its bytes
    return tensor.data.view(_BYTE, (tensor.nbytes,), tensor.start).data
