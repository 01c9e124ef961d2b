"""Let a runtime write its own text, and say whether a user would get the reference's."""

from portamento.model import Divergence, Outcome
from portamento.model.findings import PASSED, failed
from portamento.speech import error_rates
from portamento.speech.audio import Clip
from portamento.verification.decoding.logits import DECODING
from portamento.verification.decoding.texts import Text, WindowDecoding, spelled

# Shares of the words. A runtime's own padding changes a word here and there, and not most of them.
_HEARS_IT = 0.25
_LOSES_IT = 0.75


def check_opening(wanted: Text, runtime: WindowDecoding) -> Divergence | None:
    found = runtime.decoder.opening(wanted.prompt)
    if found == wanted.opening:
        return None
    evidence = f"{runtime.decoder.description} starts with the tokens {found}, and the reference with {wanted.opening}."
    fix = "Convert it again, for a runtime that reads the ids from the model's files."
    return Divergence("vocabulary", "shifted special tokens", fix, (evidence,), case=wanted.name)


def check_text(reference: WindowDecoding, wanted: Text, runtime: WindowDecoding, found: Text, tie: float) -> Outcome:
    """For a runtime whose forced logits are the reference's, to within `tie`."""
    pairs = enumerate(zip(wanted.written, found.written, strict=False))
    place = next((place for place, (one, other) in pairs if one != other), None)
    if place is None:
        if found.written or not wanted.written:
            return PASSED
        return failed(_decodes_otherwise(runtime, wanted, "It wrote nothing."))
    right, taken = wanted.written[place], found.written[place]
    logits = reference.logits(wanted)[place].copy()
    logits[taken] += tie
    before = wanted.written[:place]
    if reference.decoder.choose(logits, before, wanted.prompt) == taken:
        return PASSED
    name = runtime.decoder.description
    if runtime.decoder.choose(logits, before, wanted.prompt) == taken:
        return Outcome("passed", notes=(f"{name} suppresses other tokens than the reference, which changes a text.",))
    # Each runtime has its own rules for which time may follow which.
    if wanted.prompt.timestamps and place and max(right, taken) > runtime.decoder.end:
        return Outcome("passed", notes=(f"{name} has the reference's logits, and its own rules for timestamps.",))
    evidence = f"After {place} tokens it writes {taken}, where its logits and its settings give {right}."
    return failed(_decodes_otherwise(runtime, wanted, evidence))


def _decodes_otherwise(runtime: WindowDecoding, wanted: Text, evidence: str) -> Divergence:
    fix = f"Its forced logits are right, so check the settings that {runtime.decoder.description} decodes with."
    return Divergence(DECODING, "another text", fix, (evidence,), case=wanted.name)


def _share_wrong(wanted: str, found: str) -> float:
    words = error_rates.words(wanted)
    return error_rates.errors(words, error_rates.words(found)) / max(len(words), 1)


def check_pipeline(runtime: WindowDecoding, clip: Clip, decoded: Text) -> Outcome:
    """From samples to text, as the runtime's users call it. `decoded` is what it wrote on the reference's features."""
    decoder = runtime.decoder
    heard = decoder.transcribe(clip.samples, decoded.prompt.language).strip()
    expected = spelled(decoder, decoded.written)
    finished = decoded.written[-1:] == [decoder.end]
    if not finished or not _share_wrong(expected, heard):
        return PASSED
    said = f'With its own features and prompt, {decoder.description} hears "{heard}".'
    knows_the_words = clip.text is not None and _share_wrong(clip.text, expected) <= _HEARS_IT
    if knows_the_words and _share_wrong(expected, heard) > _LOSES_IT:
        fix = "The network is right, so check the files that the runtime takes its features and its tokenizer from."
        evidence = (said, f'On the reference\'s features it hears "{expected}".')
        return failed(Divergence(DECODING, "the runtime's own pipeline", fix, evidence, case=clip.name))
    return Outcome("passed", notes=(f"{said} Runtimes pad a short clip in their own ways, which can change words.",))
