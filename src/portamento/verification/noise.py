"""Measure a model's own rounding noise, layer by layer."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from portamento.model import PLAIN, Arrays, CannotRun, Runner, Tap, Overrides
from portamento.verification.recording import GRADIENT, LOSS, OUTPUT
from portamento.tensors.size import Size, gap
from portamento.verification.tolerance import one_ulp_away
from portamento.tensors import Array, Tensors
from portamento.tensors.dtypes import FLOAT64, is_float

Noise = dict[str, Size]

_FEW_VALUES = 32  # so few can all come out lucky in one run
_EXTRA_RUNS = 4


def layer_noise(runner: Runner, inputs: Arrays, values: Tensors) -> Noise:
    def rerun(inputs: Arrays, tap: Tap, overrides: Overrides) -> None:
        for name, output in runner.run(inputs, tap, overrides).items():
            tap(OUTPUT + name, output)

    return _measure(rerun, inputs, values)


def gradient_noise(runner: Runner, inputs: Arrays, values: Tensors) -> Noise:
    def rerun(inputs: Arrays, tap: Tap, overrides: Overrides) -> None:
        for prefix, arrays in zip((LOSS, GRADIENT), runner.gradients(inputs, overrides), strict=True):
            for name, array in arrays.items():
                tap(prefix + name, array)

    # A ReLU whose input is nearly zero switches a gradient on or off, which one run seldom shows.
    return _measure(rerun, inputs, values, again_anyway=True)


def _measure(
    rerun: Callable[[Arrays, Tap, Overrides], None], inputs: Arrays, values: Tensors, again_anyway: bool = False
) -> Noise:
    """Against float64. Where that can't run, or says too little, against inputs moved by one ulp."""
    noise: Noise = {}
    precise: set[str] = set()

    def tap(name: str, again: Array) -> None:
        if name in values and values[name].shape == again.shape:
            moved = gap(values[name].read(), again)
            if moved.finite:
                noise[name] = noise.get(name, Size()) | moved
            if again.dtype == FLOAT64 != values[name].dtype:
                precise.add(name)

    with suppress(CannotRun):
        rerun(inputs, tap, Overrides(dtype=FLOAT64))
    floats = {name: tensor for name, tensor in values.items() if is_float(tensor.dtype)}
    few = again_anyway or any(tensor.size < _FEW_VALUES and tensor.shape for tensor in floats.values())
    random = np.random.default_rng(0)
    for _ in range(_EXTRA_RUNS if few else 0 if precise >= set(floats) else 2):
        with suppress(CannotRun):
            rerun({name: one_ulp_away(array, random) for name, array in inputs.items()}, tap, PLAIN)
    return noise
