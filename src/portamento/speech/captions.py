"""Group timed words into the lines of subtitles."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from portamento.speech.align import Word

MOST_COLUMNS = 42  # the usual limit of a broadcast line
MOST_SECONDS = 7.0
PAUSE_SECONDS = 0.8
_LEAST_SECONDS = 1.0  # that a line stays up, if the next leaves it the time
_ENDS_SENTENCE = re.compile(r"[.!?…。！？।؟][ \"'”“’»«)\]」]*$")
_CLOSING = re.compile(r"[,;:%”’»)\]」]+")
_ABBREVIATION = re.compile(r"(Mr|Mrs|Ms|Dr|St|Prof|vs|No|[A-HJ-Z])\.|(\w\.){2,}")


@dataclass(frozen=True)
class Cue:
    text: str
    start: float
    """In seconds."""
    end: float


def each_word(words: Sequence[Word]) -> list[Cue]:
    return [Cue(word.word, word.start, word.end) for word in words]


def in_lines(words: Sequence[Word], text: str, seconds: float) -> list[Cue]:
    """`text` is what was aligned, and `seconds` the recording's length. A line ends with a sentence or at a pause."""
    runs: list[list[Cue]] = []
    for word in _with_untimed(words, text):
        if runs and not _breaks_between(runs[-1][-1], word):
            runs[-1].append(word)
        else:
            runs.append([word])
    lines = [line for run in runs for line in _split(run)]
    limits = [*(line.start for line in lines[1:]), seconds]
    return [
        Cue(line.text, line.start, max(line.end, min(line.start + _LEAST_SECONDS, limit)))
        for line, limit in zip(lines, limits, strict=True)
    ]


def _with_untimed(words: Sequence[Word], text: str) -> list[Cue]:
    """A number or a dash has no times, and is still read. It joins the next word, or at a sentence's end the last."""
    cues: list[Cue] = []
    waiting: list[str] = []
    for token in unicodedata.normalize("NFC", text).split():
        waiting.append(token)
        if len(cues) < len(words) and token == (word := words[len(cues)]).word:
            cues.append(Cue(" ".join(waiting), word.start, word.end))
            waiting = []
        elif cues and (len(cues) == len(words) or _belongs_after(cues[-1].text, token)):
            cues[-1] = Cue(" ".join([cues[-1].text, *waiting]), cues[-1].start, cues[-1].end)
            waiting = []
    return cues


def _belongs_after(word: str, untimed: str) -> bool:
    """A `2.` that follows a full stop numbers the next sentence."""
    ends_it = _ENDS_SENTENCE.search(untimed) and not _ENDS_SENTENCE.search(word)
    return bool(ends_it or _CLOSING.fullmatch(untimed))


def _breaks_between(word: Cue, following: Cue) -> bool:
    ends_sentence = _ENDS_SENTENCE.search(word.text) and not _ABBREVIATION.fullmatch(word.text.split()[-1])
    return bool(ends_sentence) or following.start - word.end >= PAUSE_SECONDS


def _split(words: list[Cue]) -> list[Cue]:
    """Into lines of about equal length, so that none is one word left over."""
    lines = []
    while words:
        count = _first_line(words)
        lines.append(_joined(words[:count]))
        words = words[count:]
    return lines


def _first_line(words: list[Cue]) -> int:
    """How many words it has."""
    fitting = 1
    while fitting < len(words) and _fits(words[: fitting + 1]):
        fitting += 1
    if fitting == len(words):
        return fitting
    # Each word has a column or more, so a longer rest than this needs more than one other line.
    nearby = words[: fitting + MOST_COLUMNS]
    two_lines = [count for count in range(1, fitting + 1) if nearby == words and _fits(words[count:])]
    choices = two_lines or range(fitting // 2 + 1, fitting + 1)
    if after_commas := [count for count in choices if _has_comma(words[count - 1])]:
        return after_commas[-1]
    middle = _columns(_joined(nearby).text) / 2
    return min(two_lines, key=lambda count: abs(_columns(_joined(words[:count]).text) - middle), default=fitting)


def _has_comma(word: Cue) -> bool:
    return word.text[-1] in ",;:，、"


def _fits(words: Sequence[Cue]) -> bool:
    line = _joined(words)
    return _columns(line.text) <= MOST_COLUMNS and line.end - line.start <= MOST_SECONDS


def _joined(words: Sequence[Cue]) -> Cue:
    return Cue(" ".join(word.text for word in words), words[0].start, words[-1].end)


def _columns(text: str) -> int:
    """Chinese, Japanese and Korean characters take two."""
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)
