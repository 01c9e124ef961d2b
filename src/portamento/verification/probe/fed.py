"""Cases made from recordings, for a model that takes a waveform and has no known front end."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from portamento.model import Case, Runner, Variation
from portamento.speech.audio import BUNDLED, Clip, around_the_peak
from portamento.speech.calibration import spread
from portamento.verification.probe.arrays import GIVEN, from_inputs
from portamento.verification.probe.extent import extent_of, lengths_that_fit
from portamento.verification.probe.recordings import ClipWindow, pieces
from portamento.verification.probe.waveforms import Feed
from portamento.verification.timing import is_constant

MOST_WINDOWS = 16
"""Of one recording, for a model of a fixed length. A frame of 32 ms would otherwise make thousands of cases."""
_BUNDLED_WINDOWS = 3


@dataclass(frozen=True)
class Fed:
    cases: list[Case]
    notes: list[str]


def _windows(clip: Clip, size: int) -> list[ClipWindow]:
    """Windows that cover it, the loudest first. The last one ends where the clip does."""
    if clip.samples.size <= size:
        name = clip.name if clip.samples.size == size else f"{clip.name}, repeated"
        return [
            ClipWindow(Clip(name, around_the_peak(clip.samples, size) if clip.samples.size < size else clip.samples))
        ]
    starts = [min(start, clip.samples.size - size) for start in range(0, clip.samples.size, size)]
    loudest = starts[int(np.abs(clip.samples).argmax()) // size]
    others = spread(
        [start for start in starts if start != loudest],
        (_BUNDLED_WINDOWS if clip.name == BUNDLED else MOST_WINDOWS) - 1,
    )
    return [
        ClipWindow(Clip(f"{clip.name}, from sample {start:,}", clip.samples[start : start + size]), clip.name)
        for start in (loudest, *others)
    ]


def _pieces(clips: Sequence[Clip], feed: Feed, sample_rate: int) -> Iterator[ClipWindow]:
    names = [clip.name for clip in clips]
    for number, clip in enumerate(clips, 1):
        if names.count(clip.name) > 1:
            clip = replace(clip, name=f"{clip.name} ({number})")
        if feed.fixed:
            yield from _windows(clip, feed.fixed)
            continue
        for piece in pieces(clip, sample_rate, 0):
            padded = np.pad(piece.clip.samples, (0, -piece.clip.samples.size % feed.multiple))
            yield replace(piece, clip=replace(piece.clip, samples=padded))


def from_recordings(
    clips: Sequence[Clip],
    feed: Feed,
    sample_rate: int,
    reference: Runner,
    vary: Collection[Variation],
    both: Sequence[Runner] | None,
) -> Fed:
    """Every recording, and the variations of the first. With `both` as None, all layers are kept on all of them."""
    first, *rest = sorted(_pieces(clips, feed, sample_rate), key=lambda piece: is_constant(piece.clip.samples))
    varied = [_named(case, first) for case in from_inputs(feed.inputs(first.clip.samples), reference, vary, both)]
    extent = extent_of(reference, varied[0].inputs) if both and rest and not feed.fixed else None
    most_kept = lengths_that_fit(extent, varied[0].length or first.clip.samples.size)[0] if extent else None
    others = [
        Case(
            piece.clip.name,
            feed.inputs(piece.clip.samples),
            length=piece.clip.samples.size,
            outputs_only=most_kept is not None and piece.clip.samples.size > most_kept,
            window_of=piece.window_of,
        )
        for piece in rest
    ]
    # What the user gave is run before what we made of it.
    place = max((index for index, case in enumerate(varied, 1) if not case.derived), default=0)
    return Fed([*varied[:place], *others, *varied[place:]], list(_notes(clips, feed)))


def _named(case: Case, piece: ClipWindow) -> Case:
    name = piece.clip.name
    if case.excerpt_of == GIVEN:
        return replace(case, name=case.name.replace(GIVEN, name), excerpt_of=name)
    if case.name == GIVEN:
        return replace(case, name=name, window_of=piece.window_of, length=piece.clip.samples.size)
    return case


def _notes(clips: Sequence[Clip], feed: Feed) -> Iterator[str]:
    if feed.multiple > 1:
        yield f"The model doesn't take every length, so audio was padded to a multiple of {feed.multiple:,} samples."
    for clip in clips if feed.fixed else ():
        if feed.fixed and clip.name != BUNDLED and clip.samples.size > MOST_WINDOWS * feed.fixed:
            yield (
                f"The model takes {feed.fixed:,} samples, so only {MOST_WINDOWS} windows "
                f"spread through {clip.name} were run, each by itself."
            )
