import gzip
import json
import re

import numpy as np
import pytest
import soundfile

from portamento import PortamentoError
from portamento.formats import text as text_files
from portamento.speech.error_rates import words
from portamento.speech.manifests import files_of, read_manifest

WHOLE = (0, None)


@pytest.fixture
def write(tmp_path):
    """Beside a.wav, which has 4 seconds at 8 kHz. A list is written as JSON lines."""
    soundfile.write(tmp_path / "a.wav", np.zeros(32_000), 8000)

    def write(name, content):
        text = "".join(json.dumps(row) + "\n" for row in content) if isinstance(content, list) else content
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
        return path

    return write


def heard(path):
    return [(one.audio.name, one.span, one.text) for one in read_manifest(path)]


MANIFESTS = {
    "data.list": '{"key": "a", "wav": "a.wav", "txt": "hi, there"}\n\n',
    "data.list.gz": [{"key": "a", "wav": "a.wav", "txt": "hi, there"}],
    "nemo.json": '\ufeff{"audio_filepath": "a.wav", "duration": 4.01, "text": "hi, there"}\r\n',
    "indented.json": json.dumps({"wav": "a.wav", "text": "hi, there"}, indent=2),
    "format.data": "utt:a\tfeat:a.wav\tfeat_shape:1.0\ttext:hi, there\ttoken:x\n",
    "wav.scp": "a  a.wav\n",
    "comma.csv": 'Path,Text\na.wav,"hi, there"\n,\n',
    "titled.csv": "[draft] My corpus;;\n\nID;File Name;Transcript\na;a.wav;hi, there\n",
    "bare.tsv": "a.wav\thi, there\n",
    "numpy.csv": "# path;text\na.wav;hi, there\n",
    "broken_line.tsv": 'path\ttext\na.wav\t"hi,\nthere"\n',
    "common_voice.tsv": "path\tsentence\tup_votes\tsegment\tduration[ms]\na.wav\thi, there\t2\t\t4000\n",
    "dated.csv": "path;text;time;sample_rate;text_length\na.wav;hi, there;2020-01-02 10:00;8000;9",
    "nested.jsonl": [{"audio": {"path": "a.wav", "bytes": None, "sampling_rate": 8000}, "sentence": "hi, there"}],
    "stale.jsonl": [{"path": "gone/a.wav", "audio": {"path": "a.wav"}, "text": "hi, there"}],
    "described.csv": "path;text;from;age_range;signal_to_noise;words_per_second\na.wav;hi, there;Oslo;20-29;31;2.5",
    "flattened.csv": 'audio.path,text\na.wav,"hi, there"\n',
    "to_csv.csv": "audio,text\n\"{'bytes': None, 'path': 'a.wav'}\",\"hi, there\"\n",
    "save/speechbrain.csv": 'ID,duration,wav,spk_id,wrd\na,4.0,$data_root/a.wav,7,"hi, there"\n',
    "speechbrain.json": json.dumps({"a": {"wav": "{data_root}/a.wav", "length": 4, "words": "hi, there"}}, indent=2),
}


@pytest.mark.parametrize("name", MANIFESTS)
def test_every_kind_of_manifest_reads_alike(write, tmp_path, name):
    write("text", "a hi, there\n")
    found = [(one.key, one.audio, one.text, one.span) for one in read_manifest(write(name, MANIFESTS[name]))]
    assert found == [("a", tmp_path / "a.wav", "hi, there", WHOLE)]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("start;end", "1,5;3"),
        ("start_time;end_time", "1.5;3.0"),
        ("Begin Time (s);End Time (s)", "1.5;3"),
        ("startTimeMs;endTimeMs", "1500;3000"),
        ("tstart;tend", "1.5s;3000 ms"),
        ("from;to", "00:00:01,500;0:03"),
        ("offset;duration", "1.5;1.5"),
        ("onset;offset", "1.5;3"),
        ("segment_start;dur", "1.5;1.5"),
        ("start_ms;duration_ms", "1500;1500"),
        ("start_sample;num_samples", "12000;12000"),
        ("duration;start;stop", "1.5;1.5;3"),
        ("duration;start;stop", "1.5;12000;24000"),
        ("duration;wav_opts", "1.5;start:12000 stop:24000"),
    ],
)
def test_times_in_their_usual_spellings(write, header, cells):
    assert heard(write("m.csv", f"path;{header};text\na.wav;{cells};hi\n")) == [("a.wav", (1.5, 3), "hi")]


@pytest.mark.parametrize(
    ("row", "span"),
    [
        ({"audio_filepath": "a.wav", "duration": 2.5}, (0, 2.5)),
        ({"audio_filepath": "a.wav", "offset": 1}, (1, None)),
        ({"wav": "a.wav", "start": 1, "end": -1}, (1, None)),
        ({"wav": "a.wav", "duration": 4000, "num_samples": 32_000}, WHOLE),
        ({"wav": {"file": "a.wav", "start": 8000, "stop": 16_000}}, (1, 2)),
        ({"wav": "a.wav", "segment": {"start": 1, "end": 2}, "channel": "B"}, (1, 2, 1)),
        ({"wav": "a.wav,1.0,2.0"}, (1, 2)),
    ],
)
def test_spans_in_json(write, row, span):
    assert heard(write("m.jsonl", [row | {"text": "hi"}])) == [("a.wav", span, "hi")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,text,speech_onset\na.wav,hi,1", "speech_onset, which looks like a time"),
        ("path,text,start_frame\na.wav,hi,1", "start_frame, which looks like a time"),
        ("path,text,timestamp\na.wav,hi,1.5-3.0", "timestamp, which looks like a time"),
        ("path,text,debut\na.wav,hi,00:01.5", "debut, which looks like a time"),
        ([{"path": "a.wav", "text": "hi", "timestamps": [1, 2]}], "looks like a time"),
        ("path,text,start,begin\na.wav,hi,1,2", "more than one start"),
        ("path,text,start,end\na.wav,hi,3,1", "before its start"),
        ("path,text,start,end\na.wav,hi,-1,1", "below zero"),
        ("path,text,start,end\na.wav,hi,nan,1", "not a time"),
        ("path;text;start_ms\na.wav;hi;1,500", "thousands or a fraction"),
        ("path,text,start_ms,duration\na.wav,hi,500,2", "duration with no unit"),
        ("path,text,start,end,duration\na.wav,hi,500,2000,1.5", "disagree"),
        ("path,text,duration\na.wav,hi,1.5", r"4\.00 s long, and the manifest gives it a duration of 1\.5"),
        ("a.wav\t32000\n", "only numbers"),
        ("path,sentence\na.wav,17\n", "only numbers"),
        ([{"path": "a.wav", "text": 3.5}], "not a text"),
        ([{"path": "a.wav", "text": ["hi"]}], "not a text"),
        ("path,text,text\na.wav,hi,ho", "two columns named text"),
        ('path,text\na.wav,"hi\na.wav,ho\na.wav,so"\n', "line 2, has a quote that takes in the rows below"),
        ("path,text\n$corpus/b.wav,hi", "corpus=FOLDER"),
        ("p\0a\0t\0h\0", "not UTF-8"),
        ("a.wav,hi\npath,text\nz.wav,ho\n", "line 1, is a row above the header"),
        ("path,text,\na.wav,well, hello\n", "3 cells under 2 columns"),
        ('{"u": {"wav": "a.wav", "words": "hi"}, "u": {"wav": "a.wav", "words": "ho"}}', "the key 'u' twice"),
        ("path,text\n/old/one/a.wav,hi\n/old/two/a.wav,ho\n", "both would be"),
    ],
)
def test_what_is_ambiguous_is_refused_by_name(write, content, message):
    with pytest.raises(PortamentoError, match=message):
        heard(write("m.txt", content))


def test_numbers_are_a_transcript_under_a_header_that_says_so(write):
    assert heard(write("m.csv", "path,text\na.wav,007")) == [("a.wav", WHOLE, "007")]


def test_a_row_that_starts_with_a_hash_is_a_row_and_a_remark_is_not(write):
    rows = "# text, path\ntext,path\n#1 hit,a.wav\n# checked up to here\n# of cats,a.wav\n# by me, last week\n"
    assert [text for *_, text in heard(write("m.csv", rows))] == ["#1 hit", "# of cats"]
    assert [name for name, *_ in heard(write("m.tsv", "# mine\n#1.wav\thi\na.wav\tho\n"))] == ["#1.wav", "a.wav"]
    write("text", "# mine\n#1 hi\n")
    assert heard(write("wav.scp", "#1 a.wav\n")) == [("a.wav", WHOLE, "hi")]


def test_a_variable_in_a_path_may_be_set(write, tmp_path, monkeypatch):
    monkeypatch.setenv("corpus", str(tmp_path / "elsewhere"))
    assert read_manifest(write("m.csv", "wav,wrd\n$corpus/a.wav,hi"))[0].audio == tmp_path / "elsewhere/a.wav"


def test_kaldis_segments(write, tmp_path):
    files = [write("wav.scp", "r a.wav\n"), write("text", "u hi\nv ho\n"), write("segments", "u r 1 2\nv r 2 -1 1\n")]
    assert heard(tmp_path) == [("a.wav", (1, 2), "hi"), ("a.wav", (2, None, 1), "ho")]
    assert files_of(read_manifest(tmp_path)) == [*files, tmp_path / "a.wav"]
    write("segments", "u r\nv r 2 3\n")
    with pytest.raises(PortamentoError, match="line 1, is not a segment"):
        heard(tmp_path)


RECORDING = {"id": "r", "sources": [{"type": "file", "channels": [0], "source": "a.wav"}], "sampling_rate": 8000}


def said(name, start, channel=0):
    return {"id": name, "recording_id": "r", "start": start, "duration": 0.5, "channel": channel, "text": name}


def cut(start, *supervisions, **recording):
    stretch = {"id": "c", "start": start, "duration": 2, "channel": supervisions[0]["channel"] if supervisions else 0}
    return stretch | {"supervisions": supervisions, "recording": RECORDING | recording, "type": "MonoCut"}


def test_lhotses_supervisions_count_from_their_cut_and_once_each(write):
    padding = {"cut": {"duration": 1, "type": "PaddingCut"}, "type": "PaddingCut"}
    padded = {"tracks": [{"cut": cut(3, said("so", 0)), "type": "MonoCut"}, padding], "type": "MixedCut"}
    cuts = [cut(1, said("hi", 0.25), said("ho", 1.75)), cut(3, said("ho", -0.25)), padded]
    wanted = [("a.wav", (1.25, 1.75), "hi"), ("a.wav", (2.75, 3.25), "ho"), ("a.wav", (3, 3.5), "so")]
    assert heard(write("cuts.jsonl.gz", cuts)) == wanted


def test_lhotses_channels(write):
    sources = [RECORDING["sources"][0], {"type": "file", "channels": [1, 2], "source": "b.wav"}]
    assert heard(write("cuts.jsonl", [cut(0, said("hi", 0, 2), sources=sources)])) == [("b.wav", (0, 0.5, 1), "hi")]


def test_lhotses_recordings_and_supervisions(write):
    pair = write("x_supervisions_dev.jsonl.gz", [said("hi", 1)]), write("x_recordings_dev.jsonl.gz", [RECORDING])
    for path in pair:
        assert heard(path) == [("a.wav", (1, 1.5), "hi")] and set(pair) < set(files_of(read_manifest(path)))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (cut(0, said("hi", 0), transforms=[{"name": "Speed"}]), "changed by Speed"),
        (cut(0, said("hi", 0), sources=[{"type": "command", "channels": [0], "source": "true"}]), "never run"),
        ({"tracks": 2 * [{"cut": cut(0, said("hi", 0))}], "type": "MixedCut"}, "a mix of 2 cuts"),
        (cut(0), "no supervisions"),
        (cut(0, said("hi", 0), sources=3), "not as lhotse writes it"),
    ],
)
def test_cuts_that_are_not_a_stretch_of_a_file_are_refused(write, row, message):
    with pytest.raises(PortamentoError, match=message):
        heard(write("cuts.jsonl", [row]))


def test_librispeechs_folders(write, tmp_path):
    for chapter in ("1/2", "1/3"):
        name = chapter.replace("/", "-")
        write(f"dev/{chapter}/{name}.trans.txt", f"{name}-0000 HI THERE\n")
        write(f"dev/{chapter}/{name}-0000.flac", "")
    assert heard(tmp_path) == [(f"1-{n}-0000.flac", WHOLE, "HI THERE") for n in (2, 3)]
    assert heard(tmp_path / "dev/1/3/1-3.trans.txt") == heard(tmp_path)[1:]
    write("dev/1/3/1-3-0001.flac", "")
    with pytest.raises(PortamentoError, match="no transcript for 1-3-0001"):
        heard(tmp_path)


def test_hugging_faces_audio_folders(write, tmp_path):
    write("test/metadata.csv", "file_name,transcription\ndata/a.wav,hi\n")
    write("train/metadata.jsonl", [{"file_name": "b.wav", "transcription": "ho"}])
    assert [one.audio for one in read_manifest(tmp_path)] == [tmp_path / "test/data/a.wav", tmp_path / "train/b.wav"]
    assert heard(tmp_path / "train") == [("b.wav", WHOLE, "ho")]
    write("valid/metadata.parquet", "PAR1")
    with pytest.raises(PortamentoError, match="as CSV or JSON lines"):
        heard(tmp_path)


def test_fairseqs_lines_go_by_their_order(write, tmp_path):
    listing = write("lists/dev.tsv", f"{tmp_path}\n" + 3 * "a.wav\t32000\n")
    with pytest.raises(PortamentoError, match=re.escape("no dev.wrd beside it")):
        heard(listing)
    write("lists/dev.ltr", "H I | O |\n|\nA |\n")
    assert [text for *_, text in heard(listing)] == ["HI O", "", "A"]
    labels = write("lists/dev.wrd", "# 1\n\nA\n")
    assert heard(listing) == heard(labels) == [("a.wav", WHOLE, text) for text in ("# 1", "", "A")]
    assert labels in files_of(read_manifest(listing))
    write("lists/dev.wrd", "A\nB\n")
    with pytest.raises(PortamentoError, match=r"2 lines, and dev\.tsv lists 3"):
        heard(listing)


def test_a_gzip_that_is_cut_or_too_large_is_refused(write, monkeypatch):
    path = write("m.csv.gz", "path,text\n" + 99 * "a.wav,hi\n")
    with monkeypatch.context() as patch, pytest.raises(PortamentoError, match="Give a part"):
        patch.setattr(text_files, "LISTING_BYTES", 500)
        heard(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(PortamentoError, match="not a whole gzip"):
        heard(path)


@pytest.mark.parametrize("text", ["สวัสดี", "ສະບາຍດີ", "សួស្តី", "မင်္ဂလာပါ", "བཀྲཤིས", "𠮷野家", "こんにちは"])
def test_scripts_with_no_spaces_are_counted_by_character(text):
    assert words(text) == words(f"{text[:2]}\u200b {text[2:]}។") == list(text)


def test_scripts_with_spaces_are_counted_by_word():
    assert words("नमस्ते दुनिया, 안녕 하세요! Sil\u00adben") == ["नमस्ते", "दुनिया", "안녕", "하세요", "silben"]


@pytest.mark.parametrize(
    "names",
    [
        "timestart,timeend",
        "STARTSECS,ENDSECS",
        "fromtime,totime",
        "tbeg,tend",
        "btime,etime",
        "t_min,t_max",
        "tMin,tMax",
        "t_0,t_1",
    ],
)
def test_names_of_times_that_are_short_or_run_together(write, names):
    assert heard(write("list.csv", f"path,{names},text\na.wav,1,2,hi")) == [("a.wav", (1, 2), "hi")]


@pytest.mark.parametrize(
    "cells",
    [
        *(
            dict(zip(names.split(), (1, 2), strict=True))
            for names in ("st ed", "s e", "startpos endpos", "Anfang Ende")
        ),
        {"start1": 1},
        {"startframe": 100},
        {"range": "1.0-2.0"},
        {"segment": [1, 2]},
    ],
)
def test_less_usual_times_are_not_skipped(write, cells):
    with pytest.raises(PortamentoError, match="looks like a time"):
        read_manifest(write("list.jsonl", [{"path": "a.wav", "text": "hi"} | cells]))


def test_lookalikes_of_times_are_let_be(write):
    cells = {"age_range": "20-30", "segment": 3, "beginner": 1, "stopwords": 2, "started": "2024-01-02"}
    assert heard(write("list.jsonl", [{"path": "a.wav", "text": "hi"} | cells])) == [("a.wav", WHOLE, "hi")]


@pytest.mark.parametrize("channel", ["R", "1.0"])
def test_other_spellings_of_a_channel(write, channel):
    assert heard(write("list.csv", f"path,channel,text\na.wav,{channel},hi")) == [("a.wav", (0, None, 1), "hi")]


def test_a_files_name_is_not_a_transcript(write):
    with pytest.raises(PortamentoError, match="names of files"):
        read_manifest(write("list.csv", "audio,transcript\na.wav,texts/a.txt"))


def test_rows_inside_an_object_are_refused_by_its_key(write):
    with pytest.raises(PortamentoError, match="its keys are data"):
        read_manifest(write("list.json", [{"data": [{"path": "a.wav", "text": "hi"}]}]))


@pytest.mark.parametrize(
    "names",
    ["t_in,t_out", "clip_in,clip_out", "In Point,Out Point", "first_sample,last_sample", "speechstart,speechend"],
)
def test_the_edges_of_a_part_are_not_skipped(write, names):
    with pytest.raises(PortamentoError, match="looks like a time"):
        read_manifest(write("list.csv", f"path,{names},text\na.wav,1,2,hi"))


def test_times_in_a_cell_of_json(write):
    table = 'path\ttext\tsegment\na.wav\thi\t{"start": 1, "end": 2, "checked": true}'
    assert heard(write("list.tsv", table)) == [("a.wav", (1, 2), "hi")]


def test_a_moved_corpus_keeps_its_folders(write, tmp_path):
    other = write("two/a.wav", "")
    listing = write("list.csv", "path,text\n/old/a.wav,hi\n/old/a.wav,hi\nC:\\old\\two\\a.wav,ho\n")
    assert [one.audio for one in read_manifest(listing)] == [tmp_path / "a.wav", tmp_path / "a.wav", other]


def test_an_empty_transcript_gives_way_to_a_filled_one(write):
    listing = write("list.csv", "path,text,transcript,words\na.wav,,hi,1\na.wav,,,0\n")
    assert [text for *_, text in heard(listing)] == ["hi", ""]


@pytest.mark.parametrize("seconds", [3, 3.6])
def test_nemos_duration_cuts_even_a_little(write, seconds):
    listing = write("list.json", [{"audio_filepath": "a.wav", "duration": seconds, "text": "hi"}])
    assert heard(listing) == [("a.wav", (0, seconds), "hi")]


def test_a_gzipped_split_or_chapter_is_read_with_the_others(write, tmp_path):
    write("one/metadata.jsonl.gz", [{"file_name": "b.wav", "text": "hi"}])
    write("three/1-3.trans.txt.gz", "1-3-0 ho\n")
    for name in ("1-2.trans.txt", "1-2.trans.txt.gz"):
        write(f"two/{name}", "1-2-0 so\n")
    assert [text for *_, text in heard(tmp_path)] == ["hi", "ho", "so"]


def test_single_quotes_are_punctuation_and_apostrophes_are_not():
    assert words("he said 'don't go,' and ‘yes’") == ["he", "said", "don't", "go", "and", "yes"]
    assert words("the dogs' bowls, get 'em") == ["the", "dogs'", "bowls", "get", "'em"]
