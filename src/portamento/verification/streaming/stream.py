"""Two models made level for a stream: both take all of it, and give the same frames."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial

from portamento import progress
from portamento.errors import PortamentoError
from portamento.model import Arrays, CannotRun, Case, LoadedModel, Runner, Variation
from portamento.verification.probe import Probe, accepts
from portamento.verification.probe.arrays import from_inputs
from portamento.verification.probe.extent import LARGE_BYTES, as_excerpt, extent_of
from portamento.verification.probe.trying import LONG, LONGEST_FRAMES
from portamento.verification.runs import Replay
from portamento.verification.streaming.alignment import StreamAlignment, StreamValues
from portamento.verification.streaming.chunks import Trim
from portamento.verification.streaming.planning import Planner
from portamento.verification.streaming.runners import Joining, Stepped
from portamento.verification.streaming.states import TRIAL_CHUNKS
from portamento.verification.streaming.step import StepModel
from portamento.verification.streaming.trimmed import Trimmed, taken, trimmed_trace
from portamento.verification.streaming.twins import joining_of
from portamento.verification.streams import LEAST_CHUNKS

_ALIGNED_CHUNKS = 61  # a prime, which no other axis is likely to be a multiple of. Half of it is the longest delay.
_MOST_LEADS = 3
_LONG_CHUNKS = 300
_LONG_FRAMES = 2 * LONGEST_FRAMES  # that attention may be run over
_LONG_VALUES = 16_000_000  # in all the layers of a long stream


class StreamedPort(Stepped):
    def __init__(self, inner: Runner, stream: "Stream") -> None:
        super().__init__(inner, stream.alignment.step, stream.alignment.port)
        self.stream = stream


class Stream:
    alignment: StreamAlignment

    def __init__(self, reference: LoadedModel, port: LoadedModel, probe: Probe) -> None:
        if probe.gradients:
            raise PortamentoError("--gradients can't be compared over a stream", "Leave out --gradients or --state.")
        if isinstance(port.runner, Replay):
            raise PortamentoError("a trace can't be run chunk by chunk", "With --state, give the step model itself.")
        self.plan = Planner(reference, port.runner, probe).plan()
        self._reference_joining = Joining()
        if step := self.plan.reference:
            inputs = self.sample()
            self._reference_joining = joining_of(reference.runner, step, port.runner, self.plan.steps[0], inputs)

    def _inputs(self, step: StepModel, chunks: int) -> Arrays:
        source = self.plan.sources[0]
        length = self.plan.length(step.cutting, chunks)
        return source.take(length) if self.plan.only_length else source.loudest(length)

    def sample(self) -> Arrays:
        return self._inputs(self.plan.steps[0], TRIAL_CHUNKS)

    def whole_reference(
        self, runner: Runner, silent: int = 0, trims: Mapping[str, Trim] | None = None, hidden: Collection[str] = ()
    ) -> Runner:
        plan = self.plan
        if plan.reference:
            runner = Stepped(runner, plan.reference, self._reference_joining)
        names = {name: name for name in plan.taken} if plan.reference else plan.taken
        return Trimmed(runner, partial(taken, names, plan.steps[0].cutting.axes, silent), trims or {}, hidden)

    def align(self, reference: Runner, port: Runner) -> None:
        """With both models' rounding taken out, so that values which should be equal are."""
        with progress.task("Lining the stream up"):
            readings: list[StreamValues] = []
            for step in self._ways(readings, isinstance(reference, Replay)):
                readings.append(self._read(reference, port, step))
                if readings[-1].settled:
                    break
            best, twin = max(readings, key=lambda reading: reading.score), self.plan.reference
            self.alignment = best.alignment(twin is not None and twin.cutting == best.step.cutting)

    def _read(self, reference: Runner, port: Runner, step: StepModel) -> StreamValues:
        """A model may have a longest stream. If only the port has, the comparison will say so."""
        whole = self.whole_reference(reference, step.cutting.skipped)
        for chunks in (_ALIGNED_CHUNKS, LEAST_CHUNKS + 1, TRIAL_CHUNKS):
            try:
                return StreamValues(whole, port, step, self._inputs(step, chunks))
            except CannotRun as error:
                trouble = error
        raise PortamentoError(f"the stream can't be run: {trouble}", "Check the inputs, and the pairs in --state.")

    def _ways(self, readings: list[StreamValues], traced: bool) -> Iterator[StepModel]:
        """A port that is late may give just what the reference gives after so much silence."""
        yield from self.plan.steps
        best = max(readings, key=lambda reading: reading.score)
        for lead in [] if traced else best.leads()[:_MOST_LEADS]:
            yield replace(best.step, cutting=replace(best.step.cutting, skipped=lead))

    def reference(self, model: LoadedModel) -> LoadedModel:
        trims, hidden = self.alignment.reference, self.alignment.hidden
        if isinstance(model.runner, Replay):
            return replace(model, runner=trimmed_trace(model.runner, trims, hidden))
        silent = self.alignment.step.cutting.skipped
        return replace(model, runner=self.whole_reference(model.runner, silent, trims, hidden))

    def port(self, model: LoadedModel) -> LoadedModel:
        return replace(model, runner=StreamedPort(model.runner, self))

    @property
    def chunks_left_out(self) -> int:
        """The most that a delay and a warm-up take from any value."""
        alignment = self.alignment
        trims = alignment.port.trims.items()
        late = max((math.ceil((trim.head + trim.tail) / alignment.frames[name]) for name, trim in trims), default=0)
        return late + math.ceil(alignment.step.cutting.skipped / alignment.step.cutting.hop)

    def cases(self, reference: Runner, vary: Collection[Variation], whole: bool = False) -> list[Case]:
        """What was given, made up to whole chunks and to enough of them, and its variations."""
        plan, cutting = self.plan, self.alignment.step.cutting
        least = LEAST_CHUNKS + self.chunks_left_out
        brief = self._inputs(self.alignment.step, 2 * least)
        extent = extent_of(reference, brief)
        affordable = 2 * least * LARGE_BYTES // extent.nbytes if extent else _LONG_CHUNKS
        cases = []
        for source in plan.sources:
            chunks = max(math.ceil((source.steps - cutting.length(1)) / cutting.hop) + 1, least)
            steps = plan.length(cutting, chunks)
            large = not (whole or plan.only_length) and chunks > max(min(affordable, _LONG_CHUNKS), 4 * least)
            cases.append(Case(source.name, source.take(steps), length=steps, outputs_only=large))
        if cases[0].outputs_only:
            cases.insert(0, as_excerpt(Case(cases[0].name, brief, length=cutting.steps(brief)), cases[0].name))
        if "length" in vary and extent and not plan.only_length:
            # A cache that fills, or a position that wraps, shows only late.
            times = min(_LONG_VALUES / extent.values, _LONG_FRAMES / extent.frames)
            chunks = min(_LONG_CHUNKS, int(2 * least * times))
            steps = plan.length(cutting, chunks)
            inputs = plan.sources[0].take(steps)
            if steps > max(case.length for case in cases) and accepts(reference, inputs):
                cases.append(Case(LONG, inputs, variation="length", extreme=True, length=steps))
        return [*cases, *self._variations(brief, reference, vary)]

    def _variations(self, inputs: Arrays, reference: Runner, vary: Collection[Variation]) -> Iterator[Case]:
        step = self.alignment.step
        steps = step.cutting.steps(inputs)
        # A live step's states have the one batch size that they were given in.
        any_batch = step.batch_axes.keys() == step.zeros.keys()
        kinds = [kind for kind in vary if kind != "length" and (kind != "batch" or any_batch)]
        cases = [case for case in from_inputs(inputs, reference, kinds, None) if case.derived and case.extreme]
        for case in (case for case in cases if step.cutting.steps(case.inputs) == steps):
            # An inner layer may have its batch and time in one axis, so only outputs can be joined for certain.
            yield replace(case, length=steps, outputs_only=case.variation == "batch")
