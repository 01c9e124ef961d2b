"""Hold one pair of values to its tolerance."""

import math

import numpy as np

from portamento.tensors import Array
from portamento.tensors.dtypes import is_float
from portamento.tensors.size import Size, gap, numeric, size_of
from portamento.verification.pairing import Pair
from portamento.verification.recording import is_output
from portamento.verification.runs import Run
from portamento.verification.tolerance import MULTIPLE, Tolerance, unmasked
from portamento.verification.verdict import Compared

ROUNDING_MULTIPLE = 4
"""Where rounding can't be taken out, a layer may differ by this many times what that rounding does to it."""

_ROUNDED_MASK = 1.0  # a mask in few bits is only known to be huge
_MOST_CODES_CHANGED = 0.5  # rounding changes some of a model's codes or labels, and a fault nearly all
_LEAST_PCM_PEAK = 4096  # smaller numbers may be codes or labels
_PCM_NOISE = 5e-6  # of the signal. A scale of 32,767 for 32,768 is 3e-5.


def rounding_noise(pair: Pair, reference: Run, port: Run) -> Size:
    """The rounding that is left in either model, as the noise that allows for it."""
    moved = reference.rounding.get(pair.reference, Size()) | port.rounding.get(pair.port, Size())
    return moved * (ROUNDING_MULTIPLE / MULTIPLE)


def judge(pair: Pair, case: str, reference: Array, port: Array, noise: Size, rounding: Size | None = None) -> Compared:
    """`port` is already laid out as `reference`, if it can be. `rounding` is None if none is left in either."""
    output = is_output(pair.reference)
    reference, port = unmasked(reference, port) if rounding is None else unmasked(reference, port, _ROUNDED_MASK)
    if not output:
        reference, port = _without_shared_nans(reference, port)
    tolerance = Tolerance.of(reference, noise, output)
    if rounding and is_float(reference.dtype):
        tolerance = Tolerance(tolerance.noise | rounding, tolerance.scale)
    error, problem = Size(math.inf, math.inf), ""
    if port.shape != reference.shape:
        problem = f"the port's shape is {port.shape}, not {reference.shape}"
    elif not (error := gap(reference, port)).finite:
        problem = f"NaN or infinity in the {'port' if tolerance.scale.finite else 'reference'}"
    passed = tolerance.allows(error)
    if rounding is not None and not is_float(reference.dtype) and not problem and reference.size:
        passed = bool(np.mean(reference != port) <= _MOST_CODES_CHANGED)
    elif not problem and _is_same_pcm(reference, port):
        passed = True
    return Compared(
        name=pair.reference,
        port_name=pair.port,
        paired_by=pair.by,
        case=case,
        shape=reference.shape,
        error=error.peak,
        noise=tolerance.noise.peak,
        tolerance=tolerance.noise.peak * MULTIPLE,
        times_noise=tolerance.times_noise(error),
        relative=tolerance.relative(error),
        passed=passed and not problem,
        problem=problem,
    )


def _is_same_pcm(reference: Array, port: Array) -> bool:
    """16-bit audio is rounded from floats, so a few samples at the edge of a step land on its other side."""
    if reference.dtype != np.int16 or size_of(reference).peak < _LEAST_PCM_PEAK:
        return False
    steps = np.abs(reference.astype(np.int64) - port)
    return bool(steps.max() <= 1 and steps.sum() <= 1 + _PCM_NOISE * size_of(reference).rms * steps.size)


def _without_shared_nans(reference: Array, port: Array) -> tuple[Array, Array]:
    """A fully masked row of attention is NaN in any right model, which then overwrites it."""
    if reference.shape != port.shape or not is_float(reference.dtype) or not reference.size:
        return reference, port
    if not np.isnan(numeric(reference).max()):
        return reference, port
    shared = np.isnan(numeric(reference)) & np.isnan(numeric(port))
    return np.where(shared, 0, numeric(reference)), np.where(shared, 0, numeric(port))


def unmeasured(pair: Pair, case: str, problem: str) -> Compared:
    return Compared(pair.reference, pair.port, pair.by, case, (), math.inf, 0, 0, math.inf, math.inf, False, problem)
