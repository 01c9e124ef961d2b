"""Which real numbers a compressed value can stand for. All bounds are in float32."""

import numpy as np

from portamento.formats.coreml.blobs import Packed
from portamento.formats.coreml.program import NARROW_BITS
from portamento.tensors import Array, Rounded, Tensor
from portamento.tensors.dtypes import FLOAT32, is_float, ulp
from portamento.tensors.tensor import Bounds

# Of the gap to the next entry. A half would do, if k-means weren't run on float16 values and stopped early.
_CELL = 0.75
_MOST_STEPS = 255  # from a grid's zero to its end


def stored_type(tensor: Tensor) -> str:
    return tensor.kind if isinstance(tensor, Packed) else tensor.dtype.name


def _spacing(values: Array) -> Array:
    """The gap above each magnitude, in its own dtype. Infinity has none."""
    with np.errstate(invalid="ignore", over="ignore"):
        return np.nan_to_num(np.spacing(np.abs(values)).astype(FLOAT32), nan=0.0, posinf=0.0)


def _of_codes(codes: Array, bits: int) -> Bounds:
    """Half a step each way, and whatever was clipped to the grid's ends."""
    least = -(2 ** (bits - 1)) if codes.dtype.kind == "i" else 0
    most = least + 2**bits - 1
    # A symmetric grid leaves one code at an end unused.
    bottom = min(int(codes.min(initial=most)), least + 1)
    top = max(int(codes.max(initial=least)), most - 1)
    steps = codes.astype(FLOAT32)
    return np.where(codes <= bottom, -np.inf, steps - 0.5), np.where(codes >= top, np.inf, steps + 0.5)


def of_stored(tensor: Tensor) -> Bounds:
    """For any operand: integer codes, floats, or the result of another compression."""
    if isinstance(tensor, Rounded):
        return tensor.bounds()
    values = tensor.read()
    if not is_float(values.dtype):
        return _of_codes(values, NARROW_BITS.get(stored_type(tensor), 8 * values.itemsize))
    reach = _spacing(values) * FLOAT32.type(0.51)
    return values.astype(FLOAT32) - reach, values.astype(FLOAT32) + reach


def largest_error(tensor: Tensor) -> Array:
    """How far each value is at most from what it stands for, if that wasn't clipped."""
    values, (low, high) = tensor.read().astype(FLOAT32), of_stored(tensor)
    below, above = (np.where(np.isfinite(side), side, 0) for side in (values - low, high - values))
    return np.asarray(np.maximum(below, above))


def scaled(bounds: Bounds, steps: Array, scale: Array) -> Bounds:
    """From bounds in steps to bounds in real numbers. `scale` broadcasts, and has the dtype that it is stored in."""
    step, count = scale.astype(FLOAT32), np.abs(steps) + 1
    # The weight was rounded to the scale's dtype, and so was its quotient; the scale itself perhaps only afterwards.
    slack = count * (np.abs(step) * FLOAT32.type(ulp(scale.dtype)) + _spacing(scale) / 2)
    with np.errstate(invalid="ignore"):
        first, second = bounds[0] * step, bounds[1] * step
        low, high = np.minimum(first, second) - slack, np.maximum(first, second) + slack
    # A group that is all zeros, or too small for its scale's dtype, has a scale of 0 and any codes.
    vanished = _MOST_STEPS * _spacing(scale)
    return np.where(step == 0, -vanished, low), np.where(step == 0, vanished, high)


def _of_scalars(table: Array, precision: float) -> Bounds:
    """`table` is (entries,), in any order, and may hold a value twice."""
    levels, place = np.unique(table, return_inverse=True)
    gaps = np.diff(levels)
    reach = gaps * _CELL
    if gaps.size and gaps.max() < 2 * gaps.min():
        # An even table's indices come from arithmetic on its whole range, in the weight's own precision.
        reach = np.maximum(reach, gaps / 2 + 2 * precision * (levels[-1] - levels[0]))
    return (levels - np.append(np.inf, reach))[place], (levels + np.append(reach, np.inf))[place]


def _of_vectors(table: Array) -> Bounds:
    """`table` is (entries, components). A cell is no box, so this is a wide one around it, open on its outer side."""
    entries, components = table.shape
    distances = np.sort(np.linalg.norm(table[:, None] - table, axis=-1), axis=1)
    reach = 2 * distances[:, min(2 * components, entries - 1), None]
    above = table > table.mean(axis=0)
    return np.where(above, table - reach, -np.inf), np.where(above, np.inf, table + reach)


def of_palettes(tables: Array, errors: Array) -> Bounds:
    """Each entry's cell. Both are (tables, entries, components), and `errors` is how far each entry was rounded."""
    precision = ulp(tables.dtype) if is_float(tables.dtype) else 0.0
    low, high = np.empty(tables.shape, FLOAT32), np.empty(tables.shape, FLOAT32)
    for index, table in enumerate(tables.astype(FLOAT32)):
        if table.shape[1] == 1:
            low[index, :, 0], high[index, :, 0] = _of_scalars(table[:, 0], precision)
        else:
            low[index], high[index] = _of_vectors(table)
    # Once for the entry, and once for the weight, which had the same dtype when it was clustered.
    return low - 2 * errors, high + 2 * errors
