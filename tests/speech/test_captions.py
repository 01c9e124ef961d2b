"""Words grouped into subtitle lines, and those lines as FFmpeg's own decoders read them."""

import html
from itertools import pairwise

import av
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import refusal

from portamento.report import timings
from portamento.speech.align import Word
from portamento.speech.captions import MOST_COLUMNS, MOST_SECONDS, Cue, in_lines


def lines_of(text, pause_before=()):
    """Each word takes 0.3 seconds, and those with no letter get no times."""
    words = []
    now = 0.0
    for token in filter(lambda token: any(map(str.isalpha, token)), text.split()):
        now += 2.0 if token in pause_before else 0.0
        words.append(Word(token, now, now + 0.25, 1.0))
        now += 0.3
    return [line.text for line in in_lines(words, text, now)]


def test_a_line_ends_with_a_sentence_or_at_a_pause():
    found = lines_of('He met Dr. Who. "Really?" she asked and waited', pause_before=["and"])
    assert found == ["He met Dr. Who.", '"Really?"', "she asked", "and waited"]


def test_a_long_sentence_leaves_no_word_alone():
    found = lines_of("The young singer glides from one note to another")
    assert found == ["The young singer glides", "from one note to another"]


def test_words_with_no_times_are_still_in_the_lines():
    assert lines_of("1 came in 2024. 30 more — 7") == ["1 came in 2024.", "30 more — 7"]
    assert lines_of("Steps. 1. Open it. « Oui ! » Non") == ["Steps.", "1. Open it.", "« Oui ! »", "Non"]


_TOKENS = st.from_regex(r"[a-z]{1,12}[.,?]?|[0-9]{1,2}", fullmatch=True)


@given(st.lists(st.tuples(_TOKENS, st.floats(0, 1), st.floats(0.02, 1.5)), max_size=60))
def test_lines_hold_every_word_in_order_and_never_overlap(spoken):
    spoken = [("first", 0.0, 0.1), *spoken]
    words = []
    now = 0.0
    for token, pause, seconds in spoken:
        if not token.isdecimal():
            words.append(Word(token, now + pause, now + pause + seconds, 1.0))
            now = words[-1].end
    text = " ".join(token for token, _, _ in spoken)
    lines = in_lines(words, text, now)
    assert " ".join(line.text for line in lines) == text
    assert all(0 < line.end - line.start <= MOST_SECONDS for line in lines)
    assert all(len(line.text) <= MOST_COLUMNS for line in lines if not any(map(str.isdecimal, line.text)))
    assert all(before.end <= after.start for before, after in pairwise(lines)) and lines[-1].end <= now


@pytest.mark.parametrize("form", ["srt", "vtt"])
@pytest.mark.parametrize("text", [r"{\an8}up", "<i>a</i>", "a --> b", "{y:i}a", "R&D"])
def test_text_stays_text_in_a_player(tmp_path, form, text):
    path = tmp_path / f"talk.{form}"
    path.write_text(getattr(timings, form)([Cue(text, 1.5, 3601.25), Cue("next", 3602, 3603)]), encoding="utf-8")
    with av.open(str(path)) as container:
        packets = [packet for packet in container.demux() if packet.size]
        assert [float(packet.pts * packet.time_base) for packet in packets] == [1.5, 3602]
        assert float(packets[0].duration * packets[0].time_base) == 3599.75
        shown = packets[0].decode()[0].ass.decode().split(",", 8)[-1]
    assert "{\\an" not in shown and "{\\i" not in shown
    visible = html.unescape(shown.replace("\\{{}", "{").replace("\\{", "{").replace("\\}", "}"))
    assert visible.replace("｛", "{").replace("｝", "}") == text


def test_lines_are_refused_for_a_format_that_has_none():
    assert "--format srt or vtt" in refusal("align", "model", "talk.wav", "--text", "a", "--lines", "--format", "ctm")
