"""A block of a tensor: the rows that one gate of a recurrent layer has."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from portamento.model import Arrays
from portamento.tensors import Array, Shape, Tensors

Form = Literal["rows", "columns", "flat"]
"""How a tensor is read as a line for each unit: down its leading axes, across its last, or as one long vector."""

_MOST_BLOCKS = 16  # ONNX's bias of a two-way LSTM: directions, two biases, gates


def lines(values: Array, form: Form) -> Array:
    if form == "flat":
        return values.reshape(-1)
    return values.reshape(-1, values.shape[-1]) if form == "rows" else values.T


def lines_shape(shape: Shape, form: Form) -> Shape:
    return lines(np.broadcast_to(False, shape), form).shape


@dataclass(frozen=True)
class WeightBlock:
    name: str
    form: Form
    index: int
    units: int

    def of(self, values: Array) -> Array:
        """(units, inputs) of a matrix, or (units,) of a bias."""
        return lines(values, self.form)[self.index * self.units : (self.index + 1) * self.units]

    def read(self, tensors: Tensors) -> Array:
        return self.of(tensors[self.name].read())


def cut(name: str, shape: Shape, form: Form, units: int) -> list[WeightBlock]:
    """All of a tensor's blocks, or none if it doesn't divide into them."""
    count, rest = divmod(lines_shape(shape, form)[0], units)
    return [] if rest or count > _MOST_BLOCKS else [WeightBlock(name, form, index, units) for index in range(count)]


def forms(shape: Shape) -> Iterator[Form]:
    """The ways in which a tensor of this shape may hold gates."""
    if len(shape) == 1 or (len(shape) == 2 and shape[0] <= 2):
        yield "flat"
    if len(shape) == 2 or (len(shape) == 3 and shape[0] <= 2):
        yield "rows"
    if len(shape) == 2:
        yield "columns"


def written(tensors: Tensors, changes: Iterable[tuple[WeightBlock, Array]]) -> Arrays:
    """Copies of the tensors that these new values of their blocks change."""
    copies: Arrays = {}
    for block, values in changes:
        if block.name not in copies:
            copies[block.name] = np.array(tensors[block.name].read(), order="C")
        block.of(copies[block.name])[...] = values
    return {name: values for name, values in copies.items() if not np.array_equal(values, tensors[name].read())}
