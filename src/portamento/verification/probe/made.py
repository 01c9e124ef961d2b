"""Inputs made from what a graph declares, where the user gave none."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from portamento.model import Arrays, LoadedModel, Runner
from portamento.model.declared import DeclaredInput
from portamento.tensors import Array, Shape
from portamento.tensors.dtypes import FLOAT32, is_float
from portamento.verification.probe.trying import accepts

_STATE = re.compile(r"state|cache|past|mem|hidden$|^[hc](_?\d*|x|_in)$|^(in_)?[hc]_?\d+$", re.IGNORECASE)
_MASK = re.compile(r"mask|pad", re.IGNORECASE)
_LENGTH = re.compile(r"len(gth)?s?(\b|_)", re.IGNORECASE)
_RATE = re.compile(r"^(sr|fs)$|sampl\w*_?rate", re.IGNORECASE)
_POSITION = re.compile(r"pos|offset|step", re.IGNORECASE)

_TOKENS = (16, 4, 2)  # how many kinds to try, since the size of the table isn't declared
_STATE_SPREAD = 0.1
_ROWS = 32  # of a lone matrix whose first axis is free, which may be time


@dataclass(frozen=True)
class Signature:
    """A graph's inputs."""

    inputs: Mapping[str, DeclaredInput]
    defaults: Mapping[str, Shape]

    @property
    def main(self) -> str:
        """The audio, features or tokens."""

        def unlikeliness(name: str) -> tuple[bool, ...]:
            declared = self.inputs[name]
            one_number = all(length == 1 for length in declared.shape)
            beside = any(pattern.search(name) for pattern in (_MASK, _LENGTH, _RATE, _POSITION))
            return one_number, beside, bool(_STATE.search(name)), len(declared.shape) < 2, not is_float(declared.dtype)

        return min(self.inputs, key=unlikeliness)

    @property
    def free_axes(self) -> int:
        return sum(declared.shape.count(None) for declared in self.inputs.values())

    def key(self, name: str) -> str:
        """A live model reads dots in a name as nesting, so such inputs go by position."""
        return name if all(map(str.isidentifier, self.inputs)) else str(list(self.inputs).index(name))

    def main_shape(self) -> Shape | None:
        """None if more than its batch is free."""
        shape = self.inputs[self.main].shape
        if self.main in self.defaults:
            return self.defaults[self.main]
        if None in shape[1:]:
            return None
        rows = _ROWS if len(self.inputs) == 1 and len(shape) <= 2 else 1
        return tuple(length or rows for length in shape)

    def around(self, main: Array, length: int, sample_rate: int, at_rest: bool) -> Arrays:
        """All the inputs, given the main one and its length along time."""
        random = np.random.default_rng(0)
        inputs = {}
        for name, declared in self.inputs.items():
            if name == self.main:
                inputs[self.key(name)] = main
                continue
            shape = self.defaults.get(name) or tuple(length or 1 for length in declared.shape)
            if _MASK.search(name) and len(shape) > 1 and declared.shape[-1] is None:
                shape = (*shape[:-1], length)
            values = _companion(name, declared, shape, length, sample_rate, at_rest, random)
            inputs[self.key(name)] = np.broadcast_to(values, shape).astype(_fed_as(declared))
        return inputs


def _fed_as(declared: DeclaredInput) -> np.dtype[np.generic]:
    """A half-precision graph rounds its inputs for itself."""
    return FLOAT32 if is_float(declared.dtype) and declared.dtype.itemsize < 4 else declared.dtype


def _companion(
    name: str,
    declared: DeclaredInput,
    shape: Shape,
    length: int,
    sample_rate: int,
    at_rest: bool,
    random: np.random.Generator,
) -> Array | float:
    floats, single = is_float(declared.dtype), np.prod(shape) == 1
    if _MASK.search(name) or declared.dtype.kind == "b":
        return 0 if "pad" in name.lower() else 1
    if _RATE.search(name):
        return sample_rate
    if _LENGTH.search(name) and not _STATE.search(name):
        return 1.0 if floats else length  # a float is a share of the longest
    if _STATE.search(name):
        return random.normal(0, _STATE_SPREAD, shape) if floats and not at_rest else 0
    if floats:
        return 1.0 if single else random.standard_normal(shape)
    if _POSITION.search(name) and len(shape) > 1:
        return np.arange(shape[-1])
    return 0 if single or _POSITION.search(name) else random.integers(min(_TOKENS), size=shape)


def signature_of(models: list[LoadedModel]) -> Signature | None:
    """Of the graph that leaves least open. None if neither model is a graph."""
    signatures = [Signature(model.runner.declared_inputs(), model.default_shapes) for model in models]
    return min((one for one in signatures if one.inputs), key=lambda one: one.free_axes, default=None)


def _signals(shape: Shape, declared: DeclaredInput) -> Iterator[Array]:
    random = np.random.default_rng(1)
    if not is_float(declared.dtype):
        yield from (np.asarray(random.integers(kinds, size=shape)).astype(declared.dtype) for kinds in _TOKENS)
        return
    noise = np.asarray(random.standard_normal(shape), _fed_as(declared))
    yield noise
    yield np.abs(noise)  # as a power spectrum has to be


def made_inputs(signature: Signature, reference: Runner, sample_rate: int, at_rest: bool) -> Arrays | None:
    """Of the declared shapes, with a signal in them. If the reference takes none of them, the likeliest."""
    shape = signature.main_shape()
    if shape is None:
        return None
    # The other model may have its channels at the other end.
    moves = [(0, 0), (1, -1), (-1, 1)] if len(shape) > 2 else [(0, 0)]
    tried = [
        signature.around(np.moveaxis(signal, *move).copy() if shape else signal, length, sample_rate, rest)
        for move in moves
        for signal in _signals(shape, signature.inputs[signature.main])
        for length in sorted(set(shape[1:] or shape or (1,)), reverse=True)
        for rest in dict.fromkeys((at_rest, True))
    ]
    return next((inputs for inputs in tried if accepts(reference, inputs)), tried[0])
