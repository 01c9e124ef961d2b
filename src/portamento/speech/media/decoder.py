"""One part of a file, decoded by PyAV from any sample on."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO, cast

import av
import numpy as np
from av.container import InputContainer

from portamento.speech.media import containers, mpeg
from portamento.speech.media.parts import ByteRange, Unsound, cut_short, damaged_at, past_tags, peek
from portamento.tensors import Array

_WALKED: dict[str, Callable[[BinaryIO, int], list[ByteRange]]] = {
    "wav": containers.iff_parts,
    "aiff": containers.iff_parts,
    "ogg": containers.ogg_parts,
    "mov": containers.mp4_parts,
    "matroska": containers.matroska_parts,
    "avi": containers.avi_parts,
    "flv": containers.flv_parts,
    "mp3": partial(mpeg.frame_parts, mpeg.mp3_frame),
    "aac": partial(mpeg.frame_parts, mpeg.aac_frame),
}
_OPENINGS = {
    "flac": rb"fLaC[\x00\x80]\x00\x00\x22",
    "nistsphere": rb"NIST_1A\n",
    "caf": rb"caff\x00\x01\x00\x00desc",
    "w64": rb"riff\x2e\x91\xcf\x11\xa5\xd6",
    "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "au": rb"\.snd\x00\x00[\x00-\x04]......\x00\x00\x00",
    "tta": rb"TTA1[\x01\x02]\x00",
    "voc": rb"Creative Voice File\x1a",
}
_OTHERS = "amr,ape,avr,epaf,iff,ircam,mpeg,mpegts,pvf,shn,sox,wv,wve"
_FORMATS = ",".join([*_WALKED, *_OPENINGS, _OTHERS])
"""No playlists, which would open other files and addresses, and nothing headerless, whose rate would be a guess."""

_STATED_LENGTH = {"flac": 0, "nistsphere": 0, "au": 0, "wv": 0, "tta": 0, "ape": 0, "asf": 0.5, "avi": 0.5, "mov": 0.25}
"""The formats whose header has the length, and by how many seconds it may be over."""
_COUNTED = ("wav", "w64", "aiff", "caf", "au", "nistsphere", "flac")
"""With PCM or FLAC in them, these have the number of a sample for a timestamp."""
_OVERTRIMMED = (("caf", "alac"), ("ogg", "vorbis"))
"""FFmpeg cuts real samples off their end: ALAC's last frame is short already, and a lone Ogg page is miscounted."""
_TRANSPORT_PACKET_BYTES = (188, 192, 204)
_TAG_BYTES = 2048
_UNWRITTEN_BYTES = 4096  # more than a sector of padding
_DTYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}

_LEAD_SECONDS = 2
"""A lossy decoder is started this long before the first sample that counts, so that it has settled."""
_SETTLING_PACKETS = 3
_LEAST_PAUSE_SECONDS, _MOST_PAUSE_SECONDS = 0.08, 3600

_Landmark = tuple[int | None, int | None, int]
"""A packet's timestamp, place and size, by which it is known again after a seek."""


def _open(path: Path, part: ByteRange, kind: str | None = None) -> InputContainer:
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "subfile,file"}
    if kind in (None, *_COUNTED):  # FFmpeg would search the samples for a codec hidden in them, at some length
        options |= {"max_probe_packets": "1", "analyzeduration": "1"}
    address = f"subfile,,start,{part.start},end,{part.end},,:file:{path}"
    return av.open(address, format=kind, container_options=options, metadata_errors="ignore")


def _only_audio(container: InputContainer) -> av.AudioStream:
    streams = container.streams.audio
    if len(streams) > 1:
        raise Unsound(f"has {len(streams)} audio tracks, and it isn't known which to hear")
    if not streams:
        raise Unsound("has no audio track")
    codec = streams[0].codec_context
    # Writers pack G.726's bits in either order, and nothing says which.
    if codec is None or not codec.sample_rate or codec.name.startswith("g726"):
        raise Unsound("has audio in a codec that can't be decoded")
    return streams[0]


def _untrimmed(packet: av.Packet) -> av.Packet:
    """A copy without the side data that has the decoder drop samples."""
    copy = av.Packet(bytes(packet))
    copy.stream, copy.pts, copy.time_base = packet.stream, packet.pts, packet.time_base
    return copy


def _samples(frame: av.AudioFrame) -> Array:
    """(samples, channels) float32, in -1 to 1."""
    dtype = _DTYPES[frame.format.packed.name]
    planes: Sequence[Any] = frame.planes
    if frame.format.is_planar:
        stored = np.stack([np.frombuffer(plane, dtype, frame.samples) for plane in planes], axis=1)
    else:
        stored = np.frombuffer(planes[0], dtype, frame.samples * frame.layout.nb_channels)
    samples = stored.reshape(frame.samples, -1).astype(np.float32)
    if stored.dtype.kind == "u":
        return samples / 128 - 1
    return samples / 2 ** (8 * stored.itemsize - 1) if stored.dtype.kind == "i" else samples


@dataclass
class Track:
    """The audio of one part. It remembers what it has passed, so that many spans of a long file are read quickly."""

    path: Path
    part: ByteRange
    kind: str
    rate: int
    channels: int
    is_counted: bool
    is_big_endian: bool
    length: int | None = None
    """In samples, once the end has been reached."""
    _landmarks: dict[_Landmark, int] = field(default_factory=dict)
    """The samples up to the end of some packets. Most formats' timestamps are too coarse to tell."""

    def frames(self, first: int) -> Iterator[tuple[int, Array]]:
        """(samples, channels) arrays with their places, from `first` or somewhat before it."""
        if self.length is not None and first >= self.length:
            return
        has_landed = False
        if timestamp := self._timestamp_before(first):
            try:
                for place, samples in self._decoded(timestamp):
                    if place > first and not has_landed:
                        break
                    has_landed = True
                    yield place, samples
            except av.FFmpegError:
                if has_landed:
                    raise
        if not has_landed:  # not every file can be sought in
            yield from self._decoded(None)

    def count_samples(self) -> int:
        if self.length is None:
            deque(self._decoded(None), maxlen=0)
        assert self.length is not None
        return self.length

    def _timestamp_before(self, first: int) -> int | None:
        latest = first - _LEAD_SECONDS * self.rate
        if self.is_counted:
            return max(latest, 0)
        return max((stamp or 0 for (stamp, _, _), place in list(self._landmarks.items()) if place <= latest), default=0)

    def _decoded(self, timestamp: int | None) -> Iterator[tuple[int, Array]]:
        """After a seek, nothing is given until a packet shows where we are."""
        with _open(self.path, self.part, self.kind) as container:
            stream = _only_audio(container)
            codec = self._codec(stream)
            if timestamp:
                container.seek(min(timestamp, stream.duration or timestamp), stream=stream)
            place = None if timestamp else 0
            due = None  # the time at which the next frame should start
            marked = 0  # the second that got the last landmark
            for number, (packet, is_last) in enumerate(self._packets(container, stream)):
                if packet.is_corrupt and self.kind not in _WALKED and not (is_last and self._is_piped()):
                    raise self._broken(place)
                if packet.stream.type != "audio":
                    continue
                if self.is_counted and packet.pts is not None:
                    place = self._counted_place(packet, stream, place)
                if is_last and packet.size and (self.kind, codec.name) in _OVERTRIMMED:
                    packet = _untrimmed(packet)
                for frame in self._frames_of(codec, packet, place):
                    now = due if frame.pts is None else float(frame.pts * packet.time_base)
                    if place is not None:
                        for silence in self._pause(due, now, place):
                            yield place, silence
                            place += len(silence)
                        samples = _samples(frame)
                        if is_last:
                            samples = self._unpadded(samples, place, stream)
                        yield place, samples
                        place += len(samples)
                    due = None if now is None else now + frame.samples / self.rate
                landmark = packet.pts, packet.pos, packet.size
                if place is None:
                    place = self._landmarks.get(landmark) if number >= _SETTLING_PACKETS else None
                elif not self.is_counted and packet.pts is not None and place // self.rate > marked:
                    marked = place // self.rate
                    self._landmarks[landmark] = place
            if place is not None:
                self._check_length(stream, place)
                self.length = place

    def _packets(self, container: InputContainer, stream: av.AudioStream) -> Iterator[tuple[av.Packet, bool]]:
        """Each, and whether no data follows it. Where the framing wasn't walked, a cut may show in any stream."""
        packets: Iterator[av.Packet] = container.demux(stream) if self.kind in _WALKED else container.demux()
        packet = next(packets, None)
        while packet is not None:
            following = next(packets, None)
            yield packet, following is None or not following.size
            packet = following

    def _is_piped(self) -> bool:
        """FFmpeg reads a piped CAF's samples in packets of one size, and calls the short last one corrupt."""
        return self.kind == "caf" and self.is_counted and containers.is_piped_caf(self.path, self.part)

    def _counted_place(self, packet: av.Packet, stream: av.AudioStream, expected: int | None) -> int:
        place = (packet.pts or 0) - (stream.start_time or 0)
        if expected not in (None, place):
            raise self._broken(expected)
        # FFmpeg puts whatever follows a FLAC file's last frame in that frame's packet.
        plain_bytes = (packet.duration or 0) * self.channels * stream.codec_context.format.bytes
        if self.kind == "flac" and plain_bytes and packet.size > plain_bytes * 9 // 8 + _TAG_BYTES:
            raise Unsound(f"has data that is not FLAC after {place / self.rate:.2f} s")
        return place

    def _codec(self, stream: av.AudioStream) -> av.AudioCodecContext:
        codec = stream.codec_context
        if self.is_big_endian and codec.name.endswith("le"):  # FFmpeg takes a RIFX file's samples for little-endian
            codec = cast(av.AudioCodecContext, av.CodecContext.create(codec.name.removesuffix("le") + "be", "r"))
            codec.sample_rate = self.rate
            codec.layout = stream.codec_context.layout
        codec.options = {"err_detect": "crccheck+explode"}
        codec.thread_count = 1  # with more, a frame's error is lost
        return codec

    def _frames_of(self, codec: av.AudioCodecContext, packet: av.Packet, place: int | None) -> list[av.AudioFrame]:
        try:
            frames = codec.decode(packet)
        except av.FFmpegError as error:
            if place is None:  # just after a seek, a packet may need the ones before it
                return []
            raise self._broken(place) from error
        if any(frame.rate != self.rate for frame in frames):
            raise Unsound(f"changes its sample rate after {(place or 0) / self.rate:.2f} s")
        return frames

    def _unpadded(self, last: Array, place: int, stream: av.AudioStream) -> Array:
        """An encoder fills its last frame up, and these containers say how much of it is real."""
        if self.kind not in ("mov", "ogg") or not stream.duration or not stream.time_base:
            return last
        real = round(stream.duration * stream.time_base * self.rate) - place
        return last[:real] if real > 0 else last

    def _pause(self, due: float | None, now: float | None, place: int) -> Iterator[Array]:
        """Recorders store nothing while they are muted. In a file whose framing is sound, that is silence."""
        if due is None or now is None:
            return
        missing = round((now - due) * self.rate)
        if missing < _LEAST_PAUSE_SECONDS * self.rate:
            return
        if self.kind not in _WALKED or missing > _MOST_PAUSE_SECONDS * self.rate:
            raise self._broken(place)
        for done in range(0, missing, self.rate):
            yield np.zeros((min(self.rate, missing - done), self.channels), np.float32)

    def _check_length(self, stream: av.AudioStream, found: int) -> None:
        if self.kind == "asf" and stream.container.streams.video:  # one length for all, and the video may be longer
            return
        if self.kind in _STATED_LENGTH and stream.duration and stream.time_base:
            stated = float(stream.duration * stream.time_base)
            if self.kind == "mov":  # an edit that delays the track counts towards its length
                stated -= float(max(stream.start_time or 0, 0) * stream.time_base)
            if found < round((stated - _STATED_LENGTH[self.kind]) * self.rate):
                raise Unsound(f"is cut short: it holds {found / self.rate:.2f} s of the {stated:.2f} that it states")
            if self.kind == "nistsphere" and found > stated * self.rate + _TAG_BYTES:
                raise Unsound(f"has more data than the {stated:.2f} s that it states")

    def _broken(self, place: int | None) -> Unsound:
        return Unsound(f"is damaged or cut short after {(place or 0) / self.rate:.2f} s")


def tracks_of(path: Path) -> list[Track]:
    """One for each recording that was joined into the file."""
    found = path.stat()
    return _tracks_of(path.absolute(), found.st_size, (found.st_ino, found.st_mtime_ns, found.st_ctime_ns))


@lru_cache(64)
def _tracks_of(path: Path, size: int, version: object) -> list[Track]:
    with path.open("rb") as file:
        start = past_tags(file, 0)
        if start >= size:
            raise Unsound("is empty")
        with _open(path, ByteRange(start, size)) as container:
            kind = container.format.name.partition(",")[0]
        if kind in _WALKED:
            parts = _WALKED[kind](file, size)
        elif kind == "mpegts" and all(size % packet for packet in _TRANSPORT_PACKET_BYTES):
            raise cut_short()
        elif kind == "mpeg" and not any(peek(file, max(size - _UNWRITTEN_BYTES, 0), _UNWRITTEN_BYTES)):
            raise Unsound("ends in zeros, as an unfinished download does")
        elif kind in _OPENINGS:
            parts = containers.parts_by_opening(_OPENINGS[kind], file, size)
        else:
            parts = [ByteRange(start, size)]
        if not parts:
            raise damaged_at(start)
        return [_track(path, part, kind, peek(file, part.start, 4) == b"RIFX") for part in parts]


def _track(path: Path, part: ByteRange, kind: str, is_big_endian: bool) -> Track:
    with _open(path, part, kind) as container:
        codec = _only_audio(container).codec_context
        is_counted = kind in _COUNTED and codec.name.startswith(("pcm_", "flac"))
        return Track(path, part, kind, codec.sample_rate, codec.channels, is_counted, is_big_endian)
