"""Cases that a model's own processor makes, from speech or from text."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from portamento.errors import PortamentoError, some
from portamento.model import Arrays, CannotRun, Case, Processor, Runner, Variation
from portamento.speech.audio import Clip, around_the_peak
from portamento.speech.processed import Feeder
from portamento.verification.probe.arrays import from_inputs
from portamento.verification.probe.fed import Fed, from_recordings
from portamento.verification.probe.speech import LONGEST_SECONDS
from portamento.verification.probe.trying import accepts
from portamento.verification.probe.waveforms import Feed
from portamento.verification.timing import item_of, shorter, timings

PROCESSED = "a batch that its processor padded"
BRIEF_SECONDS = 2


@dataclass(frozen=True)
class Processed:
    processor: Processor
    runners: Sequence[Runner]
    """The reference first, and the port last."""
    vary: Collection[Variation]
    both: Sequence[Runner] | None

    def of_speech(self, clips: Sequence[Clip]) -> Fed | None:
        """None if the reference doesn't take what the processor makes."""
        reference, rate = self.runners[0], self.processor.sample_rate
        assert rate is not None
        brief = around_the_peak(clips[0].samples, BRIEF_SECONDS * rate)
        try:
            made = self.processor.batch([brief])
            choices = [Feeder(self.processor, self.runners[-1], names) for names in self._choices(made)]
        except CannotRun:
            return None
        feeder = next((one for one in choices if accepts(reference, one.batch(brief))), None)
        if feeder is None:
            return None
        try:
            longest = max((clip.samples for clip in clips), key=len)[: LONGEST_SECONDS * rate]
            too_long = bool(feeder.runner.declines(feeder.inputs(longest)))
            most = feeder.most_samples() if too_long else None
            if most == 0:
                return None
            fed = from_recordings(clips, Feed(feeder.inputs, most), rate, reference, self.vary, self.both)
            padded = self._padded(feeder.batch(brief, brief[::-1][: shorter(brief.size)] / 2))
        except CannotRun as error:
            raise PortamentoError(
                f"the model's processor can't read the audio: {error}", "Give a longer recording."
            ) from error
        said = {clip.name: clip.text for clip in clips}
        cases = [replace(case, text=said.get(case.name)) for case in fed.cases]
        return Fed([*cases, *padded], [*fed.notes, *self._notes(made)])

    def of_texts(self, given: Sequence[str]) -> Fed | None:
        texts = list(dict.fromkeys(given or self.processor.sentences[:1]))
        try:
            made = [self.processor.batch([text]) for text in texts]
        except CannotRun as error:
            raise PortamentoError(
                f"the model's tokenizer can't read the --text: {error}", "Give another text, or its ids with --inputs."
            ) from error
        names = self._shared(made[0])
        first, *others = (self._at_the_ports_length({name: one[name] for name in names}) for one in made)
        if not given and not accepts(self.runners[0], first):
            return None
        varied = from_inputs(first, self.runners[0], self.vary, self.both)
        further = [
            Case(f"text {number}", inputs, length=next(iter(inputs.values())).shape[-1])
            for number, inputs in enumerate(others, 2)
        ]
        # What the user gave is run before what we made of it.
        place = max(index for index, case in enumerate(varied, 1) if not case.derived)
        batch = self.processor.batch(self.processor.sentences) if self.processor.sentences else None
        padded = self._padded({name: batch[name] for name in names}) if batch else []
        return Fed([*varied[:place], *further, *varied[place:], *padded], list(self._notes(made[0])))

    def _shared(self, made: Arrays) -> list[str]:
        """The main input, and those others that both models have a place for."""
        main, *others = made
        for runner in self.runners:
            declared = runner.declared_inputs()
            if declared and len(declared) != len(made):
                others = [name for name in others if name in declared]
            elif not declared:
                own_names = runner.input_names(made)
                others = [name for name in others if own_names[name] == name]
        return [main, *others]

    def _choices(self, made: Arrays) -> Iterator[list[str]]:
        """An input that counts time in other steps than the main one is left out, if the model can do without."""
        names = self._shared(made)
        if not any(runner.declared_inputs() for runner in self.runners):
            axes = Feeder(self.processor, self.runners[0], names).time_axes
            lengths = {name: made[name].shape[axis] for name, axis in axes.items()}
            in_step = [name for name in names if lengths.get(name) in (None, lengths.get(names[0]))]
            if in_step != names:
                yield in_step
        yield names

    def _notes(self, made: Arrays) -> Iterator[str]:
        if self.processor.caveat:
            yield self.processor.caveat
        if lacking := [name for name in made if name not in self._shared(made)]:
            yield f"The processor also gives {some(lacking)}, which the port doesn't take, so neither model got that."

    def _at_the_ports_length(self, inputs: Arrays) -> Arrays:
        port, main = self.runners[-1], next(iter(inputs))
        declared = port.declared_inputs().get(port.input_names(inputs)[main])
        readings = timings(inputs, main)
        if declared and declared.shape[-1] and readings:
            return readings[0].resize(inputs, declared.shape[-1])
        return inputs

    def _padded(self, batch: Arrays) -> list[Case]:
        """Where a mask says which steps are real, each item alone comes first, and only those steps are compared."""
        if "batch" not in self.vary or not accepts(self.runners[0], batch):
            return []
        main = next(iter(batch))
        padded = Case(PROCESSED, batch, variation="batch", extreme=True)
        timing = next((one for one in timings(batch, main) if one.marker), None)
        if timing is None:
            return [padded]
        if not batch[str(timing.marker)].reshape(len(batch[main]), -1)[:, 0].all():  # it pads on the left
            return [replace(padded, length=timing.length)]
        items = [
            Case(
                f"item {index} of that batch",
                timing.resize(item_of(batch, index, len(batch[main])), length),
                variation="batch",
                extreme=True,
                reference_only=True,
                length=length,
            )
            for index, length in enumerate(timing.lengths(batch))
        ]
        if not all(accepts(self.runners[0], item.inputs) for item in items):
            return []
        return [*items, replace(padded, items=tuple(item.name for item in items), length=timing.length)]
