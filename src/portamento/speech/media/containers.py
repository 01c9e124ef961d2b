"""Walk a container from end to end, to find where it is cut, damaged, or followed by another."""

import re
import struct
import zlib
from pathlib import Path
from typing import BinaryIO, Literal

from portamento.speech.media.parts import ByteRange, between, cut_short, damaged_at, only_trailer, past_tags, peek

_NAME = re.compile(rb"[ -~\xa9]{4}")
_IFF = re.compile(rb"(RIFF|RIFX|RF64|BW64)....WAVE|FORM....AIF[FC]", re.DOTALL)
_TAG_CHUNKS = (b"LIST", b"id3 ", b"ID3 ")

_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_OGG_PAGE = struct.Struct("<4sxBqIIIB")
_FIRST_PAGE = 2

_EBML, _SEGMENT, _CLUSTER = 0x1A45DFA3, 0x18538067, 0x1F43B675

_SCAN_BYTES = 2**20


def _is_placeholder(length: int) -> bool:
    """What FFmpeg, SoX and recorders put for the length when they write to a pipe."""
    return length == 0 or length >= 0xFFFF0000 or abs(length - 2**31) <= 2**16


def _counts_the_header(length: int, whole: int, header: int, held: int) -> bool:
    """Some writers put the file's length for the samples'. In a file that was cut, `whole` backs `length` up."""
    return 0 < length - held <= header and whole + 8 < header + length


def iff_parts(file: BinaryIO, size: int) -> list[ByteRange]:
    """WAV and AIFF."""
    starts: list[int] = []
    offset, has_samples = past_tags(file, 0), False
    order: Literal["big", "little"] = "little"
    while offset < size:
        head = peek(file, offset, 12)
        if _IFF.match(head):
            starts.append(offset)
            order = "big" if head.startswith((b"RIFX", b"FORM")) else "little"
            offset, has_samples = offset + 12, False
            continue
        name, length = head[:4], int.from_bytes(head[4:8], order)
        if name in (b"data", b"SSND") and not has_samples:
            has_samples = True
            if peek(file, starts[-1] + 12, 4) == b"ds64":
                length = int.from_bytes(peek(file, starts[-1] + 28, 8), "little")
            if not 0 < length <= size - offset - 8:
                whole = int.from_bytes(peek(file, starts[-1] + 4, 4), order)
                if _is_placeholder(length) or _counts_the_header(
                    length, whole, offset + 8 - starts[-1], size - offset - 8
                ):
                    break
                raise cut_short()
        elif not _NAME.fullmatch(name) or offset + 8 + length > size:
            if has_samples and (name in _TAG_CHUNKS or only_trailer(file, offset, size, is_complete=True)):
                break
            raise damaged_at(offset)
        offset += 8 + length
        if length % 2 and not _NAME.fullmatch(peek(file, offset, 4)):  # not every writer pads to an even length
            offset += 1
    return between(starts, size)


def _ogg_checksum(page: bytes) -> int:
    """Ogg's CRC is zlib's with the bits of each byte mirrored, and with no inversion at either end."""
    blanked = page[:22] + bytes(4) + page[26:]
    mirrored = zlib.crc32(blanked.translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int(f"{mirrored:032b}"[::-1], 2)


def ogg_parts(file: BinaryIO, size: int) -> list[ByteRange]:
    """The links of a chain. A recording of a live stream has no last page, and may join it at any page."""
    starts: list[int] = []
    expected: dict[int, int] = {}
    offset, in_first_pages = past_tags(file, 0), False
    while offset < size:
        head = peek(file, offset, _OGG_PAGE.size + 255)
        if not b"OggS".startswith(head[:4]):
            if only_trailer(file, offset, size) and b"OggS" not in peek(file, offset, size - offset):
                break
            raise damaged_at(offset)
        if len(head) < _OGG_PAGE.size:
            raise cut_short()
        _, flags, granule, serial, number, checksum, segments = _OGG_PAGE.unpack_from(head)
        length = _OGG_PAGE.size + segments + sum(head[_OGG_PAGE.size :][:segments])
        if offset + length > size:
            raise cut_short()
        if flags & _FIRST_PAGE and not in_first_pages:
            starts.append(offset)
            expected.clear()
        in_first_pages = bool(flags & _FIRST_PAGE)
        if (
            not starts
            or expected.get(serial, number) != number
            or _ogg_checksum(peek(file, offset, length)) != checksum
        ):
            raise damaged_at(offset)
        if granule > 0 or serial in expected:
            expected[serial] = number + 1
        offset += length
    return between(starts, offset)


def mp4_parts(file: BinaryIO, size: int) -> list[ByteRange]:
    starts, offset = [0], 0
    while offset < size:
        head = peek(file, offset, 16)
        length, name = int.from_bytes(head[:4]), head[4:8]
        if length == 1:
            length = int.from_bytes(head[8:16])
        elif length == 0:
            length = size - offset
        if name in (b"mdat", b"moov", b"moof") and offset + length > size:
            raise cut_short()
        if not _NAME.fullmatch(name) or not 8 <= length <= size - offset:
            if only_trailer(file, offset, size):
                break
            raise damaged_at(offset)
        if name == b"ftyp" and offset:
            starts.append(offset)
        offset += length
    return between(starts, size)


def matroska_parts(file: BinaryIO, size: int) -> list[ByteRange]:
    """WebM too. Browsers leave the sizes of the segment and its clusters open, so the walk goes into those."""
    starts: list[int] = []
    offset = 0
    while offset < size:
        head = peek(file, offset, 12).ljust(12, b"\xff")
        name_bytes = 9 - head[0].bit_length()
        size_bytes = 9 - head[name_bytes].bit_length()
        if name_bytes > 4 or size_bytes > 8:
            if only_trailer(file, offset, size) and not any(peek(file, offset, size - offset)):
                break
            raise damaged_at(offset)
        name, unknown = int.from_bytes(head[:name_bytes]), 2 ** (7 * size_bytes) - 1
        length = int.from_bytes(head[name_bytes : name_bytes + size_bytes]) & unknown
        if name == _EBML:
            starts.append(offset)
        offset += name_bytes + size_bytes
        is_entered = name in (_SEGMENT, _CLUSTER)
        if offset + (0 if is_entered and length == unknown else length) > size:
            raise cut_short()
        if not is_entered:
            offset += length
    return between(starts, size)


def avi_parts(file: BinaryIO, size: int) -> list[ByteRange]:
    starts: list[int] = []
    offset = 0
    while offset < size:
        head = peek(file, offset, 12)
        name, length = head[:4], int.from_bytes(head[4:8], "little")
        is_list = name in (b"RIFF", b"LIST")
        if not _NAME.fullmatch(name):
            if only_trailer(file, offset, size):
                break
            raise damaged_at(offset)
        if offset + 8 + length > size and not (is_list and _is_placeholder(length)):
            raise cut_short()
        if name + head[8:] == b"RIFFAVI ":
            starts.append(offset)
        offset += 12 if is_list else 8 + length + length % 2
    return between(starts, size)


def flv_parts(file: BinaryIO, size: int) -> list[ByteRange]:
    """Each tag has 11 bytes of header, and is followed by its size."""
    starts: list[int] = []
    offset = 0
    while offset < size:
        head = peek(file, offset, 9)
        if head.startswith(b"FLV"):
            starts.append(offset)
            offset += int.from_bytes(head[5:]) + 4
            continue
        length = 11 + int.from_bytes(head[1:4])
        if offset + length + 4 > size:
            raise cut_short()
        if int.from_bytes(peek(file, offset + length, 4)) != length:
            raise damaged_at(offset)
        offset += length + 4
    return between(starts, size)


def is_piped_caf(path: Path, part: ByteRange) -> bool:
    """Its data chunk then has the length -1."""
    offset = part.start + 8
    with path.open("rb") as file:
        while len(head := peek(file, offset, 12)) == 12:
            length = int.from_bytes(head[4:], signed=True)
            if head.startswith(b"data") or not 0 <= length < part.end:
                return length == -1
            offset += 12 + length
    return False


def parts_by_opening(opening: bytes, file: BinaryIO, size: int) -> list[ByteRange]:
    """For a format with nothing to walk: a new part starts wherever the pattern of its first bytes comes again."""
    overlap = 32
    starts = {
        offset + found.start()
        for offset in range(0, size, _SCAN_BYTES)
        for found in re.finditer(opening, peek(file, offset, _SCAN_BYTES + overlap), re.DOTALL)
    }
    return between(sorted(starts) or [0], size)
