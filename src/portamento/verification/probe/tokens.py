"""Cases for a model that writes its text token by token: windows of speech, with its own tokens forced."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from portamento.model import VARIATIONS, Arrays, Case, Decoder, Runner, Variation
from portamento.speech.audio import Clip
from portamento.tensors import Array
from portamento.verification.probe import trying
from portamento.verification.probe.recordings import ClipWindow, windows
from portamento.verification.probe.speech import other_speech
from portamento.verification.timing import is_constant

# A model that is untrained, or has fallen into a loop, never ends its text. Speech stays below this rate.
_TOKENS_A_SECOND = 10
_LEAST_TOKENS = 16

_LARGE_WEIGHTS = 500_000_000
_TWO_WINDOWS: tuple[Variation, ...] = ("batch", "repeat")


def pieces_for(decoder: Decoder, clips: Sequence[Clip]) -> list[ClipWindow]:
    """Each is at most one window. The first has a signal."""
    found: list[ClipWindow] = []
    for number, clip in enumerate(clips, 1):
        named = replace(clip, name=f"{clip.name} ({number})") if len(clips) > 1 else clip
        found += windows(named, decoder.sample_rate, decoder.window_samples)
    return sorted(found, key=lambda piece: is_constant(piece.clip.samples))


def most_tokens_for(decoder: Decoder, samples: Array) -> int:
    return max(_LEAST_TOKENS, math.ceil(_TOKENS_A_SECOND * samples.size / decoder.sample_rate))


def longest_text(decoder: Decoder, opening: Sequence[int]) -> list[int]:
    """Random tokens, to fill every position after the opening."""
    count = decoder.most_tokens - len(opening)
    return [int(token) for token in np.random.default_rng(0).integers(decoder.text_tokens, size=count)]


def too_slow(reference: Runner, vary: Collection[Variation]) -> dict[Variation, str]:
    """The variations that are left out unless they are asked for by name, and why."""
    is_large = sum(tensor.size for tensor in reference.weights().values()) > _LARGE_WEIGHTS
    if not is_large or set(vary) != set(VARIATIONS):
        return {}
    return dict.fromkeys(_TWO_WINDOWS, "on so large a model, it is tried only if --vary names it")


def from_decoder(clips: Sequence[Clip], decoder: Decoder, vary: Collection[Variation], whole: bool) -> list[Case]:
    """With `whole`, the layers of the variations are kept too. A window's layers are large, however short its clip."""
    cases = []
    texts = []
    pieces = pieces_for(decoder, clips)
    for piece in pieces:
        clip = piece.clip
        features = decoder.features(clip.samples)
        encoded = decoder.encode(features)
        prompt = decoder.prompts(encoded)[0]
        written = decoder.decode(encoded, prompt, most_tokens_for(decoder, clip.samples))
        texts.append((decoder.opening(prompt), written[:-1]))
        inputs = decoder.network_inputs([features], [[*texts[-1][0], *texts[-1][1]]])
        cases.append(Case(clip.name, inputs, text=clip.text, length=clip.samples.size, window_of=piece.window_of))
    variations = _variations(decoder, pieces[0].clip.samples, *texts[0])
    wanted = [case for case in variations if case.variation in vary]
    return cases + [replace(case, extreme=True, outputs_only=not whole) for case in wanted]


def _variations(decoder: Decoder, speech: Array, opening: list[int], written: list[int]) -> list[Case]:
    backwards = other_speech(speech)
    full_window = np.resize(np.concatenate([speech, backwards]), decoder.window_samples)
    own = [*opening, *written]
    longest = [*opening, *longest_text(decoder, opening)]
    other = longest[: len(own)]

    def feed(*items: tuple[Array, list[int]]) -> Arrays:
        return decoder.network_inputs([decoder.features(samples) for samples, _ in items], [text for _, text in items])

    batch = feed((speech, own), (backwards, other))
    earlier = (feed((backwards, other)),)
    return [
        Case(
            "a full window with the longest text",
            feed((full_window, longest)),
            variation="length",
            length=full_window.size,
        ),
        Case("a batch of different items", batch, variation="batch", length=speech.size),
        Case(trying.SILENCE, feed((np.zeros_like(speech), own)), variation="level", length=speech.size),
        Case(trying.SECOND_CALL, feed((speech, own)), variation="repeat", earlier=earlier, length=speech.size),
    ]
