"""Weights that right ports hold with other last bits. A float64 run only widens them, so it can't show that noise."""

from weakref import WeakKeyDictionary

import numpy as np

from portamento.model import Arrays, Runner
from portamento.tensors import Array, Rounded, Tensors
from portamento.tensors.dtypes import FLOAT32, ulp

_LEAST_POSITIONS = 32  # below this, an angle's rounding is within the floor of any tolerance
_REFOLDED_BYTES = 16 * 2**20

_known: WeakKeyDictionary[Runner, Arrays] = WeakKeyDictionary()


def rounded_otherwise(runner: Runner) -> Arrays:
    """Some of a model's weights, as another right implementation might have them."""
    if runner not in _known:
        matrices = _matrices(runner)
        _known[runner] = _refolded(matrices, seed=0) | _tables(matrices)
    return _known[runner]


def refolded_anew(runner: Runner, seed: int) -> Arrays:
    return _refolded(_matrices(runner), seed)


def _matrices(runner: Runner) -> Tensors:
    return {
        name: tensor
        for name, tensor in runner.weights().items()
        if tensor.dtype == FLOAT32 and len(tensor.shape) > 1 and tensor.size and not isinstance(tensor, Rounded)
    }


def _refolded(matrices: Tensors, seed: int) -> Arrays:
    """Each with a gain folded in and taken out again, which moves some of its values by one ulp.

    The smallest are taken. A short filter that cancels most of a waveform is where that outweighs all other rounding.
    """
    random = np.random.default_rng(seed)
    refolded: Arrays = {}
    nbytes = 0
    for name, tensor in sorted(matrices.items(), key=lambda item: item[1].size):
        nbytes += tensor.nbytes
        if nbytes > _REFOLDED_BYTES:
            break
        values = tensor.read()
        gain = np.asarray(random.uniform(0.5, 1, values.shape), FLOAT32)
        # Whole numbers are masks and counts, and no port rounds those.
        refolded[name] = np.where(values == np.rint(values), values, values * gain / gain)
    return refolded


def _tables(matrices: Tensors) -> Arrays:
    """Stored sinusoids, each moved by as much as its float32 angles may have been off."""
    blurred = {name: _blurred(one.read()) for name, one in matrices.items() if max(one.shape) >= _LEAST_POSITIONS}
    return {name: table for name, table in blurred.items() if table is not None}


def _blurred(table: Array) -> Array | None:
    """None unless it is sines or cosines: within ±1, with only 0 and 1 at one position, and more at the others."""
    if not 0.999 < table.max() <= 1 or table.min() < -1 or table.min() > -0.9:
        return None
    for axis in np.argsort(table.shape)[::-1]:
        rows = np.moveaxis(table, axis, 0).reshape(table.shape[axis], -1)
        origins = np.flatnonzero(((rows == 0) | (rows == 1)).all(axis=1))
        if len(origins) == 1 and len(rows) >= _LEAST_POSITIONS:
            shape = [-1 if other == axis else 1 for other in range(table.ndim)]
            positions = np.abs(np.arange(len(rows)) - origins[0]).reshape(shape)
            # The fastest channels turn by about a radian a step, and most by far less.
            blur = positions * (ulp(FLOAT32) / 8) * np.random.default_rng(0).standard_normal(table.shape)
            return np.asarray(table + blur, FLOAT32)
    return None
