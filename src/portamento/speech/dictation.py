"""From a recording of any length to text, with a model that hears a window and writes token by token."""

from dataclasses import dataclass
from pathlib import Path

from portamento.errors import PortamentoError
from portamento.model import CannotRun, Decoder
from portamento.speech.audio import WHOLE, Span, audio_blocks, bundled_clip, too_short
from portamento.speech.error_rates import is_unspaced
from portamento.speech.pauses import is_silent, pieces_at_pauses
from portamento.tensors import Array

_LEAST_SECONDS = 0.025
"""One frame of features."""


@dataclass(frozen=True)
class Dictation:
    decoder: Decoder
    language: str | None = None
    """As `Decoder.language_of` gives it."""

    def transcribe(self, path: Path, span: Span = WHOLE) -> str:
        rate = self.decoder.sample_rate
        least_samples = round(_LEAST_SECONDS * rate)
        texts = []
        for piece in pieces_at_pauses(audio_blocks(path, rate, span), self.decoder.window_samples, rate):
            if len(piece) < least_samples:
                break
            # Such a model invents words for silence.
            texts.append("" if is_silent(piece) else self._text(piece, path))
        if not texts:
            raise too_short(path, rate, least_samples)
        return joined(texts)

    def warm_up(self) -> None:
        """A runtime leaves some of its loading to the first call."""
        clip = bundled_clip(self.decoder.sample_rate)
        self._text(clip.samples[: self.decoder.window_samples], clip.name)

    def _text(self, samples: Array, name: Path | str) -> str:
        try:
            return self.decoder.transcribe(samples, self.language).strip()
        except CannotRun as error:
            raise PortamentoError(
                f"the model failed on {name}: {error}", "Check the model with `portamento verify`."
            ) from error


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
