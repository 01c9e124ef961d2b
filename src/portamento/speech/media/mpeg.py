"""MP3 and bare AAC, which have no container: frames follow each other, with tags before, after and between."""

from collections.abc import Callable
from functools import lru_cache
from typing import BinaryIO, NamedTuple

from portamento.speech.media.parts import ByteRange, Unsound, cut_short, damaged_at, only_trailer, past_tags, peek

_RATES = (44_100, 48_000, 32_000)
_LOW_RATE_KILOBITS = {  # of MPEG-2 and 2.5, by layer
    1: (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    2: (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
    3: (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
_KILOBITS = {  # of MPEG-1
    1: (32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448),
    2: (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    3: (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
}
_HEADER_BYTES = 7
_HEAD_BYTES = 54
"""Enough for a frame's header, and for a length header after it."""
_LONGEST_FRAME = 2048
_MOST_PADDING = 2**16
_UNCOUNTED_FRAMES = 2
"""Encoders differ on whether the length header and the last frame count."""


class Frame(NamedTuple):
    size: int
    settings: tuple[int, ...]
    """What a decoder has to be started anew for."""


FrameReader = Callable[[bytes], Frame | None]


def mp3_frame(head: bytes) -> Frame | None:
    return _mp3_frame(head[:3])


@lru_cache(1024)
def _mp3_frame(head: bytes) -> Frame | None:
    if len(head) < 3 or head[0] != 0xFF or head[1] < 0xE0:
        return None
    version, layer = head[1] >> 3 & 3, 4 - (head[1] >> 1 & 3)
    bit_rate, rate, padding = head[2] >> 4, head[2] >> 2 & 3, head[2] >> 1 & 1
    if version == 1 or layer not in _KILOBITS or bit_rate in (0, 15) or rate == 3:
        return None
    is_mpeg1 = version == 3
    hertz = _RATES[rate] // {3: 1, 2: 2, 0: 4}[version]
    kilobits = (_KILOBITS if is_mpeg1 else _LOW_RATE_KILOBITS)[layer][bit_rate - 1]
    if layer == 1:  # 384 samples, in slots of four bytes
        return Frame(4 * (12_000 * kilobits // hertz + padding), (layer, hertz))
    samples = 1152 if is_mpeg1 or layer == 2 else 576
    return Frame(samples * kilobits * 125 // hertz + padding, (layer, hertz))


def aac_frame(head: bytes) -> Frame | None:
    if len(head) < _HEADER_BYTES or head[0] != 0xFF or head[1] & 0xF6 != 0xF0:
        return None
    size = int.from_bytes(head[3:6]) >> 5 & 0x1FFF
    return Frame(size, (head[2] & 0xFD, head[3] >> 6)) if size >= _HEADER_BYTES else None


def _stated_frames(head: bytes) -> int | None:
    """The count in a length header, which takes the place of an MP3's first frame. 0 if it has no count."""
    if head[36:40] == b"VBRI":
        return int.from_bytes(head[50:54])
    for offset in (13, 21, 36):  # after the side information, whose size goes by version and channels
        if head[offset : offset + 4] in (b"Xing", b"Info") and not any(head[6:offset]):
            has_count = int.from_bytes(head[offset + 4 : offset + 8]) & 1
            return int.from_bytes(head[offset + 8 : offset + 12]) if has_count else 0
    return None


def _first_frame(read: FrameReader, file: BinaryIO, offset: int) -> int | None:
    """Taggers leave zeros after a tag, and a recording of a stream starts inside a frame."""
    data = peek(file, offset, _MOST_PADDING + 4 * _LONGEST_FRAME)
    zeros = len(data) - len(data.lstrip(b"\0")) if offset else 0
    for place in range(zeros, min(zeros, _MOST_PADDING) + _LONGEST_FRAME):
        if frame := read(data[place : place + _HEAD_BYTES]):
            following = read(data[place + frame.size :][:_HEAD_BYTES])
            is_last = place + frame.size == len(data)
            if place == zeros or is_last or (following and following.settings == frame.settings):
                return offset + place
    return None


def _run(read: FrameReader, file: BinaryIO, start: int, size: int) -> ByteRange:
    """The frames of one recording."""
    head = peek(file, start, _HEAD_BYTES)
    first, stated = read(head), _stated_frames(head)
    assert first is not None
    offset, count = start + first.size, 0
    while frame := read(head := peek(file, offset, _HEAD_BYTES)):
        if frame.settings != first.settings or _stated_frames(head) is not None or offset + frame.size > size:
            break
        offset += frame.size
        count += 1
    if stated and count < stated - _UNCOUNTED_FRAMES:
        raise Unsound(f"is cut short or damaged: its header states {stated:,} frames, and {count:,} follow it")
    is_all_there = stated and count <= stated
    ends_inside = offset + frame.size > size if frame else head.startswith(b"\xff") and len(head) < _HEADER_BYTES
    if offset > size or (ends_inside and not is_all_there):
        raise cut_short()
    return ByteRange(start, offset)


def frame_parts(read: FrameReader, file: BinaryIO, size: int) -> list[ByteRange]:
    offset = _first_frame(read, file, past_tags(file, 0))
    if offset is None:
        raise damaged_at(past_tags(file, 0))
    parts: list[ByteRange] = []
    while offset is not None:
        parts.append(_run(read, file, offset, size))
        end = parts[-1].end
        offset = past_tags(file, end)
        frame = read(peek(file, offset, _HEAD_BYTES))
        if frame and offset + frame.size > size:  # a last frame that the length header does without
            return parts
        if not frame:
            offset = _first_frame(read, file, offset) if offset > end else None
    has_frames_left = _first_frame(read, file, end + 1) is not None and past_tags(file, end) == end
    is_lyrics = peek(file, past_tags(file, end), 11) == b"LYRICSBEGIN"
    is_counted = bool(_stated_frames(peek(file, parts[-1].start, _HEAD_BYTES)))
    if has_frames_left or not (is_lyrics or only_trailer(file, end, size, is_counted)):
        raise damaged_at(end)
    return parts
