"""A matrix that has some of the reference's rows and not others, where the probe reads only the right ones."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from portamento.model import CannotRun, Divergence, Runner
from portamento.tensors import Array, Tensor, Tensors
from portamento.tensors.size import numeric, size_of
from portamento.verification.layers import Comparison
from portamento.verification.pairing import kind_of
from portamento.verification.weights.unreached import moves_an_output, plain_runs

_GATES = re.compile(r"weight_(ih|hh)_l\d")
_COLUMNS = 8  # enough to tell that two rows are the same one


@dataclass(frozen=True)
class _Likeness:
    same: float
    """The most by which two copies of one row differ, as a share of its size."""
    other: float
    """The least by which a wrong row differs, as a share of the table's size."""


_EXACT = _Likeness(same=1e-5, other=1e-3)  # between the two is a table that was computed in another precision
_ROUNDED = _Likeness(same=2e-2, other=0.25)


@dataclass(frozen=True)
class _Overlap:
    """The port's matrix is, in some of its rows, the reference's times a gain."""

    source: str
    reference_axis: int
    port_axis: int
    gain: float
    likeness: _Likeness


def _rows(values: Array, axis: int) -> Array:
    """(rows, all the rest), with rows along the first or the last of the axes that are longer than 1."""
    core = numeric(values).squeeze()
    return core.reshape(len(core), -1) if axis == 0 else core.reshape(-1, core.shape[-1]).T


def _row_shape(tensor: Tensor, axis: int) -> tuple[int, int] | None:
    lengths = [length for length in tensor.shape if length > 1]
    return (lengths[axis], tensor.size // lengths[axis]) if len(lengths) > 1 else None


def _shared_gain(reference: Array, port: Array, same: float) -> float | None:
    """The factor by which several rows of these (rows, few columns) samples are the same. 1 is enough with one row."""
    count = min(len(reference), len(port))
    reference, port = reference[:count].astype(np.float64), port[:count].astype(np.float64)
    # Rows of a mask or of zeros are alike in any two models.
    telling = (np.diff(np.sort(reference, axis=1), axis=1) != 0).sum(axis=1) >= min(reference.shape[1], 4) - 1
    with np.errstate(all="ignore"):
        gains = (reference * port).sum(axis=1) / np.square(reference).sum(axis=1)
        left = np.linalg.norm(port - gains[:, None] * reference, axis=1) / np.linalg.norm(port, axis=1)
    gains = gains[telling & (left < same)]
    if np.isclose(gains, 1, _EXACT.same, 0).any():
        return 1.0
    middle = float(np.sort(gains)[len(gains) // 2]) if len(gains) else 0.0
    return middle if np.isclose(gains, middle, same, 0).sum() > max(len(gains) // 2, 1) else None


def unseen_rows(comparison: Comparison, reference: Tensors, extra: Tensors) -> Divergence | None:
    """`extra` are the port's weights that have no twin in the reference."""
    likeness = _ROUNDED if any(comparison.leftovers) else _EXACT

    @cache
    def sample(name: str, axis: int) -> Array:
        return _rows(reference[name].read(), axis)[:, :_COLUMNS].copy()

    def overlaps(tensor: Tensor) -> Iterator[_Overlap]:
        for port_axis in (0, -1):
            shape = _row_shape(tensor, port_axis)
            alike = [
                (name, axis)
                for name, other in reference.items()
                for axis in (0, -1)
                if shape and (_row_shape(other, axis) or (0, 0))[1] == shape[1]
            ]
            found = _rows(tensor.read(), port_axis)[:, :_COLUMNS] if alike else np.zeros(0)
            for name, axis in alike:
                if gain := _shared_gain(sample(name, axis), found, likeness.same):
                    yield _Overlap(name, axis, port_axis, gain, likeness)

    for name, tensor in extra.items():
        overlap = next(overlaps(tensor), None)
        # Libraries order a recurrent layer's gates in their own ways, and any input reads all their rows.
        if overlap and (_GATES.search(name) or _GATES.search(overlap.source)):
            continue
        if overlap and (fault := _fault(comparison, name, tensor.read(), reference[overlap.source].read(), overlap)):
            return fault
    return None


def _is_looked_up(runner: Runner, weight: str) -> bool:
    tables = (layer for layer, known in runner.layers.items() if kind_of(known.kind) == "embedding")
    return any(weight in runner.weights_of(layer) for layer in tables)


def _fault(comparison: Comparison, name: str, port: Array, reference: Array, overlap: _Overlap) -> Divergence | None:
    wanted = _rows(reference, overlap.reference_axis) * overlap.gain
    found = _rows(port, overlap.port_axis)
    count = min(len(wanted), len(found))
    errors = np.sqrt(np.square(found[:count] - wanted[:count], dtype=np.float64).mean(axis=1))
    wrong = np.flatnonzero(~(errors <= overlap.likeness.other * size_of(wanted).rms))
    layer = overlap.source.rpartition(".")[0] or overlap.source
    looked_up = _is_looked_up(comparison.port, name)
    if not wrong.size:
        if len(found) >= len(wanted) or not looked_up or not _is_looked_up(comparison.reference, overlap.source):
            return None
        evidence = f"{name} has only the first {len(found):,} of the {len(wanted):,} rows of {overlap.source}."
        return Divergence(layer, "different weights", f"Load all of {name}.", (evidence,))
    # If the port needs its own rows to be right, another of its weights makes up for them.
    mended = found.copy()
    mended[wrong] = wanted[wrong]
    mended = (mended if overlap.port_axis == 0 else mended.T).reshape(port.shape).astype(port.dtype)
    try:
        for one in (comparison, *comparison.further):
            allowed = {row.port_name: row.tolerance for row in one.layers()}
            if moves_an_output(one.port, {name: mended}, plain_runs(one.port_runs.values()), allowed):
                return None
    except CannotRun:
        if not looked_up:
            return None
    rows = f"{wrong.size:,} of the {count:,} rows of {name}, from {wrong[0]} to {wrong[-1]},"
    evidence = f"{rows} are {'not those of ' + overlap.source if found[wrong].any() else 'all zeros'}."
    unseen = "No input reached them, so the outputs don't show it."
    return Divergence(layer, "different weights", f"Load all of {name}.", (evidence, unseen))
