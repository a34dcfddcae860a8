"""An input or an output of a request that is too long to parse in one step."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from pb_runtime.server import steps
from pb_runtime.server.grpc.schema import service_pb2
from pb_runtime.server.grpc.stretches import Stretch, cut, repacked
from pb_runtime.server.plan import TENSOR_PARAMETERS
from pb_runtime.server.values import LENGTH, pack
from pb_runtime.wire.dtypes import ITEM_SIZE
from pb_runtime.wire.tensor import MAX_RANK

_Contents = service_pb2.InferTensorContents
_WIDTHS = {FieldDescriptor.TYPE_FLOAT: 4, FieldDescriptor.TYPE_DOUBLE: 8}


class LongTensor:
    """Its contents stay in the request's bytes, since parsed they take up to eight times that."""

    def __init__(self, kind: Any) -> None:
        self.entry = kind()  # without contents, and with only what is read of the rest
        self.rank = 0
        self.counts: dict[str, int] = {}  # of the values in each field of the contents
        self._string_bytes = 0
        # Each is a header and what follows it, or None and one long string.
        self._contents: list[tuple[bytes | None, memoryview]] = []

    async def read(self, message: memoryview) -> None:
        """Raises DecodeError."""
        fields = self.entry.DESCRIPTOR.fields_by_number
        for stretch in await cut(message):
            name = fields[stretch.number].name if stretch.number in fields else ""
            if name == "contents":
                for inner in await cut(stretch.content):
                    await self._add_contents(inner)
            elif name == "shape":
                for header, content in repacked(stretch, 0):
                    await self._merge(header + content)
            elif name or not stretch.number:
                await self._merge(bytes(stretch.fields))

    def nbytes(self, dtype: str, field: str) -> int:
        size = self.counts.get(field, 0) * ITEM_SIZE.get(dtype, LENGTH.size)
        return size + self._string_bytes if dtype == "BYTES" else size

    def pieces(self, dtype: str, field: str) -> Iterator[bytes]:
        """The tensor's bytes. A value that is out of range is refused only now."""
        for header, content in self._contents:
            if header is not None:
                values = getattr(_Contents.FromString(header + content), field)
                yield pack(self.entry.name, dtype, values[:])
            elif dtype == "BYTES":
                yield LENGTH.pack(len(content))
                for at in range(0, len(content), steps.PIECE):
                    yield bytes(content[at : at + steps.PIECE])

    async def _merge(self, fields: bytes) -> None:
        await steps.pause()
        piece = self.entry.FromString(fields)
        piece.DiscardUnknownFields()
        for key in set(piece.parameters) - TENSOR_PARAMETERS:
            del piece.parameters[key]
        if hasattr(piece, "shape"):
            self.rank += len(piece.shape)
            del piece.shape[MAX_RANK + 1 - len(self.entry.shape) :]
            if contents := piece.contents.SerializeToString():
                await self._add_values(b"", memoryview(contents))
            piece.ClearField("contents")
        self.entry.MergeFrom(piece)

    async def _add_contents(self, stretch: Stretch) -> None:
        field = _Contents.DESCRIPTOR.fields_by_number.get(stretch.number)
        if not stretch.number:
            await self._add_values(b"", stretch.fields)
        elif field and field.type == FieldDescriptor.TYPE_BYTES:
            self.counts[field.name] = self.counts.get(field.name, 0) + 1
            self._string_bytes += len(stretch.content)
            self._contents.append((None, stretch.content))
        elif field:
            for header, content in repacked(stretch, _WIDTHS.get(field.type, 0)):
                await self._add_values(header, content)

    async def _add_values(self, header: bytes, content: memoryview) -> None:
        await steps.pause()
        piece = _Contents.FromString(header + content)
        for field, values in piece.ListFields():
            self.counts[field.name] = self.counts.get(field.name, 0) + len(values)
        self._string_bytes += sum(map(len, piece.bytes_contents[:]))
        self._contents.append((header, content))
