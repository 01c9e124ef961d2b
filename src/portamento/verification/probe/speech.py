"""Cases made from speech, for a model whose front end is known."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from portamento.model import Arrays, Case, FrontEnd, Lengths, LoadedModel, Runner, Variation
from portamento.speech.audio import Clip, around_the_peak
from portamento.speech.features import fitted, network_inputs
from portamento.tensors import Array
from portamento.verification.probe import trying
from portamento.verification.probe.arrays import PADDED
from portamento.verification.probe.extent import Extent, as_excerpt, extent_of, lengths_that_fit
from portamento.verification.probe.recordings import ALWAYS_WHOLE_SECONDS, ClipWindow, pieces
from portamento.verification.timing import is_constant, shorter

# One value for every model, so that traces made apart have the same inputs.
PROBE_EPS = 1e-7
LONGEST_SECONDS = 30
"""Of a case at the lengths that a model declares. Attention's cost grows with the square of it."""

_BRIEF_SECONDS = 1.5  # enough for a variation, which looks for a kind of fault and not for a rare frame
_ODD_SAMPLES = 137  # leaves a remainder at every usual stride

Feed = Callable[[Sequence[Array], Sequence[str | None]], Arrays]
"""From clips and what they say to one batch of the network's inputs."""


def feed_of(heard: LoadedModel) -> Feed:
    assert heard.front_end is not None
    front_end = replace(heard.front_end, normalize_eps=PROBE_EPS)

    def feed(clips: Sequence[Array], texts: Sequence[str | None]) -> Arrays:
        inputs = network_inputs(front_end, clips)
        return heard.complete(inputs, texts) if heard.complete else inputs

    return feed


class _Sizes:
    """How much speech the reference's layers can be kept on. It is run for that only if a clip may be too long."""

    def __init__(self, reference: Runner, feed: Feed, brief: Array, sample_rate: int, whole: bool) -> None:
        self._reference, self._feed, self._brief, self._whole = reference, feed, brief, whole
        self._always = ALWAYS_WHOLE_SECONDS * sample_rate

    @cached_property
    def extent(self) -> Extent | None:
        return extent_of(self._reference, self._feed([self._brief], [None]))

    @cached_property
    def most_kept(self) -> int:
        fits = lengths_that_fit(self.extent, self._brief.size)[0] if self.extent else sys.maxsize
        return max(fits, self._always, self._brief.size)

    def is_large(self, samples: int) -> bool:
        return not self._whole and samples > self._always and samples > self.most_kept

    @property
    def excerpt(self) -> int:
        assert self.extent is not None
        fits = lengths_that_fit(self.extent, self._brief.size)[1]
        # At the variations' own length, one measurement of the noise serves a later call too.
        return fits if fits > 2 * self._brief.size else self._brief.size


def from_clips(
    clips: Sequence[Clip],
    heard: LoadedModel,
    reference: Runner,
    least_samples: int,
    vary: Collection[Variation],
    whole: bool,
) -> list[Case]:
    """Each clip, a shorter cut if all are of one length, the two shortest as a padded batch, and the variations.

    With `whole`, no clip is cut into windows, and every layer is kept on all of it.
    """
    assert heard.front_end is not None
    feed, rate = feed_of(heard), heard.front_end.sample_rate
    brief = max(min(*_cut_sizes(clips, least_samples, vary), int(_BRIEF_SECONDS * rate)), least_samples)
    speech = around_the_peak(clips[0].samples, brief)
    sizes = _Sizes(reference, feed, speech, rate, whole)
    given = _given(clips, feed, rate, sizes, whole)
    if given[0][0].outputs_only:
        samples = around_the_peak(given[0][1].samples, sizes.excerpt)
        excerpt = as_excerpt(Case("", feed([samples], [None]), length=samples.size), given[0][0].name)
        given.insert(0, (excerpt, Clip(excerpt.name, samples)))
    cases = [case for case, _ in given]
    kept = {case.name: clip for case, clip in given if not case.outputs_only}
    if len({clip.samples.size for clip in kept.values()}) == 1 and {"length", "batch"} & set(vary):
        first = given[0][1]
        size = shorter(first.samples.size)
        how, samples = ("cut", first.samples[:size]) if size >= least_samples else ("twice", np.tile(first.samples, 2))
        name = f"{first.name}, {how}"
        kept[name] = replace(first, samples=samples, text=None)
        variation: Variation = "length" if "length" in vary else "batch"
        cases.append(Case(name, feed([samples], [None]), variation=variation, length=samples.size))
    if "batch" in vary:
        by_length = {clip.samples.size: name for name, clip in kept.items()}
        items = [by_length[size] for size in sorted(by_length)[1::-1]]
        inputs = feed([kept[name].samples for name in items], [kept[name].text for name in items])
        cases.append(Case(PADDED, inputs, tuple(items), "batch", length=kept[items[0]].samples.size))
        inputs = feed([speech, other_speech(speech)], [None, None])
        cases.append(Case("a batch of different items", inputs, variation="batch", extreme=True, length=brief))
    cases += brief_variations(speech, lambda samples: feed([samples], [None]), heard.front_end, vary)
    if "length" in vary:
        longest = max(case.length for case in cases)
        cases += _long(clips[0].samples, feed, reference, brief, sizes.extent, longest)
    return cases


def _cut_sizes(clips: Sequence[Clip], least_samples: int, vary: Collection[Variation]) -> set[int]:
    """Those of the clips, and of the cut that is added if they are all of one."""
    sizes = {clip.samples.size for clip in clips}
    if len(sizes) == 1 and {"length", "batch"} & set(vary) and shorter(min(sizes)) >= least_samples:
        sizes.add(shorter(min(sizes)))
    return sizes


def _given(clips: Sequence[Clip], feed: Feed, rate: int, sizes: _Sizes, whole: bool) -> list[tuple[Case, Clip]]:
    given = []
    names: set[str] = set()
    for number, clip in enumerate(clips, 1):
        named = replace(clip, name=f"{clip.name} ({number})") if clip.name in names else clip
        names.add(named.name)
        short = whole or clip.samples.size <= ALWAYS_WHOLE_SECONDS * rate
        for piece in [ClipWindow(named)] if short else pieces(named, rate, sizes.most_kept):
            name, samples, text = piece.clip.name, piece.clip.samples, piece.clip.text
            case = Case(name, feed([samples], [text]), text=text, length=samples.size, window_of=piece.window_of)
            given.append((replace(case, outputs_only=sizes.is_large(samples.size)), piece.clip))
    # Layers are paired on the first case, which a window of silence can't do.
    given.sort(key=lambda item: is_constant(item[1].samples))
    return given


def other_speech(speech: Array) -> Array:
    return np.asarray(speech[::-1] * np.float32(0.4))


def brief_variations(
    speech: Array, feed: Callable[[Array], Arrays], front_end: FrontEnd, vary: Collection[Variation]
) -> Iterator[Case]:
    gains = {trying.SILENCE: 0.0}
    if not front_end.normalize:
        gains |= {trying.QUIET: trying.QUIET_GAIN, trying.LOUD: trying.loud_gain(speech)}
    for name, gain in gains.items() if "level" in vary else ():
        yield Case(name, feed(speech * np.float32(gain) + 0), variation="level", extreme=True, length=speech.size)
    if "repeat" in vary:
        earlier = (feed(other_speech(speech)),)
        yield Case(
            trying.SECOND_CALL, feed(speech), variation="repeat", earlier=earlier, extreme=True, length=speech.size
        )


def _long(
    speech: Array, feed: Feed, reference: Runner, brief: int, extent: Extent | None, longest: int
) -> Iterator[Case]:
    def resized(length: int) -> Arrays:
        return feed([np.resize(np.concatenate([speech, other_speech(speech)]), length)], [None])

    length = trying.longest_cheap(reference, resized, brief, extent, trying.LONGEST_SAMPLES, at_least=2 * longest)
    if length:
        yield Case(trying.LONG, resized(length), variation="length", extreme=True, length=length)


def at_lengths(
    clips: Sequence[Clip],
    front_end: FrontEnd,
    lengths: Lengths,
    reference: Runner,
    vary: Collection[Variation],
    whole: bool,
) -> list[Case]:
    """For a model that declares its lengths: each clip as it would be fed, and then speech of the extreme lengths."""
    front_end = replace(front_end, normalize_eps=PROBE_EPS)
    cases = []
    for number, clip in enumerate(clips, 1):
        size = lengths.nearest(clip.samples.size)
        name = f"{clip.name} ({number})" if len(clips) > 1 else clip.name
        if size != clip.samples.size:
            name += ", cut" if size < clip.samples.size else ", padded"
        text = clip.text if size >= clip.samples.size else None
        cases.append(Case(name, {"audio": fitted(front_end, clip.samples, lengths)}, text=text, length=size))
    speech = np.concatenate([clip.samples for clip in clips])
    most = LONGEST_SECONDS * front_end.sample_rate
    between = ((lengths.least + lengths.default) // 2 + _ODD_SAMPLES - 1) | 1
    for size in dict.fromkeys(map(lengths.nearest, (lengths.least, lengths.default, between, most))):
        if "length" in vary and size <= most and all(case.length != size for case in cases):
            inputs = network_inputs(front_end, [around_the_peak(speech, size)])
            cases.append(Case(f"{size:,} samples", inputs, variation="length", length=size))
    brief = around_the_peak(speech, lengths.nearest(int(_BRIEF_SECONDS * front_end.sample_rate)))

    def feed(clips: Sequence[Array], _: Sequence[str | None]) -> Arrays:
        return network_inputs(front_end, clips)

    sizes = _Sizes(reference, feed, brief, front_end.sample_rate, whole)
    cases = [replace(case, outputs_only=sizes.is_large(case.length)) for case in cases]
    if cases[0].outputs_only:
        cases.insert(0, as_excerpt(Case("", feed([brief], [None]), length=brief.size), cases[0].name))
    return [*cases, *brief_variations(brief, lambda samples: feed([samples], [None]), front_end, vary)]
