"""A stream of any length, from what the user gave."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from portamento.errors import PortamentoError
from portamento.model import Arrays
from portamento.tensors import Array
from portamento.tensors.dtypes import is_float
from portamento.tensors.size import numeric
from portamento.verification.streaming.chunks import along
from portamento.verification.streaming.given import Given
from portamento.verification.timing import is_constant, is_mask

_QUIETEST = 0.5
_FEW_STEPS = 32  # so few can't be repeated without making a pattern
_TOKENS = 2  # any vocabulary has these


@dataclass(frozen=True)
class SignalSource:
    name: str
    inputs: Arrays
    axes: Mapping[str, int]
    """The inputs that run along time, the main one first, and on what axis."""

    @property
    def steps(self) -> int:
        main, axis = next(iter(self.axes.items()))
        return int(self.inputs[main].shape[axis])

    def take(self, steps: int, start: int = 0) -> Arrays:
        taken = dict(self.inputs)
        for name, values in self.inputs.items():
            if name in self.axes:
                whole = _extended(values, self.axes[name], start + steps, is_mask(name, values))
                taken[name] = np.array(whole[along(self.axes[name], start, start + steps)], order="C")
            elif values.dtype.kind in "iu" and values.ndim == 1 and self.steps > 1 and (values == self.steps).all():
                taken[name] = np.full_like(values, steps)  # each item's length
        return taken

    def loudest(self, steps: int) -> Arrays:
        """The start may be silence, in which nothing shows."""
        main, axis = next(iter(self.axes.items()))
        values = np.abs(numeric(self.inputs[main]))
        peak = int(np.unravel_index(values.argmax(), values.shape)[axis])
        return self.take(steps, max(min(peak - steps // 3, self.steps - steps), 0))


def sources_of(given: Given, axis: int) -> list[SignalSource]:
    """Other inputs of the main one's shape, such as an echo canceller's far end, are cut as it is."""
    main = given.inputs[given.main]
    steps = main.shape[axis]
    axes = {given.main: axis}
    for name, values in given.inputs.items():
        as_long = values.ndim > 1 and steps in values.shape[1:] and steps >= _FEW_STEPS
        if values.shape == main.shape or (values.ndim == main.ndim and steps > 1 and values.shape[axis] == steps):
            axes[name] = axis
        elif as_long and is_mask(name, values):
            axes[name] = values.shape.index(steps, 1)
    waveform = main.size == steps and is_float(main.dtype)
    if given.heard and not waveform and sum(length > 1 for length in main.shape) > 1:
        raise PortamentoError(
            f"the models take {main.shape}, which is no waveform", "Give --inputs in place of --audio."
        )
    if not (given.recordings and waveform):
        name = "noise" if is_constant(main) else "inputs"
        return [SignalSource(name, given.inputs | {given.main: _with_a_signal(main)}, axes)]
    shape = [-1 if other == axis else 1 for other in range(main.ndim)]
    return [
        SignalSource(name, given.inputs | {given.main: samples.reshape(shape).astype(main.dtype)}, axes)
        for name, samples in given.recordings.items()
    ]


def _extended(values: Array, axis: int, steps: int, mask: bool) -> Array:
    """Back and forth through the signal. No two passes are alike, since a pattern would pass for a delay."""
    length = values.shape[axis]
    if steps <= length:
        return values
    random = np.random.default_rng(0)
    turn = np.arange(length, steps) % (2 * length)
    more = values.take(np.minimum(turn, 2 * length - 1 - turn), axis)
    if not mask and values.dtype.kind in "iu":
        more = random.choice(values.ravel(), more.shape)
    elif not mask and values.dtype.kind != "b":
        # A gain keeps each value's sign and range, which a magnitude or a log needs.
        gains = random.uniform(_QUIETEST, 1, more.shape)
        if length < _FEW_STEPS and values.dtype.kind == "f" and values.min() < 0 < values.max():
            gains *= random.choice([-1, 1], more.shape)
        more = (more * gains).astype(values.dtype)
    return np.concatenate([values, more], axis)


def _with_a_signal(values: Array) -> Array:
    """Noise in place of a constant, which would prove nothing."""
    if not is_constant(values) or (values.size == 1 and values.any()):
        return values
    random = np.random.default_rng(0)
    if is_float(values.dtype) or values.dtype.kind == "c":
        return np.asarray(random.standard_normal(values.shape), values.dtype)
    return np.asarray(random.integers(_TOKENS, size=values.shape), values.dtype)
