"""Measure a model's own rounding noise, layer by layer."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from portamento.model import Arrays, CannotRun, Case, Overrides, Runner
from portamento.model.randomness import one_ulp_away
from portamento.tensors import Array, Tensors
from portamento.tensors.dtypes import FLOAT64, as_real, is_float
from portamento.tensors.size import Size, gap, masked, numeric
from portamento.verification.recording import GRADIENT, LOSS, Layers, is_output, listen
from portamento.verification.weight_noise import refolded_anew, rounded_otherwise

Noise = dict[str, Size]

_FEW_VALUES = 32  # so few can all come out lucky in one run
_RUNS_FOR_FEW_VALUES = 4
_RUNS_WITHOUT_FLOAT64 = 2
_FURTHER_RUNS = 6


def apart(values: Array, again: Array) -> Size:
    """Leaving out masked places, and those that are NaN in both."""
    error = gap(values, again)
    mask = masked(values)
    if mask is None and error.finite:
        return error
    left_out = np.isnan(numeric(values)) & np.isnan(numeric(again))
    if mask is not None:
        left_out |= mask
    return gap(np.where(left_out, 0, numeric(values)), np.where(left_out, 0, numeric(again)))


class Movement:
    """A tap that keeps how far later runs move each value of a first one."""

    def __init__(self, values: Tensors) -> None:
        self._values = values
        self.noise: Noise = {}
        self.precise: set[str] = set()
        """The values that were heard in float64."""

    def __call__(self, name: str, again: Array) -> None:
        first = self._values.get(name)
        if first is None or first.shape != again.shape:
            return
        moved = apart(first.read(), again)
        if moved.finite:
            self.noise[name] = self.noise.get(name, Size()) | moved
        if again.dtype == FLOAT64 != first.dtype:
            self.precise.add(name)


def layer_noise(runner: Runner, case: Case, values: Tensors, as_run: Overrides, layers: Layers) -> Noise:
    """Against float64. Where that can't run, or says too little, against values that are moved by one ulp."""
    movement = Movement(values)

    def rerun(inputs: Arrays, overrides: Overrides) -> None:
        listen(runner, inputs, movement, replace(overrides, earlier=as_run.earlier, until=as_run.until), layers)

    with suppress(CannotRun):
        rerun(case.inputs, Overrides(dtype=FLOAT64))
    if weights := rounded_otherwise(runner):
        with suppress(CannotRun):
            rerun(case.inputs, Overrides(weights=weights))
    reached = {name: tensor for name, tensor in values.items() if not (as_run.until and is_output(name))}
    floats = {name: tensor for name, tensor in reached.items() if is_float(tensor.dtype)}
    # On a constant input every frame rounds alike, in both precisions, and that hides how unstable a norm is.
    constant = any(is_float(a.dtype) and a.size > 1 and not np.ptp(numeric(a)) for a in case.inputs.values())
    jitter = not movement.precise or (constant and case.extreme)
    if any(tensor.size < _FEW_VALUES and tensor.shape for tensor in floats.values()):
        runs = _RUNS_FOR_FEW_VALUES
    elif jitter or not movement.precise >= set(floats):
        runs = _RUNS_WITHOUT_FLOAT64
    else:
        runs = 0
    _shake(rerun, case.inputs, runs, jitter)
    return movement.noise


def further_noise(runner: Runner, inputs: Arrays, values: Tensors, as_run: Overrides, layers: Layers) -> Noise:
    """From more float32 runs, each with other last bits in the weights, or else in the inputs.

    Where one frame amplifies rounding, a layer's noise is a single random number, and two runs can both come out small.
    """
    movement = Movement(values)
    if runner.approximates:  # a long sum of weights is off by the same in every run, so no other bits show that
        with suppress(CannotRun):
            listen(runner, inputs, movement, replace(as_run, careful=True), layers)
    try:
        for seed in range(1, _FURTHER_RUNS + 1):
            if weights := refolded_anew(runner, seed):
                listen(runner, inputs, movement, replace(as_run, weights=weights), layers)
    except CannotRun:
        weights = {}
    if not weights:
        _shake(lambda moved, _: listen(runner, moved, movement, as_run, layers), inputs, _FURTHER_RUNS, jitter=False)
    return movement.noise


def shaken_noise(runner: Runner, inputs: Arrays, values: Tensors, as_run: Overrides, layers: Layers) -> Noise:
    """From one more float32 run, on inputs that are moved by one ulp. Every later sum then rounds anew."""
    movement = Movement(values)
    _shake(lambda moved, _: listen(runner, moved, movement, as_run, layers), inputs, 1, jitter=False)
    return movement.noise


def gradient_noise(runner: Runner, inputs: Arrays, values: Tensors) -> Noise:
    movement = Movement(values)

    def rerun(inputs: Arrays, overrides: Overrides) -> None:
        for prefix, arrays in zip((LOSS, GRADIENT), runner.gradients(inputs, overrides), strict=True):
            for name, array in arrays.items():
                movement(prefix + name, as_real(array))

    with suppress(CannotRun):
        rerun(inputs, Overrides(dtype=FLOAT64))
    # A ReLU whose input is nearly zero switches a gradient on or off, which one run seldom shows.
    _shake(rerun, inputs, _RUNS_FOR_FEW_VALUES, jitter=False)
    return movement.noise


def _shake(rerun: Callable[[Arrays, Overrides], None], inputs: Arrays, runs: int, jitter: bool) -> None:
    random = np.random.default_rng(0)
    for seed in range(runs):
        moved = {name: one_ulp_away(array, random) if array.size > 4 else array for name, array in inputs.items()}
        with suppress(CannotRun):
            rerun(moved, Overrides(jitter=seed if jitter else None))
