"""A tensor whose shape and dtype are known, and whose values are read only when asked for."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from portamento.tensors.dtypes import FLOAT32, DType, ulp

Array = np.ndarray[Any, Any]
Shape = tuple[int, ...]
Bounds = tuple[Array, Array]
"""For each element, the least and the most that could have been rounded to it. Infinite where a grid ends."""

# Small enough that a block is still in the core's own cache when it is checksummed, cast and written.
BLOCK_BYTES = 512 * 1024
_SUMMING_ULPS = 4


class Tensor(ABC):
    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape = tuple(shape)
        self.dtype = dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def streams(self) -> bool:
        """Whether `blocks` runs without holding the whole tensor."""
        return True

    @abstractmethod
    def blocks(self) -> Iterator[Array]:
        """The values in C order, as flat arrays of any lengths. Each is valid until the next is taken."""

    def read(self) -> Array:
        """All the values, C-contiguous."""
        values = np.empty(self.size, self.dtype)
        start = 0
        for block in self.blocks():
            values[start : start + block.size] = block
            start += block.size
        return values.reshape(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.read(), dtype=dtype)

    def __repr__(self) -> str:
        return f"Tensor({self.shape}, {self.dtype})"


Tensors = dict[str, Tensor]


def blocks_of(values: Array) -> Iterator[Array]:
    """An array of any strides in C order, copying no more than a block at a time."""
    if values.nbytes <= BLOCK_BYTES:
        yield np.ascontiguousarray(values).reshape(-1)
        return
    rows = BLOCK_BYTES // (values.nbytes // len(values))
    if rows:
        for start in range(0, len(values), rows):
            yield np.ascontiguousarray(values[start : start + rows]).reshape(-1)
    else:
        for row in values:
            yield from blocks_of(row)


class Held(Tensor):
    """Values that are already in memory."""

    def __init__(self, values: Array) -> None:
        super().__init__(values.shape, values.dtype)
        self._values = values

    def blocks(self) -> Iterator[Array]:
        return blocks_of(self._values)

    def read(self) -> Array:
        return np.asarray(self._values, order="C")


class Computed(Tensor):
    """Values that have to be worked out whole, such as a transpose."""

    def __init__(self, shape: Shape, dtype: DType, compute: Callable[[], Array]) -> None:
        super().__init__(shape, dtype)
        self._compute = compute

    @property
    def streams(self) -> bool:
        return False

    def blocks(self) -> Iterator[Array]:
        return blocks_of(self._compute())

    def read(self) -> Array:
        return np.asarray(self._compute(), order="C")


class Rounded(Computed):
    """Values that were stored in few bits, and so stand for others that are near them."""

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        compute: Callable[[], Array],
        scheme: str,
        bounds: Callable[[], Bounds],
        knows_its_groups: bool = False,
    ) -> None:
        super().__init__(shape, dtype, compute)
        self.scheme = scheme
        self.bounds = bounds
        self.knows_its_groups = knows_its_groups
        """Where all the values that share a step are zero, its bounds are zero too, whatever that step is."""


class Folded(Computed):
    """A weight worked out from its weight norm, which no two implementations do to the same bits."""

    def __init__(self, shape: Shape, dtype: DType, compute: Callable[[], Array], terms: int) -> None:
        super().__init__(shape, dtype, compute)
        self.terms = terms
        """How many squares each norm adds up."""


def leeway(tensor: Tensor) -> float:
    """How far, as a share of each value, another right computation of a tensor may be from ours.

    torch adds up a norm's squares in float32. Measured on up to 230,400 of them, each costs about 2**-31 at worst.
    """
    return tensor.terms * 2.0**-30 if isinstance(tensor, Folded) else 0.0


class Streamed(Tensor):
    """Values worked out a block at a time from other tensors, such as a cast."""

    def __init__(self, shape: Shape, dtype: DType, blocks: Callable[[], Iterator[Array]], *sources: Tensor) -> None:
        super().__init__(shape, dtype)
        self._blocks = blocks
        self._sources = sources

    @property
    def streams(self) -> bool:
        return all(source.streams for source in self._sources)

    def blocks(self) -> Iterator[Array]:
        return self._blocks()


class Summed(Streamed):
    """A weight with an adapter added to it. Where the terms cancel, their rounding is large beside their sum."""

    def __init__(self, total: Tensor, term_sizes: Callable[[], Array]) -> None:
        super().__init__(total.shape, total.dtype, total.blocks, total)
        self.term_sizes = term_sizes
        """For each element, the sum of its terms' absolute values."""


def margin(wanted: Tensor, stored: Tensor) -> Array | float:
    """How far each of `wanted` may be from what was rounded to `stored`, if someone else worked it out.

    PEFT merges in the model's own precision, so a half-precision port may have had each term rounded.
    """
    if not isinstance(wanted, Summed):
        return 0.0
    return wanted.term_sizes() * max(ulp(stored.dtype), _SUMMING_ULPS * ulp(FLOAT32))
