"""`evaluate`, for the terminal."""

from rich.console import Console

from portamento.measure.scores import Evaluation
from portamento.report.table import print_table
from portamento.report.text import count, section, size


def print_evaluation(console: Console, found: Evaluation) -> None:
    rows = [
        (f"{n}. {one.model}", f"{one.wer:.2%}", f"{one.cer:.2%}", f"{one.speed:.1f}x", size(one.bytes))
        for n, one in enumerate(found.models, 1)
    ]
    print_table(console, ("Model", "WER", "CER", "real time", "size"), rows)
    console.print()
    scored = f"{count(found.utterances, 'utterance')}, {count(found.models[0].words, 'word')}"
    if found.resumed:
        scored += f"; {found.resumed:,} results from an interrupted run"
    section(console, "Scored", [scored])
    differences = [
        f"{n} against 1: {100 * d.wer:+.2f} points of WER (95% interval {100 * d.low:+.2f} to {100 * d.high:+.2f})"
        for n, one in enumerate(found.models, 1)
        if (d := one.difference)
    ]
    section(console, "Difference", differences)
    section(console, "Assumed", found.notes)
    skipped = [f"{one.key}: {one.reason}" for one in found.unreadable]
    section(console, "Unreadable", [f"{count(len(skipped), 'clip')}, not scored:", *skipped] if skipped else [])
    for one in found.disagreements[:3]:
        section(
            console,
            "Furthest",
            [one.key, f"said: {one.reference}", *(f"{n}:    {text}" for n, text in enumerate(one.texts, 1))],
        )
