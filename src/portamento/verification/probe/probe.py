"""What the user gave to run on, and the cases that it comes to for a pair of models."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from portamento.errors import PortamentoError, some
from portamento.model import (
    VARIATIONS,
    Arrays,
    Assumption,
    CannotRun,
    Case,
    FrontEnd,
    LoadedModel,
    Runner,
    Variation,
)
from portamento.speech.audio import WHOLE, Clip, Span, around_the_peak, bundled_clip, read_clip
from portamento.speech.calibration import calibration_clips
from portamento.speech.features import network_inputs
from portamento.tensors import Array
from portamento.verification.probe.arrays import from_inputs
from portamento.verification.probe.fed import Fed
from portamento.verification.probe.processed import BRIEF_SECONDS, Processed
from portamento.verification.probe.speech import at_lengths, brief_variations, from_clips
from portamento.verification.probe.tokens import from_decoder, too_slow
from portamento.verification.probe.trying import accepts
from portamento.verification.probe.unprompted import Speech, fixed_lengths, unprompted
from portamento.verification.runs import Replay
from portamento.verification.streams import stream_cases, stream_inputs
from portamento.verification.timing import is_constant


@dataclass
class Probe:
    audio: list[Path] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    inputs: Arrays | None = None
    constants: dict[str, Any] = field(default_factory=dict)
    """Arguments of a live model that aren't arrays."""
    traced: list[Case] | None = None
    """The cases of a trace that was given as the inputs."""
    further: list[Case] = field(default_factory=list)
    """Cases to run after the others, whatever `vary` says."""
    devices: tuple[str | None, str | None] = (None, None)
    gradients: bool = False
    vary: tuple[Variation, ...] = VARIATIONS
    state: dict[str, str] = field(default_factory=dict)
    """For a model that takes a stream a step at a time: the output that is fed back into each of these inputs."""
    reference_state: dict[str, str] = field(default_factory=dict)
    """The same for the reference, in its own names, where it is known to be a step model too."""
    files: list[Path] = field(default_factory=list)
    """All that it is read from, which no output may replace."""
    sample_rate: int | None = None
    """What the user says of a model with no known front end. So is `samples`, the one length that it takes."""
    samples: int | None = None
    stated_rates: list[int] = field(default_factory=list)
    """The sample rates that such models state for themselves, the reference's first."""
    calibrating: bool = False
    """The cases are for choosing each layer's precision, which takes varied speech, and little of it."""
    assumptions: list[Assumption] = field(default_factory=list)
    """What had to be guessed to make the cases. Like `notes`, it is known once they are made."""
    notes: list[str] = field(default_factory=list)
    left_out: dict[Variation, str] = field(default_factory=dict)
    """Variations of which no case was made on purpose, and why."""

    @property
    def rate(self) -> int:
        """In Hz, for a model with no known front end."""
        return self.sample_rate or next(iter(self.stated_rates), FrontEnd().sample_rate)

    def waveform(self) -> FrontEnd:
        """The front end of a model that takes samples as they are. Call it only to feed one: it records a guess."""
        if not self.sample_rate and len(set(self.stated_rates)) > 1:
            raise PortamentoError(
                f"the reference states a sample rate of {self.stated_rates[0]} Hz, and the port {self.stated_rates[1]}",
                "Correct the one that is wrong. To give both the same samples anyway: --set sample_rate=HZ",
            )
        if not self.sample_rate and not self.stated_rates:
            reason = "the model takes a waveform, and doesn't state its rate"
            self.assumptions = [Assumption("sample_rate", self.rate, reason, f"--set sample_rate={self.rate}")]
        return FrontEnd(self.rate)

    def clips(self, front_end: FrontEnd, least_samples: int = 1) -> list[Clip]:
        """Bundled speech goes first if the user gave none, or only silence."""
        self._refuse_lone_texts()
        texts: Sequence[str | None] = self.texts or [None] * len(self.audio)
        given = zip(self.audio, texts, self.spans or [WHOLE] * len(texts), strict=True)
        read = [read_clip(path, front_end.sample_rate, least_samples, text, span) for path, text, span in given]
        read.sort(key=lambda clip: is_constant(clip.samples))
        if not read or is_constant(read[0].samples):
            read.insert(0, bundled_clip(front_end.sample_rate))
        if self.calibrating:
            return [Clip(read[0].name, samples) for samples in calibration_clips(read, front_end.sample_rate)]
        return read

    def _refuse_lone_texts(self) -> None:
        if self.texts and not self.audio:
            raise PortamentoError(
                f"{len(self.texts)} --text for 0 --audio",
                "Give one text for each recording, or none. Text alone is for a voice that has its tokenizer.",
            )

    def known_speech(self, front_end: FrontEnd) -> Clip:
        """A clip whose words are known: the user's if there is one, which suits the model's language."""
        return self.clips(front_end)[0] if self.texts else bundled_clip(front_end.sample_rate)

    def cases(self, reference: LoadedModel, port: LoadedModel | None = None, whole: bool = False) -> list[Case]:
        """With `whole`, every layer is kept on all of each input, however large, as a trace needs."""
        return [*self._usual_cases(reference, port, whole), *self.further]

    def _usual_cases(self, reference: LoadedModel, port: LoadedModel | None, whole: bool) -> list[Case]:
        models = [reference, port] if port else [reference]
        if self.traced:
            return self._wanted(self.traced)
        inputs = self.inputs or {}
        for model in models if inputs else ():
            inputs = model.check_inputs(inputs)
        replay = next((model.runner for model in models if isinstance(model.runner, Replay)), None)
        if replay and not self.audio and (self.inputs is None or replay.find(inputs)):
            return self._wanted([run.case for run in replay.runs])
        whole = whole or replay is not None
        both = None if whole else [model.runner for model in models]
        if streaming := next((model for model in models if model.streaming and model.streaming.only), None):
            return self._streams(streaming, inputs)
        if self.inputs is not None:
            return from_inputs(inputs, reference.runner, self.vary, both)
        if decoder := next((model.decoder for model in models if model.decoder), None):
            self.left_out = too_slow(reference.runner, self.vary)
            vary = [variation for variation in self.vary if variation not in self.left_out]
            return from_decoder(self.clips(FrontEnd(decoder.sample_rate)), decoder, vary, whole)
        heard = next((model for model in models if model.front_end), None)
        if heard is None or heard.front_end is None:
            return self._without_a_front_end(models, both)
        least = max(model.least_samples for model in models)
        clips = self.clips(heard.front_end, least)
        declared = (model.lengths for model in reversed(models) if model.lengths)
        if lengths := next(declared, None) or fixed_lengths(models, heard.front_end):
            return at_lengths(clips, heard.front_end, lengths, reference.runner, self.vary, whole)
        return from_clips(clips, heard, reference.runner, least, self.vary, whole)

    def _wanted(self, traced: list[Case]) -> list[Case]:
        """A padded batch that stays needs its items, if only to show which of its frames are real."""
        wanted = {case.name for case in traced if case.variation in (None, *self.vary)}
        items = {name for case in traced if case.name in wanted for name in case.items}
        return [
            case if case.name in wanted else replace(case, reference_only=True)
            for case in traced
            if case.name in wanted | items
        ]

    def _without_a_front_end(self, models: list[LoadedModel], both: list[Runner] | None) -> list[Case]:
        reference = models[0].runner
        processed, why_not = self._through_a_processor(models, both)
        if processed:
            self.notes = processed.notes
            return processed.cases
        self._refuse_lone_texts()
        examples = [] if self.audio else [example for model in models for example in model.examples]
        if example := next((tried for tried in examples if accepts(reference, tried)), None):
            shapes = some((f"{name} {values.shape}" for name, values in example.items()), 6)
            self.notes = [f"No inputs were given, and {why_not}, so some were made up: {shapes}."] if why_not else []
            return from_inputs(example, reference, self.vary, both)
        speech = Speech(self.clips(FrontEnd(self.rate)), self.rate, self.samples)
        fed, of_speech = unprompted(models, speech, self.vary, both)
        if of_speech:
            self.waveform()
        self.notes = fed.notes
        return fed.cases

    def _through_a_processor(self, models: list[LoadedModel], both: list[Runner] | None) -> tuple[Fed | None, str]:
        """The cases, or why there are none if it is a model that may have a processor."""
        load = next((model.processor for model in models if model.processor), None)
        if load is None:
            return None, ""
        try:
            processor = load()
        except CannotRun as error:
            return None, f"the model's processor can't be used ({error})"
        if processor is None or (self.audio and processor.sample_rate is None):
            return None, "the model has no processor that could make them"
        processed = Processed(processor, [model.runner for model in models], self.vary, both)
        if processor.sample_rate is None:
            fed = processed.of_texts(self.texts)
        else:
            rate = processor.sample_rate
            clips = self.clips(FrontEnd(rate))
            if not (
                self.audio or self.calibrating or models[0].vocabulary
            ):  # only a transcript needs the whole sentence
                clips = [Clip(clip.name, around_the_peak(clip.samples, BRIEF_SECONDS * rate)) for clip in clips]
            if fed := processed.of_speech(clips):
                self.stated_rates[:] = [rate]
        return fed, "the model doesn't take what its processor makes"

    def _streams(self, model: LoadedModel, inputs: Arrays) -> list[Case]:
        front_end, shape = model.front_end, model.streaming
        assert front_end is not None and shape is not None
        if inputs:
            return stream_cases(_utterances(inputs), shape, self.vary)

        def features(samples: Array) -> Array:
            return np.asarray(network_inputs(front_end, [samples])["feats"][0])

        clips = self.clips(front_end, model.least_samples)
        names = [clip.name if len(clips) == 1 else f"{clip.name} ({n})" for n, clip in enumerate(clips, 1)]
        utterances = {name: features(clip.samples) for name, clip in zip(names, clips, strict=True)}
        brief = around_the_peak(clips[0].samples, max(front_end.sample_rate, model.least_samples))
        # A stream's chunks are its later calls, and its caches its state.
        levels = [variation for variation in self.vary if variation == "level"]
        variations = brief_variations(brief, lambda samples: stream_inputs(features(samples), shape), front_end, levels)
        return [*stream_cases(utterances, shape, self.vary), *(replace(case, length=0) for case in variations)]


def _utterances(inputs: Arrays) -> dict[str, Array]:
    """(time, mels) features, by name."""
    feats = inputs.get("feats", np.zeros(0))
    if feats.ndim != 3:
        raise PortamentoError("the inputs need `feats`, of shape (batch, time, mels)", "`feats_lengths` is optional.")
    lengths = inputs.get("feats_lengths", [None] * len(feats))
    items = enumerate(zip(feats, lengths, strict=False))
    return {f"item {n}": item[:length].astype(np.float32) for n, (item, length) in items}
