"""Solve for a scalar of a graph, such as a scale or an epsilon, that has no twin to copy."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from portamento.model import Artifact, Overrides
from portamento.tensors import Array, Tensors
from portamento.tensors.dtypes import FLOAT64, is_float
from portamento.tensors.size import size_of
from portamento.verification.compare import Options
from portamento.verification.layout import aligned
from portamento.verification.networks import Models
from portamento.verification.probe import Probe
from portamento.verification.recording import tapped
from portamento.verification.verdict import Verdict

_MOST_CONSTANTS = 16
_STEPS = 10
_FITS = 1e-3  # the share of the error that a right constant leaves, at most


def fitted_constants(
    reference: Artifact, port: Artifact, constants: Tensors, verdict: Verdict, probe: Probe, options: Options
) -> Iterator[Overrides]:
    """Each is a value with which the first wrong layer is right."""
    scalars = {name: tensor for name, tensor in constants.items() if tensor.size == 1 and is_float(tensor.dtype)}
    row = next((row for row in verdict.layers if not row.passed), None)
    if not scalars or row is None:
        return
    models = Models(reference, port, probe, options.evaluate)
    inputs = next((case.inputs for case in models.cases if case.name == row.case), models.cases[0].inputs)
    wanted = tapped(models.reference.runner, inputs, {row.name}, Overrides(until=row.name)).get(row.name)
    if wanted is None:
        return
    for name, tensor in list(scalars.items())[:_MOST_CONSTANTS]:

        def mend(value: float, name: str = name, shape: tuple[int, ...] = tensor.shape) -> Overrides:
            return Overrides(weights={name: np.full(shape, value, FLOAT64)}, until=row.port_name)

        def error(value: float, mend: Callable[[float], Overrides] = mend) -> Array | None:
            found = tapped(models.port.runner, inputs, {row.port_name}, mend(value)).get(row.port_name)
            found = None if found is None else aligned(found, wanted)
            return None if found is None or not np.isfinite(found).all() else found.astype(FLOAT64) - wanted

        if (value := _solved(error, float(tensor.read().item()))) is not None:
            yield mend(value)


def _solved(error: Callable[[float], Array | None], start: float) -> float | None:
    """The plainest number that removes the error, by secant steps on its least squares."""

    def size(value: float) -> float:
        left = error(value)
        return math.inf if left is None else size_of(left).rms

    # A scale may be off by any factor, and an epsilon by several powers of ten.
    starts = [start * factor for factor in (1, 0.5, 2, 1e-1, 1e1, 1e-2, 1e2, 1e-4, 1e4, -1)] if start else [0.0, 1.0]
    sizes = {value: size(value) for value in starts}
    best = min(sizes, key=sizes.__getitem__)
    previous, value = best, best * 1.05 or 1e-3
    before = error(previous)
    for _ in range(_STEPS):
        now = error(value)
        if before is None or now is None or not (change := now - before).any():
            break
        sizes[value] = size_of(now).rms
        step = float(np.vdot(change, now) / np.vdot(change, change)) * (value - previous)
        previous, before, value = value, now, value - step
    best = min(sizes, key=sizes.__getitem__)
    if not sizes[best] < _FITS * sizes[start]:
        return None
    roots = [math.copysign(max(round(abs(best) ** power), 1) ** (1 / power), best) for power in (-1, 2, -2, -4) if best]
    digits = [float(f"{best:.{count}g}") for count in range(1, 7)]
    plainest = (0.0, *digits[:3], *roots, *digits[3:])
    return next((value for value in plainest if size(value) <= 1.5 * sizes[best]), best)
