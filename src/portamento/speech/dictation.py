"""From a recording of any length to text, with a model that hears a window and writes token by token."""

from dataclasses import dataclass
from pathlib import Path

from portamento.errors import PortamentoError
from portamento.model import CannotRun, Decoder
from portamento.model.decoder import Dictated
from portamento.speech.audio import WHOLE, Span, audio_blocks, bundled_clip, too_short
from portamento.speech.error_rates import is_unspaced
from portamento.speech.pauses import halves, is_silent, pieces_at_pauses
from portamento.tensors import Array

_LEAST_SECONDS = 0.025
"""One frame of features."""
_LEAST_HALVED_SECONDS = 10
"""Nobody says a model's fill of tokens in less, in any script."""


@dataclass(frozen=True)
class HeardText:
    text: str
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Dictation:
    decoder: Decoder
    language: str | None = None
    """As `Decoder.language_of` gives it."""

    def transcribe(self, path: Path, span: Span = WHOLE) -> HeardText:
        rate = self.decoder.sample_rate
        least_samples = round(_LEAST_SECONDS * rate)
        parts: list[HeardText] = []
        for piece in pieces_at_pauses(audio_blocks(path, rate, span), self.decoder.window_samples, rate):
            if len(piece) < least_samples:
                break
            parts.append(self._written(piece, path))
        if not parts:
            raise too_short(path, rate, least_samples)
        return _together(parts)

    def warm_up(self) -> None:
        """A runtime leaves some of its loading to the first call."""
        clip = bundled_clip(self.decoder.sample_rate)
        self._dictated(clip.samples[: self.decoder.window_samples], clip.name)

    def _written(self, samples: Array, path: Path) -> HeardText:
        """A window of speech can hold more tokens than a runtime will write, as it does in Hindi."""
        if is_silent(samples):  # such a model invents words for silence
            return HeardText("")
        decoder = self.decoder
        dictated = self._dictated(samples, path)
        most = decoder.most_dictated(len(samples))
        if dictated.tokens < most:
            return HeardText(dictated.text.strip())
        stopped = f"{decoder.description} stopped at its limit of tokens"
        limit_is_fixed = decoder.most_dictated(len(samples) // 2) == most
        if not limit_is_fixed or len(samples) < _LEAST_HALVED_SECONDS * decoder.sample_rate:
            note = f"{stopped}, so words may be missing, or the model is repeating itself."
            return HeardText(dictated.text.strip(), (note,))
        again = _together([self._written(half, path) for half in halves(samples, decoder.sample_rate)])
        return HeardText(
            again.text, again.notes or (f"{stopped}, so it was given that speech again in shorter pieces.",)
        )

    def _dictated(self, samples: Array, name: Path | str) -> Dictated:
        try:
            return self.decoder.dictate(samples, self.language)
        except CannotRun as error:
            raise PortamentoError(
                f"the model failed on {name}: {error}", "Check the model with `portamento verify`."
            ) from error


def _together(parts: list[HeardText]) -> HeardText:
    notes = dict.fromkeys(note for part in parts for note in part.notes)
    return HeardText(joined([part.text for part in parts]), tuple(notes))


def joined(texts: list[str]) -> str:
    """With spaces between them, except within a script that has none."""
    parts: list[str] = []
    for text in filter(None, texts):
        if parts:
            before = next(filter(str.isalnum, reversed(parts[-1])), "")
            after = next(filter(str.isalnum, text), "")
            if not (is_unspaced(before) and is_unspaced(after)):
                parts.append(" ")
        parts.append(text)
    return "".join(parts)
