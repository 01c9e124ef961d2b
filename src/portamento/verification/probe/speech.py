"""Cases made from speech, for a model whose front end is known."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from portamento.model import Arrays, Case, FrontEnd, Lengths, LoadedModel, Runner, Variation
from portamento.speech.audio import Clip, around_the_peak
from portamento.speech.features import fitted, network_inputs
from portamento.tensors import Array
from portamento.verification.probe import trying
from portamento.verification.probe.arrays import PADDED
from portamento.verification.timing import shorter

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


def from_clips(
    clips: Sequence[Clip], heard: LoadedModel, reference: Runner, least_samples: int, vary: Collection[Variation]
) -> list[Case]:
    """Each clip, a shorter cut if all are of one length, the two shortest as a padded batch, and the variations."""
    assert heard.front_end is not None
    feed = feed_of(heard)
    named: dict[str, Clip] = {}
    for number, clip in enumerate(clips, 1):
        named[f"{clip.name} ({number})" if clip.name in named else clip.name] = clip
    cases = [
        Case(name, feed([clip.samples], [clip.text]), text=clip.text, length=clip.samples.size)
        for name, clip in named.items()
    ]
    first = clips[0]
    if len({clip.samples.size for clip in clips}) == 1 and {"length", "batch"} & set(vary):
        size = shorter(first.samples.size)
        how, samples = ("cut", first.samples[:size]) if size >= least_samples else ("twice", np.tile(first.samples, 2))
        name = f"{first.name}, {how}"
        named[name] = replace(first, samples=samples, text=None)
        variation: Variation = "length" if "length" in vary else "batch"
        cases.append(Case(name, feed([samples], [None]), variation=variation, length=samples.size))
    by_length = {clip.samples.size: name for name, clip in named.items()}
    brief = max(min(*by_length, int(_BRIEF_SECONDS * heard.front_end.sample_rate)), least_samples)
    speech = around_the_peak(first.samples, brief)
    if "batch" in vary:
        items = [by_length[size] for size in sorted(by_length)[1::-1]]
        inputs = feed([named[name].samples for name in items], [named[name].text for name in items])
        cases.append(Case(PADDED, inputs, tuple(items), "batch", length=named[items[0]].samples.size))
        inputs = feed([speech, _other(speech)], [None, None])
        cases.append(Case("a batch of different items", inputs, variation="batch", extreme=True, length=brief))
    cases += brief_variations(speech, lambda samples: feed([samples], [None]), heard.front_end, vary)
    if "length" in vary:
        cases += _long(first.samples, feed, reference, brief, max(by_length))
    return cases


def _other(speech: Array) -> Array:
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
        earlier = (feed(_other(speech)),)
        yield Case(
            trying.SECOND_CALL, feed(speech), variation="repeat", earlier=earlier, extreme=True, length=speech.size
        )


def _long(speech: Array, feed: Feed, reference: Runner, brief: int, longest: int) -> Iterator[Case]:
    def resized(length: int) -> Arrays:
        return feed([np.resize(np.concatenate([speech, _other(speech)]), length)], [None])

    length = trying.longest_cheap(reference, resized, brief, trying.LONGEST_SAMPLES, 1, at_least=2 * longest)
    if length:
        yield Case(trying.LONG, resized(length), variation="length", extreme=True, length=length)


def at_lengths(clips: Sequence[Clip], front_end: FrontEnd, lengths: Lengths, vary: Collection[Variation]) -> list[Case]:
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
    return [*cases, *brief_variations(brief, lambda samples: network_inputs(front_end, [samples]), front_end, vary)]
