"""Cases for a model that writes its text token by token: speech, with the reference's own tokens forced."""

from collections.abc import Collection, Sequence

from portamento.model import Case, Decoder, Variation
from portamento.speech.audio import Clip


def from_decoder(clips: Sequence[Clip], decoder: Decoder, vary: Collection[Variation]) -> list[Case]:
    cases = []
    for clip in clips:
        features = decoder.features(clip.samples)
        encoded = decoder.encode(features)
        prompt = decoder.prompts(encoded)[0]
        tokens = [*decoder.opening(prompt), *decoder.decode(encoded, prompt, 40)[:-1]]
        cases.append(Case(clip.name, decoder.network_inputs([features], [tokens]), text=clip.text))
    return cases
