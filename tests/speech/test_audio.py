"""A file is read whole, or refused. libsndfile is the outside reference, and most files are written by it."""

import io
import tracemalloc
from functools import cache

import av
import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st

from portamento.speech import audio
from portamento.speech.audio import PROBE_FILE, BadAudio, audio_blocks, duration, read_audio
from portamento.speech.media import decoder

RATE = 16_000
SECONDS = 6
SPEECH = np.resize(soundfile.read(PROBE_FILE, dtype="float32")[0], SECONDS * RATE)
ID3 = b"ID3\3\0\0\0\0\1\0" + bytes(128)
ID3V1 = b"TAG" + b"a title".ljust(125)
APE = b"APETAGEX\xd0\7\0\0" + (2032).to_bytes(4, "little") + bytes(16) + b"x" * 2032


class Pipe(io.BytesIO):
    """A writer can't come back to put the length in its header."""

    def seekable(self):
        return False

    seek = None


def by_libsndfile(kind, subtype=None, rate=RATE, samples=SPEECH, endian=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, endian, kind)
    return file.getvalue()


def by_ffmpeg(kind, codec, rate=RATE, piped=False, video=None, tracks=1, options=None, muted_at=None):
    with av.open(file := Pipe() if piped else io.BytesIO(), "w", kind, options=options) as container:
        if video:
            pictures = container.add_stream(video, 5)
            pictures.width = pictures.height = 32
        streams = [container.add_stream(codec, rate, layout="mono") for _ in range(tracks)]
        for _ in range(5 * (SECONDS + 1) if video else 0):
            container.mux(pictures.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), "u1"), "rgb24")))
        for stream in streams:
            frame = av.AudioFrame.from_ndarray((SPEECH[None] * 32_767).astype("i2"), "s16", "mono")
            frame.rate, frame.pts = RATE, 0
            for packet in (*stream.encode(frame), *stream.encode(None)):
                if muted_at and packet.pts * packet.time_base >= muted_at:
                    packet.pts = packet.dts = packet.pts + int(1 / packet.time_base)
                container.mux(packet)
    return file.getvalue()


WRITERS = {
    "wav": lambda: by_libsndfile("WAV"),
    "rf64": lambda: by_libsndfile("RF64"),
    "aiff": lambda: by_libsndfile("AIFF"),
    "sphere": lambda: by_libsndfile("NIST"),
    "flac": lambda: by_libsndfile("FLAC"),
    "mp3": lambda: by_libsndfile("MP3"),
    "vorbis": lambda: by_libsndfile("OGG", "VORBIS"),
    "opus": lambda: by_libsndfile("OGG", "OPUS"),
    "piped flac": lambda: by_ffmpeg("flac", "flac", piped=True),
    "mp3 with no length": lambda: by_ffmpeg("mp3", "libmp3lame", options={"write_xing": "0"}),
    "aac": lambda: by_ffmpeg("adts", "aac"),
    "m4a": lambda: by_ffmpeg("ipod", "aac"),
    "piped webm": lambda: by_ffmpeg("webm", "libopus", piped=True),
    "mp4 video": lambda: by_ffmpeg("mp4", "aac", video="mpeg4"),
    "mkv video": lambda: by_ffmpeg("matroska", "flac", video="mpeg4"),
    "avi video": lambda: by_ffmpeg("avi", "libmp3lame", video="mpeg4"),
    "flv video": lambda: by_ffmpeg("flv", "aac", video="flv"),
}
UNCOMPRESSED = ("wav", "rf64", "aiff", "sphere")


@cache
def encoded(name):
    return WRITERS[name]()


@pytest.fixture
def saved(tmp_path):
    """Under a name that says nothing true of the content, and that FFmpeg could take for an address."""

    def save(data):
        path = tmp_path / f"名 a:b,{len(list(tmp_path.iterdir()))}.raw"
        path.write_bytes(data)
        return path

    return save


def holds_speech_at(samples, seconds):
    """Whether all the speech is there, allowing for an encoder's delay."""
    near = np.pad(samples, (0, RATE))[round(seconds * RATE) :][: len(SPEECH) + RATE // 2]
    size = 2**18
    lag = np.fft.irfft(np.fft.rfft(near, size) * np.fft.rfft(SPEECH, size).conj())[: RATE // 2].argmax()
    return np.corrcoef(near[lag : lag + len(SPEECH)], SPEECH)[0, 1] > 0.9


@pytest.mark.parametrize(
    ("kind", "subtype", "rate", "channels"),
    [
        ("WAV", "PCM_U8", 8000, 1),
        ("WAV", "FLOAT", 48_000, 6),
        ("FLAC", "PCM_24", 44_100, 2),
        ("MP3", None, 22_050, 2),
        ("OGG", None, 16_000, 1),
    ],
)
def test_any_recording_becomes_mono_at_the_models_rate(tmp_path, kind, subtype, rate, channels):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(tmp_path / "名 clip.raw", np.tile(tone(rate)[:, None], channels), rate, subtype, format=kind)
    samples = read_audio(tmp_path / "名 clip.raw", 16_000)
    assert samples.shape == (16_000,) and np.abs(samples - tone(16_000))[1500:-1500].max() < 0.03


@pytest.mark.parametrize(
    ("kind", "subtype", "endian", "channels"),
    [
        *[("WAV", subtype, None, 2) for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "DOUBLE", "ULAW")],
        ("WAV", "PCM_24", "BIG", 2),
        ("WAVEX", "FLOAT", None, 11),
        ("FLAC", "PCM_24", None, 8),
        ("AIFF", "PCM_S8", None, 1),
        ("CAF", "ALAC_16", None, 2),
    ],
)
def test_lossless_files_give_libsndfiles_samples_to_the_bit(saved, kind, subtype, endian, channels):
    """Stored traces hold these samples."""
    data = by_libsndfile(kind, subtype, 22_050, SPEECH[:30_000, None] * np.linspace(0.9, 0.3, channels), endian)
    wanted = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0].mean(axis=1)
    assert np.array_equal(read_audio(saved(data), 22_050), wanted)
    resampled = soxr.ResampleStream(22_050, RATE, 1).resample_chunk(wanted, last=True)
    assert np.array_equal(read_audio(saved(data), RATE), resampled)


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_is_read_whole_and_so_are_two_joined(saved, name):
    once = read_audio(saved(encoded(name)), RATE)
    assert SECONDS <= len(once) / RATE < SECONDS + 0.15 and holds_speech_at(once, 0)
    joined = saved(2 * encoded(name))
    assert duration(joined) == pytest.approx(2 * len(once) / RATE, abs=1e-3)
    assert holds_speech_at(read_audio(joined, RATE), len(once) / RATE)


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_is_cut_or_damaged_is_refused(saved, name):
    data, random = encoded(name), np.random.default_rng(0)
    for place in random.integers(len(data) // 3, len(data) * 3 // 4, 3):
        faults = [data[:place], data[:place] + data[place + 1501 :]]
        if name not in UNCOMPRESSED:  # where any bytes are samples
            faults.append(data[:place] + bytes(1501) + data[place + 1501 :])
        for fault in faults:
            with pytest.raises(BadAudio):
                read_audio(saved(fault), RATE)


@pytest.mark.parametrize("kind", [("WAV", None), ("FLAC", None), ("MP3", None), ("OGG", "VORBIS")], ids=str)
def test_joined_recordings_may_differ_in_rate_and_channels(saved, kind):
    stereo = np.tile(soxr.resample(SPEECH, RATE, 22_050)[:, None], 2)
    path = saved(by_libsndfile(*kind, 22_050, stereo) + by_libsndfile(*kind))
    samples = read_audio(path, RATE)
    assert len(samples) == 2 * len(SPEECH) and holds_speech_at(samples, 0) and holds_speech_at(samples, SECONDS)
    assert np.array_equal(read_audio(path, RATE, (SECONDS + 1, SECONDS + 2)), samples[(SECONDS + 1) * RATE :][:RATE])


@pytest.mark.parametrize("name", WRITERS)
def test_a_span_starts_and_ends_on_its_sample(saved, name):
    """Before the file has been read, and after, when the decoder knows places to seek to."""
    rate = 48_000 if name in ("opus", "piped webm") else RATE
    path, whole = saved(2 * encoded(name)), read_audio(saved(2 * encoded(name)), rate)
    for start, end in [(5.0123, 7.5), (4.4567, 4.9), (11.2, None), (0.001, 0.5), (10.77, 11.9)]:
        wanted = whole[round(start * rate) : end and round(end * rate)]
        found = read_audio(path, rate, (start, end))
        assert found.shape == wanted.shape
        # AAC fills some bands with noise, which it draws anew after a seek.
        tolerance = 0 if name in UNCOMPRESSED or "flac" in name else 0.1 * np.abs(np.diff(wanted)).max()
        assert np.abs(found - wanted).max() <= tolerance


@given(first=st.integers(0, len(SPEECH) - 1), count=st.integers(1, 9000))
def test_any_span_of_a_flac_is_libsndfiles(first, count):
    wanted, rate = soundfile.read(PROBE_FILE, count, first // 2, dtype="float32")
    span = first // 2 / rate, (first // 2 + len(wanted)) / rate
    assert np.array_equal(read_audio(PROBE_FILE, rate, span), wanted)


@pytest.mark.parametrize("name", ["wav", "flac", "mp3", "vorbis", "m4a", "piped webm"])
def test_a_late_span_is_sought(saved, name, monkeypatch):
    path, decoded, plain = saved(encoded(name)), [], decoder._samples
    duration(path)
    monkeypatch.setattr(decoder, "_samples", lambda frame: decoded.append(frame.samples / frame.rate) or plain(frame))
    read_audio(path, RATE, (5.5, 5.6))
    assert 0.1 < sum(decoded) < 3


def test_a_long_file_is_read_in_blocks(saved, monkeypatch):
    monkeypatch.setattr(audio, "_BLOCK_FRAMES", 2**13)
    path = saved(by_libsndfile("WAV", samples=np.tile(SPEECH, 10)))
    read_audio(path, 8000, (0, 1))  # imports would count
    tracemalloc.start()
    count = sum(map(len, audio_blocks(path, 8000)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 5 * len(SPEECH) and peak < path.stat().st_size / 2


def test_a_span_may_overshoot_only_a_little(saved):
    path = saved(encoded("flac"))
    assert len(read_audio(path, RATE, (5, SECONDS + 0.01))) == RATE
    for span in [(0, 6000), (5, 7), (6.1, 6.2), (9, None)]:
        with pytest.raises(BadAudio, match=r"is 6\.00 s long, so the span .* goes past its end"):
            read_audio(path, RATE, span)


def test_a_span_may_name_a_channel(saved):
    path = saved(by_libsndfile("WAV", "FLOAT", samples=np.stack([SPEECH, SPEECH[::-1]], axis=1)))
    assert np.array_equal(read_audio(path, RATE, (0, None, 1)), SPEECH[::-1])
    with pytest.raises(BadAudio, match="none numbered 2"):
        read_audio(path, RATE, (0, None, 2))


@pytest.mark.parametrize("name", ["mp3", "mp3 with no length", "aac", "flac", "wav", "vorbis"])
def test_tags_are_not_damage(saved, name):
    plain = read_audio(saved(encoded(name)), RATE)
    tagged = [ID3 + encoded(name) + ID3V1]
    if "mp3" in name:
        tagged.append(ID3 + bytes(3000) + encoded(name) + APE + ID3V1)
    for data in tagged:
        assert np.array_equal(read_audio(saved(data), RATE), plain)


def test_a_wavs_stated_length_is_a_placeholder_or_the_truth(saved):
    def stating(length):
        return saved(encoded("wav")[:40] + length.to_bytes(4, "little") + encoded("wav")[44:])

    assert [duration(stating(length)) for length in (0, 0x7FFFF000, 0xFFFFFFFF)] == 3 * [SECONDS]
    with pytest.raises(BadAudio, match="damaged"):  # as a recorder leaves it that was stopped between two updates
        duration(stating(2 * RATE))


def test_a_muted_stretch_keeps_its_time(saved):
    assert duration(saved(by_ffmpeg("webm", "libopus", muted_at=3))) == pytest.approx(SECONDS + 1, abs=0.01)


def test_what_is_not_one_recording_is_named(saved, tmp_path):
    (tmp_path / "a.wav").write_bytes(encoded("wav"))
    for data, words in [
        (by_ffmpeg("matroska", "flac", tracks=2), "has 2 audio tracks"),
        (by_ffmpeg("matroska", "flac", video="mpeg4", tracks=0), "has no audio track"),
        (b"", "is empty"),
        (encoded("flac") + encoded("mp3"), "data that is not FLAC"),
        (encoded("wav") + encoded("mp3"), "is damaged at byte"),
        (b"ffconcat version 1.0\nfile a.wav\n", "can't be read as audio"),
        (by_libsndfile("WAV", "FLOAT", samples=np.full(99, np.nan)), "NaN"),
    ]:
        with pytest.raises(BadAudio, match=words):
            read_audio(saved(data), RATE)


def test_a_file_that_changed_is_read_anew(tmp_path):
    for seconds in (2, 1):
        soundfile.write(tmp_path / "a.wav", SPEECH[: seconds * RATE], RATE)
        assert duration(tmp_path / "a.wav") == seconds


@pytest.mark.parametrize(("kind", "subtype"), [("CAF", "ALAC_16"), ("OGG", "VORBIS")])
@pytest.mark.parametrize("count", [3000, 16_000, 50_001])
def test_the_last_samples_are_not_trimmed_twice(saved, kind, subtype, count):
    data = by_libsndfile(kind, subtype, samples=np.sin(np.arange(count) / 20) / 3)
    np.testing.assert_allclose(read_audio(saved(data), RATE), soundfile.read(io.BytesIO(data))[0], atol=1e-4)


def test_a_wav_with_all_its_samples_is_read_despite_its_writers_slips(saved):
    data = encoded("wav")
    length = len(data).to_bytes(4, "little")
    for slip in (data[:4] + length + data[8:40] + length + data[44:], data + b"LIST\0\x20\0\0" + b"x" * 3000):
        np.testing.assert_array_equal(read_audio(saved(slip), RATE), read_audio(saved(data), RATE))
    with pytest.raises(BadAudio, match="cut short"):
        read_audio(saved(data[:-44]), RATE)


def test_a_folder_is_not_called_missing(tmp_path):
    with pytest.raises(BadAudio, match="is a folder"):
        read_audio(tmp_path, RATE)


def test_a_caf_may_end_anywhere_only_if_it_was_piped(saved):
    assert duration(saved(by_ffmpeg("caf", "pcm_s16le", piped=True))) == SECONDS
    with pytest.raises(BadAudio, match="cut short"):
        read_audio(saved(by_ffmpeg("caf", "pcm_s16le")[:-1000]), RATE)


@pytest.mark.parametrize(("kind", "codec"), [("tta", "tta"), ("voc", "pcm_s16le")])
def test_joined_files_of_rare_formats(saved, kind, codec):
    assert len(read_audio(saved(2 * by_ffmpeg(kind, codec)), RATE)) == 2 * SECONDS * RATE


def test_zeros_or_another_file_at_the_end_are_not_passed_over(saved):
    video = by_ffmpeg("mpeg", "mp2")
    with pytest.raises(BadAudio, match="ends in zeros"):
        read_audio(saved(video[: len(video) // 2].ljust(len(video), b"\0")), RATE)
    with pytest.raises(BadAudio, match="more data than"):
        read_audio(saved(encoded("sphere") + encoded("flac")), RATE)
