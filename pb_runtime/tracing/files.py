"""Traces in Triton's own format: a JSON array of small records, joined by their `id`.

Records go to a hidden file as they come, and that gets its name once it is a whole array.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from pb_runtime.errors import InferenceError
from pb_runtime.log import log
from pb_runtime.tracing.trace import Trace
from pb_runtime.wire.tensor import WireTensor

_VALUES_AT_ONCE = 4096  # so that other threads get the GIL in between


class TraceFiles:
    """Everything here runs on the writer's thread."""

    has_spans = False

    def __init__(self, path: Path) -> None:
        self.frequency = 0  # requests in each numbered file; 0 for one file, at the end
        self._path = path
        self._unfinished = path.with_name(f".{path.name}.part")
        self._file: TextIO | None = None
        self._requests = self._numbered = 0
        self._has_failed = False

    def write(self, trace: Trace) -> None:
        try:
            self._add(trace)
        except OSError as error:
            return self._give_up(error)
        self._requests += bool(trace.face)
        if 0 < self.frequency <= self._requests:
            self.finish_numbered()

    def finish_numbered(self) -> None:
        if self._file is not None:
            self._finish(self._file, self._path.with_name(f"{self._path.name}.{self._numbered}"))
            self._numbered += 1

    def close(self) -> None:
        if self.frequency:
            self.finish_numbered()
        elif self._file is not None:
            self._finish(self._file, self._path)

    def _add(self, trace: Trace) -> None:
        if not trace.face:
            header = {"request_id": trace.request_id, "parent_id": trace.parent_number}
            header = {key: value for key, value in header.items() if value}
            self._begin(trace, model_name=trace.model, model_version=trace.version, **header)
            self._end("")
        for name, ns in trace.times if trace.has_times else ():
            self._begin(trace, timestamps=[{"name": name, "ns": ns}])
            self._end("")
        for activity, tensor in trace.tensors:
            file = self._begin(trace, activity=activity)
            layout = {"name": tensor.name, "shape": ",".join(map(str, tensor.shape))}
            file.write(f',"tensor":{_text(layout | {"dtype": tensor.dtype})[:-1]},"data":"')
            file.writelines(_data_of(tensor))
            self._end('"}')

    def _begin(self, trace: Trace, **record: Any) -> TextIO:
        """Write a record but for its closing brace."""
        separator = "," if self._file else "["
        self._file = self._file or self._unfinished.open("w", encoding="ascii")
        self._file.write(separator + _text({"id": trace.number, **record})[:-1])
        return self._file

    def _end(self, rest: str) -> None:
        assert self._file is not None
        self._file.write(rest + "}")

    def _finish(self, file: TextIO, path: Path) -> None:
        try:
            file.write("]")
            file.close()
            self._unfinished.replace(path)
        except OSError as error:
            return self._give_up(error)
        self._file, self._requests, self._has_failed = None, 0, False

    def _give_up(self, error: OSError) -> None:
        """On the traces that this file has so far. The next one starts anew."""
        if not self._has_failed:
            log.error("traces cannot be written to %s: %s", self._path, error)
        file, self._file, self._requests, self._has_failed = self._file, None, 0, True
        with suppress(OSError):
            self._unfinished.unlink()
            if file is not None:
                file.close()


def _text(record: dict[str, Any]) -> str:
    return json.dumps(record, separators=(",", ":"))


def _data_of(tensor: WireTensor) -> Iterator[str]:
    """The inside of a JSON string. As in Triton, that of a 16-bit float is empty."""
    if tensor.dtype in ("FP16", "BF16"):
        return
    try:
        values = tensor.to_array(writable=False).reshape(-1)
    except InferenceError:  # its strings are malformed, or its GPU has failed
        return
    for start in range(0, math.prod(tensor.shape), _VALUES_AT_ONCE):
        some = values[start : start + _VALUES_AT_ONCE]
        if tensor.dtype == "BYTES":
            texts = [f'"{value.decode(errors="backslashreplace")}"' for value in some]
        else:
            numbers = some.view("u1") if tensor.dtype == "BOOL" else some
            texts = [str(number).removesuffix(".0") for number in numbers]
        yield "," * bool(start) + json.dumps(",".join(texts))[1:-1]
