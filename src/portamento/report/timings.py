"""Word times as CTM, SRT and Praat's TextGrid."""

from collections.abc import Sequence

from portamento.speech.align import Word


def ctm(name: str, words: Sequence[Word], seconds: float) -> str:
    name = "_".join(name.split())
    return "".join(f"{name} 1 {w.start:.3f} {w.end - w.start:.3f} {w.word} {w.score:.3f}\n" for w in words)


def srt(name: str, words: Sequence[Word], seconds: float) -> str:
    def stamp(time: float) -> str:
        whole, thousandths = divmod(round(time * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02},{thousandths:03}"

    # Players read <i> as markup and --> as a time line.
    texts = (w.word.replace("<", "&lt;").replace(">", "&gt;") for w in words)
    cues = zip(words, texts, strict=True)
    return "".join(f"{n}\n{stamp(w.start)} --> {stamp(w.end)}\n{text}\n\n" for n, (w, text) in enumerate(cues, 1))


def textgrid(name: str, words: Sequence[Word], seconds: float) -> str:
    """Praat wants the intervals to cover the whole tier, so pauses are intervals with no text."""
    intervals, now = [], 0.0
    for word in words:
        intervals += [(now, word.start, "")] * (word.start > now) + [(word.start, word.end, word.word)]
        now = word.end
    intervals += [(now, seconds, "")] * (seconds > now)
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


FORMATS = {"ctm": ctm, "srt": srt, "textgrid": textgrid}
