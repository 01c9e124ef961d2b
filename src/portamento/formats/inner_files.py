"""Files that lie inside another, and are read and written where they lie."""

import io
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

_GZIP = 16 + zlib.MAX_WBITS
_BETWEEN_RESUME_POINTS = 4 * 2**20  # of inflated bytes. Each point keeps about 40 KiB of zlib's state.
_READ_BYTES, _INFLATE_BYTES = 2**16, 2**18


class _Seekable(io.RawIOBase):
    def __init__(self, size: int) -> None:
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("a seek to before the file's start")
        self._position = position
        return position

    def _wanted(self, buffer: Any) -> memoryview:
        return memoryview(buffer).cast("B")[: max(self._size - self._position, 0)]


class InnerFile(_Seekable):
    """`size` bytes of an open file from `offset`, as a file of their own. Closing it closes that file."""

    def __init__(self, outer: IO[bytes], offset: int, size: int) -> None:
        super().__init__(size)
        self._outer = outer
        self._offset = offset

    def writable(self) -> bool:
        return self._outer.writable()

    def readinto(self, buffer: Any) -> int:
        self._outer.seek(self._offset + self._position)
        count: int = self._outer.readinto(self._wanted(buffer))  # type: ignore[attr-defined]
        self._position += count
        return count

    def write(self, data: Any) -> int:
        self._outer.seek(self._offset + self._position)
        count = self._outer.write(data)
        self._position += count
        self._size = max(self._size, self._position)
        return count

    def close(self) -> None:
        self._outer.close()
        super().close()


@dataclass(frozen=True)
class _ResumePoint:
    inflated: int
    compressed: int
    state: Any
    """zlib's, after so many bytes of each."""


def _inflate(file: IO[bytes], start: _ResumePoint) -> Iterator[tuple[bytes, _ResumePoint]]:
    """Pieces, each with the point after it, whose state has to be copied to last."""
    file.seek(start.compressed)
    state, inflated, pending = start.state.copy(), start.inflated, b""
    while True:
        pending = pending or file.read(_READ_BYTES)
        if state.eof:
            if not pending.strip(b"\0"):
                return
            state = zlib.decompressobj(_GZIP)  # pigz and bgzip write one stream after another
        piece = state.decompress(pending, _INFLATE_BYTES)
        if not pending and not piece and not state.eof:
            raise EOFError
        pending = state.unused_data if state.eof else state.unconsumed_tail
        inflated += len(piece)
        yield piece, _ResumePoint(inflated, file.tell() - len(pending), state)


class GzipIndex:
    """Lets a gzipped file be read from anywhere. Making it inflates the file once, and checks its CRC."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._points = [_ResumePoint(0, 0, zlib.decompressobj(_GZIP))]
        self.size = 0
        with path.open("rb") as file:
            for _, point in _inflate(file, self._points[0]):
                self.size = point.inflated
                if point.inflated - self._points[-1].inflated >= _BETWEEN_RESUME_POINTS and not point.state.eof:
                    self._points.append(_ResumePoint(point.inflated, point.compressed, point.state.copy()))

    def point_before(self, position: int) -> _ResumePoint:
        return self._points[bisect_right(self._points, position, key=lambda point: point.inflated) - 1]


class InflatedFile(_Seekable):
    def __init__(self, index: GzipIndex) -> None:
        super().__init__(index.size)
        self._index = index
        self._file = index.path.open("rb")
        self._pieces: Iterator[tuple[bytes, _ResumePoint]] | None = None
        self._piece = b""
        self._piece_end = 0

    def readinto(self, buffer: Any) -> int:
        wanted = self._wanted(buffer)
        done = 0
        while done < len(wanted):
            part = self._from_here()[: len(wanted) - done]
            wanted[done : done + len(part)] = part
            done += len(part)
            self._position += len(part)
        return done

    def _from_here(self) -> memoryview:
        nearest = self._index.point_before(self._position)
        behind = self._position < self._piece_end - len(self._piece)
        if self._pieces is None or behind or nearest.inflated > self._piece_end:
            self._pieces = _inflate(self._file, nearest)
            self._piece_end = nearest.inflated
        while self._piece_end <= self._position:
            self._piece, point = next(self._pieces)
            self._piece_end = point.inflated
        return memoryview(self._piece)[self._position - self._piece_end :]

    def close(self) -> None:
        self._file.close()
        super().close()
