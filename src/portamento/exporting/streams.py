"""With --state: one call of a step model to export it on, and the names under which its caches go round."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from portamento.backends.export import FreeAxis
from portamento.errors import PortamentoError, some, suggest
from portamento.exporting.naming import Names
from portamento.model import Arrays, CannotRun, Runner
from portamento.speech.audio import around_the_peak
from portamento.verification.probe import Probe
from portamento.verification.probe.trying import accepts
from portamento.verification.streaming.names import MOST_LISTED, StepSignature, likely_outputs, with_outputs

_WARM_CHUNKS = 3  # by when a cache that grows is longer than a chunk, and so not mistaken for one
_GIVE_A_CALL = "Give one call's inputs, with zeros for its states: --inputs FILE, or inputs=(chunk, ...) in Python."


@dataclass(frozen=True)
class StepCall:
    """Inputs go by the names that `forward` has for them."""

    probe: Probe
    """As the user gave it."""
    first: Arrays
    """A chunk, and the states that a stream starts with."""
    later: Arrays
    """The same chunk, and the states after a few of them."""
    state: Mapping[str, str]
    """The model's output that is fed back into each state."""
    output_names: Mapping[str, str]
    """What the file is to call those outputs."""
    growing: tuple[FreeAxis, ...]
    """The axes along which a cache comes back longer."""
    notes: tuple[str, ...] = ()


def step_call(reference: Runner, probe: Probe) -> StepCall:
    signature = StepSignature.of(reference)
    asked = {_own_name(signature, name, output): output for name, output in probe.state.items()}
    given = _given(reference, signature, probe)
    outputs = _run(reference, given)
    state = _feedback(asked, given, outputs)
    unstated = [name for name in state if name not in given]
    first = given | {name: np.zeros_like(outputs[state[name]]) for name in unstated}
    first = {name: first[name] for name in sorted(first, key=lambda name: signature.place(name) or 0)}
    later = first
    for _ in range(_WARM_CHUNKS):
        results = _run(reference, later)
        later = later | {name: results[output] for name, output in state.items()}
    notes = []
    if unstated and not _same(outputs, _run(reference, first)):
        notes.append(
            f"Left out, {some(unstated)} gives other results than zeros do. "
            "The file has no defaults, so start a stream with the state that the model would make."
        )
    names = {output: _output_name(name, output, asked) for name, output in state.items()}
    return StepCall(probe, first, later, state, names, _growing(first, later), tuple(notes))


def one_call(call: StepCall) -> Probe:
    return replace(call.probe, inputs=call.later, audio=[], texts=[], spans=[], state={})


def over_a_stream(call: StepCall, names: Names) -> Probe:
    state = {names.inputs[name]: names.outputs[output] for name, output in call.state.items()}
    inputs = None if call.probe.inputs is None else call.first  # with none, a waveform is the probe's speech
    return replace(call.probe, inputs=inputs, state=state, reference_state=dict(call.state))


def _own_name(signature: StepSignature, name: str, output: str) -> str:
    if own := signature.find(name):
        return own
    raise PortamentoError(
        f"--state {name}={output}: the model has no input {name}",
        f"Its inputs are {some(signature.names, MOST_LISTED)}.",
        "The input comes first: --state INPUT=OUTPUT." if output in signature.names else suggest(name, signature.names),
    )


def _given(reference: Runner, signature: StepSignature, probe: Probe) -> Arrays:
    if probe.inputs is not None:
        own = reference.input_names(probe.inputs | dict.fromkeys(probe.constants, np.zeros(0)))
        for name in [name for name in probe.constants if own.get(name, name) != name or probe.constants[name] is None]:
            value = probe.constants.pop(name)
            if value is not None:  # None stands for a state that the model makes for itself
                probe.constants[own[name]] = value
        return {own[name]: values for name, values in probe.inputs.items()}
    if probe.samples and signature.names:
        speech = around_the_peak(probe.clips(probe.waveform())[0].samples, probe.samples)
        for shape in ((1, -1), (1, 1, -1), (-1,)):
            if accepts(reference, chunk := {signature.names[0]: speech.reshape(shape)}):
                return chunk
    raise PortamentoError(
        "a step model is exported on one call, and its shapes aren't known",
        _GIVE_A_CALL,
        "If it takes a waveform and makes its own first states, the chunk's length is enough: --set samples=N",
    )


def _run(reference: Runner, inputs: Arrays) -> Arrays:
    try:
        return reference.run(inputs)
    except CannotRun as error:
        shapes = some((f"{name} {values.shape}" for name, values in inputs.items()), MOST_LISTED)
        raise PortamentoError(
            f"the step can't be run on {shapes}: {error}", _GIVE_A_CALL, "Check the pairs in --state too."
        ) from error


def _feedback(asked: Mapping[str, str], given: Arrays, outputs: Arrays) -> dict[str, str]:
    """A model that returns a tuple has no names for its outputs, so a name in --state is one to give."""
    unnamed = all(name.partition(".")[0].isdecimal() for name in outputs)
    to_find = [name for name, output in asked.items() if unnamed and not output[:1].isdecimal()]
    found = with_outputs({name: output for name, output in asked.items() if name not in to_find}, outputs, "model")
    members = {name: values for name, values in given.items() if name.partition(".")[0] in to_find or name in to_find}
    spare = {name: values for name, values in outputs.items() if name not in found.values()}
    if len(members) == len(spare) - 1:  # all that follows the result, in the order of the inputs
        guessed = dict(zip(members, list(spare)[1:], strict=True))
        if all(members[name].ndim == spare[output].ndim for name, output in guessed.items()) and not any(
            members[name].shape == spare[other].shape != spare[output].shape
            for name, output in guessed.items()
            for other in guessed.values()
        ):
            return found | guessed
    found |= likely_outputs({name: values.shape for name, values in members.items()}, spare, {})
    if lacking := [name for name in to_find if not any(f"{one}.".startswith(f"{name}.") for one in found)]:
        raise PortamentoError(
            f"--state {lacking[0]}={asked[lacking[0]]}: the outputs have no names, and none is plainly that one",
            f"Give its position, from 0. The outputs are {some(outputs, MOST_LISTED)}.",
        )
    return found


def _output_name(name: str, output: str, asked: Mapping[str, str]) -> str:
    if not output[:1].isdecimal():
        return output
    parameter, dot, member = name.partition(".")
    wanted = asked.get(name) or asked.get(parameter, "0") + dot + member
    return f"{name}_out" if wanted[:1].isdecimal() else wanted


def _growing(first: Arrays, later: Arrays) -> tuple[FreeAxis, ...]:
    """Caches that are as long as each other, at first and later, are taken to share their length."""
    groups: dict[tuple[int, int], dict[str, int]] = {}
    for name, values in later.items():
        for axis, lengths in enumerate(zip(first[name].shape, values.shape, strict=False)):
            if lengths[0] != lengths[1]:
                groups.setdefault(lengths, {})[name] = axis
    return tuple(
        FreeAxis(f"cached_{number}" if number else "cached", places, least=least)
        for number, ((least, _), places) in enumerate(groups.items())
    )


def _same(outputs: Arrays, others: Arrays) -> bool:
    return all(
        name in others and values.shape == others[name].shape and np.allclose(values, others[name], atol=1e-6)
        for name, values in outputs.items()
    )
