"""What a look at a file's framing finds: the recordings that were joined into it, or a fault."""

from dataclasses import dataclass
from typing import BinaryIO

_ID3V1_BYTES = 128
_ID3V2_HEADER_BYTES = 10
_MOST_STRAY_BYTES, _MOST_ZEROS = 1024, 2**20


@dataclass(frozen=True)
class ByteRange:
    """A stretch of bytes that can be decoded as a file of its own."""

    start: int
    end: int


class Unsound(Exception):
    """Why a file can't be read whole, in words that follow its name."""


def cut_short() -> Unsound:
    return Unsound("is cut short: it ends in the middle of its data")


def damaged_at(offset: int) -> Unsound:
    return Unsound(f"is damaged at byte {offset:,}")


def peek(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


def between(starts: list[int], end: int) -> list[ByteRange]:
    return [ByteRange(*bounds) for bounds in zip(starts, [*starts[1:], end], strict=True)]


def tag_bytes(file: BinaryIO, offset: int) -> int:
    """The size of the ID3 or APE tag at this place, or 0. Taggers add these to files of any kind."""
    head = peek(file, offset, 24)
    if head.startswith(b"ID3") and len(head) >= _ID3V2_HEADER_BYTES:
        body = sum((byte & 0x7F) << shift for byte, shift in zip(head[6:10], (21, 14, 7, 0), strict=True))
        has_footer = bool(head[5] & 0x10)
        return body + _ID3V2_HEADER_BYTES * (2 if has_footer else 1)
    if head.startswith(b"APETAGEX"):
        return 32 + int.from_bytes(head[12:16], "little")
    return _ID3V1_BYTES if head.startswith(b"TAG") else 0


def past_tags(file: BinaryIO, offset: int) -> int:
    while size := tag_bytes(file, offset):
        offset += size
    return offset


def only_trailer(file: BinaryIO, offset: int, size: int, is_complete: bool = False) -> bool:
    """Whether the rest of the file is tags and padding.

    Many zeros are padding only after audio that is known to be complete: an unfinished download has them too.
    """
    offset = past_tags(file, offset)
    if size - offset <= _MOST_STRAY_BYTES:
        return True
    return is_complete and size - offset <= _MOST_ZEROS and not any(peek(file, offset, _MOST_ZEROS))
