"""Which of a model's inputs are states, and which of the given arrays goes into each of the others."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from portamento.errors import PortamentoError, some, suggest
from portamento.model import Arrays, Runner
from portamento.model.declared import DeclaredInput
from portamento.tensors import Array, Shape
from portamento.tensors.dtypes import is_float
from portamento.verification.timing import is_mask

MOST_LISTED = 24
_MOST_PARAMETERS = 64
_STATE = re.compile(r"state|cache|past|mem|hidden|buf|hist|^[hc](_?\d*|x|_in)$", re.IGNORECASE)
_RATE = re.compile(r"sr|fs|(sample_?|sampling_?)?rate", re.IGNORECASE)


def named_like_a_state(name: str) -> bool:
    return bool(_STATE.search(name))


def is_sample_rate(name: str) -> bool:
    return bool(_RATE.fullmatch(name))


@dataclass(frozen=True)
class StepSignature:
    names: Sequence[str]
    """Its inputs, in order."""
    declared: Mapping[str, DeclaredInput]
    """Empty for a live model."""

    @classmethod
    def of(cls, runner: Runner) -> "StepSignature":
        if declared := runner.declared_inputs():
            return cls(list(declared), declared)
        by_position = runner.input_names({str(place): np.zeros(0) for place in range(_MOST_PARAMETERS)})
        return cls([name for name in by_position.values() if not name.isdigit()], {})

    def parameter(self, name: str) -> str:
        """A live model's may hold several arrays, as `state.0` and `state.1`."""
        return name if self.declared else name.partition(".")[0]

    def find(self, name: str) -> str | None:
        """Its own name for an input that is given by name or by position."""
        head = self.parameter(name)
        if head in self.names:
            return name
        if head.isdecimal() and int(head) < len(self.names):
            return self.names[int(head)] + name.removeprefix(head)
        return None if self.names or not head.isdecimal() else name

    def place(self, name: str) -> int | None:
        own = self.find(name)
        return self.names.index(self.parameter(own)) if own and self.names else None

    def fits(self, name: str, shape: Shape) -> bool:
        if name not in self.declared:
            return True
        wanted = self.declared[name].shape
        if not shape and wanted == (1,):
            return True
        return len(wanted) == len(shape) and all(want in (None, have) for want, have in zip(wanted, shape, strict=True))


def split_state(
    state: Mapping[str, str], reference: StepSignature, port: StepSignature
) -> tuple[dict[str, str], dict[str, str]]:
    """The pairs that are the reference's alone, and the port's. Inputs get each model's own names."""
    of_reference, of_port = {}, {}
    for name, output in ((str(name), str(output)) for name, output in state.items()):
        if own := port.find(name):
            of_port[own] = output
        elif reference.parameter(name) in reference.names:
            of_reference[name] = output
        else:
            raise _no_such_input(name, output, port)
    if not of_port:
        raise _no_such_input(*next(iter(of_reference.items())), port)
    if len(set(of_port.values())) < len(of_port):
        raise PortamentoError("--state feeds one output back into two inputs", "Give each input its own output.")
    if port.names and all(name in of_port for name in port.names):
        raise PortamentoError("--state names every input of the port", "Leave out the one that takes the stream.")
    return of_reference, of_port


def _no_such_input(name: str, output: str, port: StepSignature) -> PortamentoError:
    return PortamentoError(
        f"--state {name}={output}: the port has no input {name}",
        f"Its inputs are {some(port.names, MOST_LISTED)}.",
        "The input comes first: --state INPUT=OUTPUT." if output in port.names else suggest(name, port.names),
    )


def with_outputs(state: Mapping[str, str], outputs: Collection[str], side: str) -> dict[str, str]:
    """Outputs go by name or by position. One that holds several arrays feeds as many into its input."""
    found = {}
    for name, output in state.items():
        inside = [one for one in outputs if one.startswith(f"{output}.")]
        if output in outputs:
            found[name] = output
        elif inside:
            found |= {name + one.removeprefix(output): one for one in inside}
        elif output.isdecimal() and int(output) < len(outputs):
            found[name] = list(outputs)[int(output)]
        else:
            raise PortamentoError(
                f"--state {name}={output}: the {side} has no output {output}",
                f"Its outputs are {some(outputs, MOST_LISTED)}.",
                suggest(output, outputs),
            )
    if set(found.values()) == set(outputs):
        raise PortamentoError(
            f"--state feeds back every output of the {side}, so nothing would be compared",
            "Return the step's result as an output of its own.",
        )
    return found


def likely_outputs(states: Mapping[str, Shape], outputs: Arrays, known: Mapping[str, str]) -> dict[str, str]:
    """For each state, an output of its shape: the `known` one, one that is named after it, or the next in order."""
    found: dict[str, str] = {}

    def free(name: str) -> list[str]:
        shape = states[name]
        return [
            output
            for output, values in outputs.items()
            if output not in found.values()
            and values.ndim == len(shape)
            and all(length in (0, have) for length, have in zip(shape, values.shape, strict=True))
        ]

    found |= {name: known[name] for name in states if known.get(name) in outputs}
    for name in sorted((name for name in states if name not in found), key=len, reverse=True):
        if named := [output for output in free(name) if named_after(name, output)]:
            found[name] = named[0]
    # The step's result comes before its states.
    for name in reversed([name for name in states if name not in found]):
        if options := free(name):
            found[name] = options[-1]
    return {name: found[name] for name in states if name in found}


def named_after(name: str, output: str) -> bool:
    return bool(_stem(name)) and _stem(name) == _stem(output)


def _stem(name: str) -> str:
    words = re.split(r"[_.]", re.sub(r"(?<=[a-z])N$|(?<=^[hc])[0nx]$", "", name).lower())
    if len(words) > 1 and words[-1] in ("i", "o"):
        words.pop()
    return "".join(word for word in words if word not in ("in", "out", "new", "next", "prev", "old", "past", "present"))


def bind(inputs: Arrays, main: str, signature: StepSignature, states: Iterable[str]) -> dict[str, str]:
    """A model's own name for each array that it takes: by name, and else in order. The `main` one always goes in."""
    taken = set(map(signature.parameter, states))
    if not signature.names:
        places = (str(place) for place in range(_MOST_PARAMETERS) if str(place) not in taken)
        return dict(zip(inputs, places, strict=False))
    found = {name: name for name in inputs if signature.parameter(name) in set(signature.names) - taken}
    taken |= set(map(signature.parameter, found))
    for name in sorted((name for name in inputs if name not in found), key=lambda name: name != main):
        free = [own for own in signature.names if own not in taken]
        if name == main:
            free.sort(key=lambda own: is_sample_rate(own) or named_like_a_state(own))
        else:
            free = [own for own in free if _suits(name, inputs[name], own, signature)]
        if free:
            found[name] = free[0]
            taken.add(free[0])
    return found


def _suits(name: str, values: Array, own: str, signature: StepSignature) -> bool:
    if is_sample_rate(name) != is_sample_rate(own) or named_like_a_state(own):
        return False
    if own not in signature.declared:
        return not is_mask(name, values)
    declared = signature.declared[own]
    same_sort = is_float(declared.dtype) == is_float(values.dtype) and is_mask(name, values) == is_mask(own, values)
    return same_sort and (len(declared.shape) == values.ndim or values.size == 1)
