"""What the user gave to run a stream on, taken apart into the stream, other inputs, and examples of states."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from portamento.errors import PortamentoError, some
from portamento.model import Arrays, FrontEnd, LoadedModel
from portamento.tensors import Array, Shape
from portamento.tensors.dtypes import FLOAT32, is_float
from portamento.verification.probe import NoInputs, Probe
from portamento.verification.runs import Replay
from portamento.verification.streaming.names import MOST_LISTED, StepSignature, is_sample_rate, named_like_a_state
from portamento.verification.timing import main_input

_FREE_LENGTH = 16


@dataclass(frozen=True)
class Given:
    inputs: Arrays
    """Without the states, and under the reference's names where it has them."""
    main: str
    states: tuple[Arrays, Arrays] = field(default_factory=lambda: ({}, {}))
    """The reference's and the port's, where the inputs were a step's own. Only their shapes count."""
    recordings: Mapping[str, Array] = field(default_factory=dict)
    """If the main input is only a shape: what fills it, should it turn out to be a waveform."""
    heard: bool = False
    """The user gave those recordings, so it has to be one."""

    @property
    def shape(self) -> Shape:
        return self.inputs[self.main].shape


def readings_of(
    probe: Probe, model: LoadedModel, signatures: tuple[StepSignature, StepSignature], states: Collection[str]
) -> Iterator[Given]:
    """`model` is the reference, and `states` are the port's. There are several only where no shape is known."""
    reference, port = signatures
    front_end = model.front_end or (probe.waveform() if probe.audio else FrontEnd(probe.rate))
    rate = front_end.sample_rate
    traced = probe.traced or ([run.case for run in model.runner.runs] if isinstance(model.runner, Replay) else [])
    inputs = probe.inputs or next((case.inputs for case in traced if not case.derived), None)
    if inputs:
        yield _with_a_rate(_taken_apart(inputs, reference, port, states), signatures, rate)
        return
    clips = probe.clips(front_end)
    names = [clip.name if len(clips) == 1 else f"{clip.name} ({n})" for n, clip in enumerate(clips, 1)]
    recordings = {name: clip.samples for name, clip in zip(names, clips, strict=True)}
    for made in _made_up(reference, port, states, bool(probe.audio)):
        given = replace(_taken_apart(made, reference, port, states), recordings=recordings, heard=bool(probe.audio))
        yield _with_a_rate(given, signatures, rate)


def _taken_apart(inputs: Arrays, reference: StepSignature, port: StepSignature, states: Collection[str]) -> Given:
    kept: Arrays = {}
    examples: tuple[Arrays, Arrays] = {}, {}
    for name, values in inputs.items():
        in_reference = reference.find(name)
        in_port = _as_a_state(name, values, reference, port, states) if len(inputs) > 1 else None
        at_rest = in_reference and not port.find(in_reference) and named_like_a_state(in_reference) and not values.any()
        if in_port:
            examples[1][in_port] = values
        if in_reference and (in_port or at_rest) and len(inputs) > 1:
            examples[0][in_reference] = values
        elif not in_port:
            kept[in_reference or port.find(name) or name] = values
    if not kept:
        raise PortamentoError(f"the inputs hold only states ({some(inputs)})", "Give the stream too.")
    main = main_input(kept, {})
    if not kept[main].ndim or not kept[main].size:
        raise PortamentoError(f"the input {main} has the shape {kept[main].shape}, and is no stream", "Give a signal.")
    return Given({main: kept[main]} | kept, main, examples)


def _as_a_state(
    name: str, values: Array, reference: StepSignature, port: StepSignature, states: Collection[str]
) -> str | None:
    """The port's state that an array is: by its name, or by its place among either model's inputs."""
    parameters = set(map(port.parameter, states))
    if port.parameter(name) in parameters:
        return name
    in_reference = reference.find(name) or ""
    if port.parameter(name) in port.names or port.parameter(in_reference) in set(port.names) - parameters:
        return None
    place = port.place(name) if port.parameter(name).isdecimal() else reference.place(name)
    if place is None or place >= len(port.names) or port.names[place] not in parameters:
        return None
    own = port.names[place] + ("" if port.declared else name.removeprefix(name.partition(".")[0]))
    # An offline model may have its lengths or a speaker there.
    like_one = not in_reference or named_like_a_state(in_reference) or not values.any()
    return own if like_one and port.fits(own, values.shape) else None


def _made_up(reference: StepSignature, port: StepSignature, states: Collection[str], heard: bool) -> Iterator[Arrays]:
    """Zeros of the declared shapes."""
    sides = [side for side in (reference, port) if side.declared]
    if not sides and not heard:
        raise NoInputs(
            "it isn't known what to feed two live models",
            "Give the offline model's inputs, or the step's own: --inputs FILE, or inputs=(x, ...) in Python.",
        )
    if not sides:
        yield from ({"0": np.zeros(shape, FLOAT32)} for shape in ((1, 2), (1, 1, 2), (2,)))
        return
    made = []
    for side in sides:
        names = [name for name in side.names if name not in states and not is_sample_rate(name)]
        arrays = {name: np.zeros(_some_shape(side, name), side.declared[name].dtype) for name in names}
        made.append((side, arrays, main_input(arrays, {})))
    (_, arrays, main), (side, step_arrays, step_main) = made[0], made[-1]
    shape, step_shape = sides[0].declared[main].shape, side.declared[step_main].shape
    if len(shape) == len(step_shape):
        lengths = zip(shape, step_arrays[step_main].shape, strict=True)
        arrays[main] = np.zeros([own or other for own, other in lengths], arrays[main].dtype)
    random = np.random.default_rng(0)
    shared = {
        name: random.standard_normal(values.shape).astype(values.dtype)
        for name, values in arrays.items()
        if name in reference.names and name in port.names and is_float(values.dtype) and not named_like_a_state(name)
    }
    yield shared | {main: arrays[main]}


def _some_shape(signature: StepSignature, name: str) -> Shape:
    shape = signature.declared[name].shape
    return tuple(length or (1 if axis == 0 < len(shape) - 1 else _FREE_LENGTH) for axis, length in enumerate(shape))


def _with_a_rate(given: Given, signatures: tuple[StepSignature, StepSignature], rate: int) -> Given:
    """A graph that is told its sample rate gets that of the audio, unless the inputs have one."""
    if any(map(is_sample_rate, given.inputs)):
        return given
    for signature in signatures:
        for name in filter(is_sample_rate, signature.declared):
            declared = signature.declared[name]
            rates = np.full([length or 1 for length in declared.shape], rate, declared.dtype)
            return replace(given, inputs=given.inputs | {name: rates})
    return given


def require_all_fed(port: StepSignature, fed: Collection[str]) -> None:
    if unfed := [name for name in port.declared if name not in fed]:
        raise PortamentoError(
            f"nothing is fed into the port's input {some(unfed)}",
            f"If it is a state, add --state {unfed[0]}=OUTPUT. Otherwise give it in --inputs.",
            f"The port's inputs are {some(port.names, MOST_LISTED)}.",
        )
