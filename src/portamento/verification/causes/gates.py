"""The reference's recurrent cells that may be at fault, and where the port keeps each of their gates.

The port's are found by value, so its names, its packing and its framework don't matter.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from portamento.model import Overrides
from portamento.tensors import Array, Shape, Tensors
from portamento.tensors.dtypes import FLOAT64, is_float
from portamento.verification.causes.unpaired import mends, unproven
from portamento.verification.matching.blocks import WeightBlock, cut, forms, lines_shape, written
from portamento.verification.matching.cells import Cell, cells_of
from portamento.verification.suspect import Suspect

Changes = list[tuple[WeightBlock, Array]]

_ALIKE = 4e-3  # of the root mean square: bfloat16 keeps a value this well

SHARES = ((1, 0), (0, 1), (1, 1), (2, 0), (0, 2), (1, 2), (2, 1), (2, 2))
"""How many times a port's bias may hold the first of a gate's two biases, and the second."""


@dataclass(frozen=True)
class GatePlace:
    block: WeightBlock
    gate: int
    """The reference's gate whose values are there."""
    values: Array


@dataclass(frozen=True)
class CellTwin:
    """A cell of the reference, and its values' places in the port. Each list is in the order that the port has them."""

    cell: Cell
    inputs: list[GatePlace]
    hidden: list[GatePlace]
    first_biases: list[GatePlace]
    """Those that hold the input's bias, by itself or in a sum."""
    second_biases: list[GatePlace]

    @property
    def groups(self) -> tuple[list[GatePlace], ...]:
        return self.inputs, self.hidden, self.first_biases, self.second_biases


def distance(found: Array, wanted: Array) -> float:
    """As a share of what is wanted."""
    wanted = wanted.astype(FLOAT64)
    return float(np.linalg.norm(found.astype(FLOAT64) - wanted) / (np.linalg.norm(wanted) or 1e-30))


def alike(found: Array, wanted: Array) -> bool:
    return distance(found, wanted) < _ALIKE


def biases_of(cell: Cell, gate: int, tensors: Tensors) -> tuple[Array, Array]:
    """The input's and the state's. One that the cell doesn't have is zero."""
    first, second = (
        block.read(tensors).astype(FLOAT64) if block else np.zeros(cell.units)
        for block in (cell.input_bias[gate], cell.hidden_bias[gate])
    )
    return first, second


def mends_with(suspect: Suspect, changes: Changes) -> bool:
    weights = written(suspect.port.weights(), changes)
    return bool(weights) and mends(suspect, Overrides(weights=weights))


def suspected_cells(suspect: Suspect) -> list[Cell]:
    return [cell for cell in cells_of(suspect.reference) if unproven(suspect, cell.path)]


def _blocks(tensors: Tensors, shape: Shape) -> Iterator[tuple[WeightBlock, Array]]:
    for name, tensor in tensors.items():
        for form in forms(tensor.shape) if is_float(tensor.dtype) and tensor.size else ():
            if lines_shape(tensor.shape, form)[1:] == shape[1:] and (blocks := cut(name, tensor.shape, form, shape[0])):
                values = tensor.read()
                yield from ((block, block.of(values)) for block in blocks)


def twins_of(suspect: Suspect) -> list[CellTwin]:
    """For each suspected cell whose matrices the port has."""
    cells = suspected_cells(suspect)
    reference, port = suspect.reference.weights(), suspect.port.weights()
    blocks = cache(lambda shape: list(_blocks(port, shape)))

    def places(wanted: Sequence[tuple[int, Array]]) -> Iterator[tuple[GatePlace, int]]:
        """Each block of the port's that has one of these gates' values, and which of them is nearest."""
        for block, values in blocks(wanted[0][1].shape):
            # One line tells a stranger, and a matrix may be large.
            near = [n for n, (_, one) in enumerate(wanted) if one.any() and (one.ndim == 1 or alike(values[0], one[0]))]
            nearest = min(near, key=lambda n: distance(values, wanted[n][1]), default=None)
            if nearest is not None and alike(values, wanted[nearest][1]):
                yield GatePlace(block, wanted[nearest][0], values), nearest

    twins = []
    for cell in cells:
        inputs, hidden = (
            [place for place, _ in places([(gate, block.read(reference)) for gate, block in enumerate(matrices)])]
            for matrices in (cell.inputs, cell.hidden)
        )
        pairs = [biases_of(cell, gate, reference) for gate in range(cell.gates)]
        biases = list(places([(gate, a * x + b * y) for a, b in SHARES for gate, (x, y) in enumerate(pairs)]))
        first = [place for place, nearest in biases if SHARES[nearest // cell.gates][0]]
        second = [place for place, nearest in biases if not SHARES[nearest // cell.gates][0]]
        if len(inputs) == len(hidden) == cell.gates:
            twins.append(CellTwin(cell, inputs, hidden, first, second))
    return twins
