"""Tables of a flatbuffer, read in place. The `flatbuffers` package checks no offset, and this checks every one."""

import struct
from pathlib import Path
from typing import IO, Any

import numpy as np

from portamento.formats import limits
from portamento.formats.storage import Span
from portamento.tensors import Array


class Flatbuffer:
    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file, self.path = file, path
        self.nbytes = path.stat().st_size
        self._values = self._bytes_read = 0

    def span(self, offset: int, nbytes: int) -> Span:
        if offset < 0:
            raise ValueError("an offset points before the start")
        if offset + nbytes > self.nbytes:
            raise EOFError
        return Span(self.path, offset, nbytes)

    def read(self, offset: int, nbytes: int) -> bytes:
        self.span(offset, nbytes)
        # Tables may share what they point to, so a small file can describe a great deal.
        self._bytes_read += nbytes
        limits.check(self.path, "the size of its structure", self._bytes_read, limits.HEADER_BYTES + self.nbytes)
        self._file.seek(offset)
        return self._file.read(nbytes)

    def number(self, offset: int, code: str) -> Any:
        return struct.unpack(f"<{code}", self.read(offset, struct.calcsize(code)))[0]

    def table(self, pointer: int) -> "Table":
        self._values += 1
        limits.check(self.path, "the number of values", self._values, limits.VALUES)
        return Table(self, pointer + self.number(pointer, "I"))


class Table:
    """A field is asked for by its number."""

    def __init__(self, file: Flatbuffer, start: int) -> None:
        self._file, self._start = file, start
        index = start - file.number(start, "i")
        fields = max(file.number(index, "H") - 4, 0) // 2
        self._offsets = struct.unpack(f"<{fields}H", file.read(index + 4, 2 * fields))

    def _place(self, field: int) -> int | None:
        offset = self._offsets[field] if field < len(self._offsets) else 0
        return self._start + offset if offset else None

    def number(self, field: int, code: str) -> int:
        place = self._place(field)
        return 0 if place is None else int(self._file.number(place, code))

    def table(self, field: int) -> "Table | None":
        place = self._place(field)
        return None if place is None else self._file.table(place)

    def span(self, field: int, itemsize: int = 1) -> Span:
        """A vector's items. One that is absent is empty."""
        place = self._place(field)
        if place is None:
            return self._file.span(0, 0)
        vector = place + self._file.number(place, "I")
        return self._file.span(vector + 4, itemsize * self._file.number(vector, "I"))

    def array(self, field: int, dtype: str) -> Array:
        span = self.span(field, np.dtype(dtype).itemsize)
        return np.frombuffer(self._file.read(span.offset, span.nbytes), dtype)

    def integers(self, field: int) -> list[int]:
        return list(self.array(field, "<i4").tolist())

    def text(self, field: int) -> str:
        return self.array(field, "u1").tobytes().decode(errors="replace")

    def tables(self, field: int) -> list["Table"]:
        span = self.span(field, 4)
        return [self._file.table(pointer) for pointer in range(span.offset, span.offset + span.nbytes, 4)]
