"""Feed a model through its processor, in the shapes that the model takes."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from portamento.model import Arrays, CannotRun, Processor, Runner
from portamento.tensors import Array

_LONGEST_SECONDS = 40  # no longer clip is run in one piece
_DOUBLINGS = 8


def noise(samples: int) -> Array:
    return np.random.default_rng(0).standard_normal(samples, np.float32) * np.float32(0.1)


@dataclass(frozen=True)
class Feeder:
    processor: Processor
    runner: Runner
    names: Collection[str]
    """Those of the processor's results that the model is given."""

    @property
    def _rate(self) -> int:
        assert self.processor.sample_rate is not None
        return self.processor.sample_rate

    def batch(self, *clips: Array) -> Arrays:
        return {name: values for name, values in self.processor.batch(clips).items() if name in self.names}

    @cached_property
    def time_axes(self) -> dict[str, int]:
        """Of the inputs that grow with the clip."""
        short, long = (self.batch(noise(seconds * self._rate)) for seconds in (1, 2))
        grown = {name: np.flatnonzero(np.not_equal(short[name].shape, long[name].shape)) for name in short}
        return {name: int(axes[0]) for name, axes in grown.items() if axes.size}

    def inputs(self, clip: Array) -> Arrays:
        return self.padded(self.batch(clip))

    def padded(self, inputs: Arrays) -> Arrays:
        """To a length that the model takes. Coming after the processor, it is masked, and no mean counts it."""
        if not self.runner.declines(inputs):
            return inputs
        declared, own_names = self.runner.declared_inputs(), self.runner.input_names(inputs)
        for doublings in range(_DOUBLINGS):
            longer = dict(inputs)
            for name, axis in self.time_axes.items():
                values, known = inputs[name], declared.get(own_names[name])
                fixed = known.shape[axis] if known and len(known.shape) == values.ndim else None
                widths = [(0, 0)] * values.ndim
                widths[axis] = (0, max((fixed or values.shape[axis] << doublings) - values.shape[axis], 0))
                longer[name] = np.pad(values, widths)
            if not self.runner.declines(longer):
                return longer
        return inputs

    def most_samples(self) -> int | None:
        """The longest clip that the model takes. None if it takes any, and 0 if it takes none."""
        low, high = 0, _LONGEST_SECONDS * self._rate
        if not self.runner.declared_inputs() or not self._is_too_long(high):
            return None
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self._is_too_long(middle) else (middle, high)
        return low

    def _is_too_long(self, samples: int) -> bool:
        try:
            return bool(self.runner.declines(self.inputs(noise(samples))))
        except CannotRun:  # too short for the processor
            return False
