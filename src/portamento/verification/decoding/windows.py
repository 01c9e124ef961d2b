"""Run the port's runtime on each window: the reference's tokens first, and then its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from portamento.model import Decoder, Divergence, Outcome, Transcript
from portamento.model.findings import failed
from portamento.speech.audio import Clip
from portamento.tensors import Array
from portamento.verification.decoding.freely import check_opening, check_pipeline, check_text
from portamento.verification.decoding.logits import (
    LogitNoise,
    in_the_caches,
    in_the_runtime,
    logit_difference,
    share_of_spread,
)
from portamento.verification.decoding.texts import Text, WindowDecoding, spelled
from portamento.verification.probe.tokens import longest_text, most_tokens_for
from portamento.verification.tolerance import MULTIPLE

_OTHER_PROMPT_TOKENS = 24  # enough to show that the prompt was understood


@dataclass(frozen=True)
class Decoders:
    """Some of them may be one and the same."""

    reference: Decoder
    unrounded: Decoder
    """The port, whose layers agreed with the reference's."""
    stored: Decoder
    """The port, with the values that it stores."""
    runtime: Decoder
    """What the port's users run, or else `stored`."""


@dataclass
class Checks:
    """What has been found so far."""

    decoders: Decoders
    noise: LogitNoise
    rounded: bool
    """The port stores other values than the reference."""
    comparable: bool
    """Its rounding could be taken out."""
    logit_faults: list[Divergence] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    transcripts: list[Transcript] = field(default_factory=list)
    forced: list[tuple[Array, Array]] = field(default_factory=list)
    """For a lossy port's cost: the reference's logits and the runtime's, on each window's own text."""
    forced_otherwise: list[tuple[Array, Array]] = field(default_factory=list)
    """The same, on the texts of the other prompts."""
    approximated: float = 0.0
    """How far the runtime is from its stand-in, as a share of the logits' spread."""

    @property
    def lossy(self) -> bool:
        return self.rounded or bool(self.decoders.runtime.approximation)

    def window(self, clip: Clip, first: bool, long: bool) -> None:
        """The first one is also asked for in every other way, and with `long` given the longest text."""
        decoders = self.decoders
        features = decoders.reference.features(clip.samples)
        hearings = {id(one): WindowDecoding(one, features) for one in vars(decoders).values()}
        reference, runtime = hearings[id(decoders.reference)], hearings[id(decoders.runtime)]
        held = [(hearings[id(wanted)], hearings[id(found)]) for wanted, found in self._held()]
        own, *others = decoders.reference.prompts(reference.encoded)
        for prompt in [own, *others] if first else [own]:
            name = clip.name if prompt is own else f"{clip.name}, {prompt}"
            in_its_language = prompt.language == own.language
            most = most_tokens_for(decoders.reference, clip.samples) if in_its_language else _OTHER_PROMPT_TOKENS
            wanted = reference.writes(name, prompt, most)
            self._hold(held, wanted)
            found = self._let_it_write(reference, wanted, runtime, most)
            if self.lossy:
                forced = self.forced if prompt is own else self.forced_otherwise
                forced.append((reference.logits(wanted), runtime.logits(wanted)))
            if prompt is own:
                own_texts = wanted, found
        if first and long:
            opening = own_texts[0].opening
            longest = Text("the longest text", own, opening, longest_text(decoders.reference, opening))
            self._hold([(wanted, found) for wanted, found in held if not found.decoder.approximation], longest)
        if first and not decoders.runtime.stand_in:  # last, since it may take the place of what was encoded
            self.outcomes.append(check_pipeline(runtime, clip, own_texts[1]))

    def _held(self) -> Iterator[tuple[Decoder, Decoder]]:
        """Each decoder that has to give another's logits, after that other."""
        decoders = self.decoders
        if self.comparable and not decoders.unrounded.stand_in and not decoders.unrounded.approximation:
            yield decoders.reference, decoders.unrounded
        if decoders.runtime is not decoders.stored:
            yield decoders.stored if self.rounded else decoders.reference, decoders.runtime

    def _hold(self, held: Sequence[tuple[WindowDecoding, WindowDecoding]], text: Text) -> None:
        for wanted, found in held:
            if self.logit_faults:
                return
            if difference := logit_difference(wanted, found, text, self.noise):
                fault = in_the_caches if found.decoder is self.decoders.unrounded else in_the_runtime
                self.logit_faults.append(fault(found.decoder, text, difference))
            elif found.decoder.approximation:
                share = share_of_spread(wanted.logits(text), found.logits(text))
                self.approximated = max(self.approximated, share)

    def _let_it_write(self, reference: WindowDecoding, wanted: Text, runtime: WindowDecoding, most: int) -> Text:
        found = runtime.writes(wanted.name, wanted.prompt, most)
        texts = spelled(reference.decoder, wanted.written), spelled(runtime.decoder, found.written)
        self.transcripts.append(Transcript(wanted.name, *texts, equal=texts[0] == texts[1]))
        if fault := check_opening(wanted, runtime):
            self.outcomes.append(failed(fault))
        elif not self.lossy and not self.logit_faults:
            tie = 2 * MULTIPLE * self.noise.known.peak
            self.outcomes.append(check_text(reference, wanted, runtime, found, tie))
        return found
