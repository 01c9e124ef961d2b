"""Ask a model what it takes, by running it."""

import time
from collections.abc import Callable

import numpy as np

from portamento.model import Arrays, CannotRun, Runner
from portamento.tensors import Array
from portamento.tensors.dtypes import is_float
from portamento.tensors.size import numeric
from portamento.verification.probe.extent import Extent, extent_of

SILENCE, QUIET, LOUD = "silence", "a very quiet input", "an input past full scale"
LONG = "a much longer input"
SECOND_CALL = "a later call"

QUIET_GAIN = 1e-3
LOUD_PEAK = 4.0

LONGEST_FRAMES = 2_100
"""Past the usual limits of tables and windows: 512, 1,024, 1,500 and 2,048."""
LONGEST_SAMPLES = 35 * 16_000
"""Past the 30 seconds that many models are cut to."""
# A long case costs the values in all of its layers. It may have twice as many as the model has weights, within these.
_LEAST_VALUES, _MOST_VALUES = 8_000_000, 40_000_000
_MOST_CALLS = 5_000  # of layers; a recurrent cell and its gates are called anew for each frame
_SLOW_SECONDS = 10.0  # for a model whose layers can't be heard, so that its cost isn't known


def loud_gain(values: Array) -> float:
    """Four times as loud, and more if that is not yet four times full scale."""
    peak = float(np.abs(numeric(values)).max())
    return LOUD_PEAK / min(peak, 1.0) if peak else 1.0


def outputs_on(runner: Runner, inputs: Arrays) -> Arrays | None:
    """None if the model doesn't take these inputs, or makes NaN or nothing of them."""
    if runner.declines(inputs):
        return None
    try:
        outputs = runner.run(inputs)
    except CannotRun:
        return None
    broken = any(is_float(values.dtype) and np.isnan(numeric(values)).any() for values in outputs.values())
    return outputs if any(values.size for values in outputs.values()) and not broken else None


def accepts(runner: Runner, inputs: Arrays) -> bool:
    return outputs_on(runner, inputs) is not None


def longest_cheap(
    runner: Runner, resized: Callable[[int], Arrays], length: int, extent: Extent | None, most: int, at_least: int = 0
) -> int | None:
    """The longest multiple of `length`, from `at_least` up to `most`, that the model takes and that is cheap.

    `extent` is that of its layers at `length`.
    """
    if extent is None:
        return None
    weights = sum(tensor.size for tensor in runner.weights().values())
    affordable = min(max(2 * weights, _LEAST_VALUES), _MOST_VALUES)
    times = min(most // length, affordable // extent.values, LONGEST_FRAMES // extent.frames)
    if times * extent.calls > _MOST_CALLS and (twice := extent_of(runner, resized(2 * length))):
        times = min(times, max(_MOST_CALLS // max(twice.calls - extent.calls, 1), 2))
    # Whole multiples suit a model that needs a multiple of its stride.
    found = None
    for multiple in sorted({times >> halvings for halvings in range(times.bit_length())} - {1}):
        if length * multiple < at_least:
            continue
        started = time.process_time()
        if not accepts(runner, resized(length * multiple)):
            break
        found = length * multiple
        if time.process_time() - started > _SLOW_SECONDS:
            break
    return found
