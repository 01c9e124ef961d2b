"""Work out how the port takes a stream, and whether the reference is an offline model or another step."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from portamento.errors import PortamentoError, some
from portamento.model import Arrays, CannotRun, LoadedModel, Runner
from portamento.tensors.dtypes import is_float
from portamento.verification.probe import Probe
from portamento.verification.runs import Replay
from portamento.verification.streaming import cuttings
from portamento.verification.streaming.chunks import Cutting
from portamento.verification.streaming.given import Given, readings_of, require_all_fed
from portamento.verification.streaming.names import StepSignature, bind, likely_outputs, split_state, with_outputs
from portamento.verification.streaming.signals import SignalSource, sources_of
from portamento.verification.streaming.states import TRIAL_CHUNKS, start
from portamento.verification.streaming.step import Chunk, StepModel


@dataclass(frozen=True)
class StreamPlan:
    sources: Sequence[SignalSource]
    steps: Sequence[StepModel]
    """The port, cut in each way that shapes can't tell apart."""
    taken: Mapping[str, str]
    """The reference's own name for each input that it takes."""
    reference: StepModel | None = None
    """If it is a step model too."""
    only_length: int | None = None
    """If the reference takes no other."""
    chosen: bool = False
    """The port takes chunks of any length, and nothing said which."""

    def length(self, cutting: Cutting, chunks: int) -> int:
        """In steps of the input: of at least so many chunks, and whole ones for both models."""
        if self.only_length:
            return self.only_length
        if self.reference is None:
            return cutting.length(chunks)
        unit = math.lcm(cutting.hop, self.reference.cutting.hop)
        return math.ceil(chunks * max(cutting.hop, self.reference.cutting.hop) / unit) * unit


class Planner:
    def __init__(self, reference: LoadedModel, port: Runner, probe: Probe) -> None:
        self._model, self._reference, self._port, self._probe = reference, reference.runner, port, probe
        self._signatures = StepSignature.of(reference.runner), StepSignature.of(port)
        self._reference_state, self._state = split_state(probe.state, *self._signatures)
        self._reference_state |= probe.reference_state
        self._troubles: tuple[list[str], list[str]] = [], []
        """What the reference and the port raised."""

    def plan(self) -> StreamPlan:
        """The first under which the port gives frames at the reference's pace. If none does, the port is wrong."""
        port = self._signatures[1]
        if fixed := [name for name in self._probe.constants if port.find(name) in self._state]:
            raise PortamentoError(f"the state {fixed[0]} is given as no array", "Give zeros, or leave it out.")
        fallback = None
        for given in readings_of(self._probe, self._model, self._signatures, self._state):
            for plan, in_pace in self._plans(given):
                if in_pace:
                    return plan
                fallback = fallback or plan
        if fallback:
            return fallback
        if self._troubles[0]:
            raise PortamentoError(
                f"the reference can't be run on the port's stream: {self._troubles[0][0]}",
                "Give the reference's own inputs with --inputs. If it is a step model, give its states too.",
            )
        raise PortamentoError(
            f"the port can't be run on a chunk: {self._troubles[1][0]}",
            f"Its inputs are {some(port.names, 24)}, and --state names {some(self._state, 24)}.",
            "" if port.declared else "A live step needs the shapes of its states: give zeros for them in the inputs.",
        )

    def _plans(self, given: Given) -> Iterator[tuple[StreamPlan, bool]]:
        reference, port = self._signatures
        names = bind(given.inputs, given.main, port, self._state)
        require_all_fed(port, [*names.values(), *self._state])
        declared = port.declared[names[given.main]].shape if port.declared else None
        for axis, squeezed in cuttings.axes_for(given.shape, declared):
            sources = sources_of(given, axis)
            fixed = 1 if squeezed else declared and declared[axis]
            for window, chosen in [(fixed, False)] if fixed else self._windows(given, axis):
                cutting = Cutting(sources[0].axes, window, window, squeezed=squeezed)
                step = StepModel(cutting, names, port.names, self._state, given.states[1] or self._borrowed_states())
                try:
                    step, chunks = start(self._port, port, step, sources[0].take(TRIAL_CHUNKS * window), self._feedback)
                except CannotRun as error:
                    self._troubles[1].append(str(error))
                    continue
                taken = bind(given.inputs, given.main, reference, [*self._reference_state, *given.states[0]])
                plan = StreamPlan(sources, [step], taken, chosen=chosen)
                if found := self._beside_an_offline_model(plan, chunks) or self._beside_a_step(plan, given):
                    _require_no_state_at_rest(found[0], chunks[0])
                    yield found

    def _declared_length(self, given: Given, axis: int) -> int | None:
        reference = self._signatures[0]
        own = bind(given.inputs, given.main, reference, self._reference_state)[given.main]
        shape = reference.declared[own].shape if own in reference.declared else ()
        return shape[axis] if len(shape) == len(given.shape) else None

    def _windows(self, given: Given, axis: int) -> list[tuple[int, bool]]:
        """For a step that takes any length, with whether the choice is ours."""
        free = [(window, True) for window in cuttings.free_windows(given.shape, axis, bool(given.recordings))]
        reference = self._signatures[0]
        if len(reference.declared) > len(given.inputs) and (length := self._declared_length(given, axis)):
            return [(length, False), *free]
        own = (given.shape[axis], False)
        # Inputs with states among them are one call of the step, unless they are long enough to be a stream.
        if any(given.states) and not given.recordings:
            return [*free, own] if cuttings.is_a_stream(given.shape, axis) else [own, *free]
        return free if given.recordings else [*free, own]

    def _borrowed_states(self) -> Arrays:
        """A live step declares no shapes, so it gets those of the reference's states, by name or in order."""
        reference, port = self._signatures
        found = {}
        for name in () if port.declared else self._state:
            own = reference.find(name) or reference.find(str(port.place(name)))
            if own and own in reference.declared and own not in set(port.names) - set(self._state):
                declared = reference.declared[own]
                found[name] = np.zeros([length or 1 for length in declared.shape], declared.dtype)
        return found

    def _feedback(self, states: Arrays, outputs: Arrays) -> Mapping[str, str]:
        return with_outputs(self._state, outputs, "port")

    def _beside_an_offline_model(self, plan: StreamPlan, chunks: Sequence[Chunk]) -> tuple[StreamPlan, bool] | None:
        source, step = plan.sources[0], plan.steps[0]
        cutting, reference = step.cutting, self._signatures[0]
        if self._reference_state or set(reference.declared) - set(plan.taken.values()):
            return None
        sizes = cache(partial(self._sizes, plan))
        per_chunk = [values.size for name, values in chunks[-1].outputs.items() if name not in step.state.values()]
        if sizes(cuttings.MEASURED_CHUNKS * cutting.window) and sizes(2 * cuttings.MEASURED_CHUNKS * cutting.window):
            hops: list[int | None] = [cutting.window]
            if not cuttings.keeps_pace(cutting.window, sizes, per_chunk):
                hops = [] if plan.chosen else [cuttings.hop_within(cutting.window, sizes, per_chunk)]
        else:
            declared = reference.declared.get(plan.taken[cutting.main])
            steps = ((declared and declared.shape[cutting.axis : cutting.axis + 1]) or (None,))[0] or source.steps
            if steps < 2 * cutting.window or not sizes(steps):
                return None
            plan = replace(plan, only_length=steps)
            hops = list(cuttings.hops_for_one_length(cutting.window, steps, sizes(steps), per_chunk))
            hops = [hop for hop in hops if hop == cutting.window or not plan.chosen]
        ways = [way for hop in hops if hop for way in cuttings.with_contexts(replace(cutting, hop=hop))]
        return replace(plan, steps=[replace(step, cutting=way) for way in ways] or [step]), bool(ways)

    def _sizes(self, plan: StreamPlan, steps: int) -> list[int]:
        inputs = plan.sources[0].take(steps)
        try:
            outputs = self._reference.run({own: inputs[name] for name, own in plan.taken.items()})
        except CannotRun as error:
            self._troubles[0].append(str(error))
            return []
        return [values.size for values in outputs.values()]

    def _beside_a_step(self, plan: StreamPlan, given: Given) -> tuple[StreamPlan, bool] | None:
        reference, step = self._signatures[0], plan.steps[0]
        states = [name for name in reference.names if name not in map(reference.parameter, plan.taken.values())]
        if not states or isinstance(self._reference, Replay):
            return None
        examples = dict(given.states[0])
        if not reference.declared and not examples:
            # It gets the shapes of the port's states, by name or in order.
            own = [name if reference.find(name) else other for name, other in zip(step.zeros, states, strict=False)]
            examples = dict(zip(own, step.zeros.values(), strict=False))
        window = (not step.cutting.squeezed and self._declared_length(given, step.cutting.axis)) or step.cutting.window
        cutting = replace(step.cutting, window=window, hop=window)
        twin = StepModel(cutting, plan.taken, reference.names, dict.fromkeys(states, ""), examples)
        try:
            inputs = plan.sources[0].take(TRIAL_CHUNKS * window)
            twin, _ = start(self._reference, reference, twin, inputs, partial(self._reference_feedback, step))
        except CannotRun as error:
            self._troubles[0].append(str(error))
            return None
        return replace(plan, reference=twin), True

    def _reference_feedback(self, port: StepModel, states: Arrays, outputs: Arrays) -> Mapping[str, str]:
        declared = self._signatures[0].declared
        # A position says nothing of another model, whose outputs may be in another order.
        known = {name: output for name, output in port.state.items() if not output[:1].isdecimal()}
        known |= with_outputs(self._reference_state, outputs, "reference")
        shapes = {
            name: tuple(n or 0 for n in declared[name].shape) if name in declared else values.shape
            for name, values in states.items()
        }
        found = likely_outputs(shapes, outputs, known)
        if lacking := [name for name in states if name not in found]:
            raise PortamentoError(
                f"nothing is fed into the reference's input {some(lacking)}",
                f"If it is a state, add --state {lacking[0]}=OUTPUT. Otherwise give it in --inputs.",
                f"The reference's outputs are {some(outputs, 24)}.",
            )
        return found


def _require_no_state_at_rest(plan: StreamPlan, chunk: Chunk) -> None:
    """Zeros that are given for a cache which --state leaves out would make a right port look as if it dropped it."""
    step = plan.steps[0]
    spare = {name: values for name, values in chunk.outputs.items() if name not in step.state.values()}
    at_rest = {
        own: chunk.inputs[own].shape
        for name, own in step.names.items()
        if name not in step.cutting.axes and is_float(chunk.inputs[own].dtype) and not chunk.inputs[own].any()
    }
    for name, output in likely_outputs(at_rest, dict(list(spare.items())[1:]), {}).items():
        raise PortamentoError(
            f"the port's input {name} is a state that is not fed back",
            f"Add --state {name}={output}. The port's outputs are {some(chunk.outputs, 24)}.",
        )
