"""Word times as CTM and Praat's TextGrid, and subtitles as SRT and WebVTT."""

import html
import re
from collections.abc import Sequence

from portamento.speech.align import Word
from portamento.speech.captions import Cue

# SRT has no escapes. Players read <i> as markup, --> as a time line, and whatever is in braces as a command.
_IN_SRT = str.maketrans({"<": "&lt;", ">": "&gt;", "{": "｛", "}": "｝"})
_BREAK_OR_SPACE = re.compile(r"\\(?=[Nnh])")


def ctm(name: str, words: Sequence[Word]) -> str:
    name = "_".join(name.split())
    return "".join(f"{name} 1 {w.start:.3f} {w.end - w.start:.3f} {w.word} {w.score:.3f}\n" for w in words)


def srt(cues: Sequence[Cue]) -> str:
    blocks = []
    for number, cue in enumerate(cues, 1):
        text = _BREAK_OR_SPACE.sub("＼", cue.text.translate(_IN_SRT))
        blocks.append(f"{number}\n{_clock(cue.start, ',')} --> {_clock(cue.end, ',')}\n{text}\n\n")
    return "".join(blocks)


def vtt(cues: Sequence[Cue]) -> str:
    blocks = ["WEBVTT\n\n"]
    for cue in cues:
        # Some players take SRT's commands here too.
        text = html.escape(cue.text, quote=False).replace("{\\", "{&#92;")
        blocks.append(f"{_clock(cue.start, '.')} --> {_clock(cue.end, '.')}\n{text}\n\n")
    return "".join(blocks)


def _clock(seconds: float, decimal_mark: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{thousandths:03}"


def textgrid(words: Sequence[Word], seconds: float) -> str:
    """Praat wants the intervals to cover the whole tier, so pauses are intervals with no text."""
    intervals = []
    now = 0.0
    for word in words:
        if word.start > now:
            intervals.append((now, word.start, ""))
        intervals.append((word.start, word.end, word.word))
        now = word.end
    if seconds > now:
        intervals.append((now, seconds, ""))
    extent = ["xmin = 0", f"xmax = {intervals[-1][1]}"]
    lines = [
        'File type = "ooTextFile"',
        'Object class = "TextGrid"',
        "",
        *extent,
        "tiers? <exists>",
        "size = 1",
        "item []:",
    ]
    tier = ['class = "IntervalTier"', 'name = "words"', *extent, f"intervals: size = {len(intervals)}"]
    for number, (start, end, text) in enumerate(intervals, 1):
        quoted = text.replace('"', '""')
        tier += [f"intervals [{number}]:", f"    xmin = {start}", f"    xmax = {end}", f'    text = "{quoted}"']
    return "\n".join([*lines, "    item [1]:", *(f"        {line}" for line in tier), ""])
