"""Match recurrent layers by value: their gates are in another order, their directions stacked, their biases summed."""

from collections import defaultdict
from collections.abc import Iterator
from hashlib import blake2b

import numpy as np

from portamento.tensors import Array, Tensors
from portamento.tensors.dtypes import FLOAT32, DType, is_float
from portamento.verification.matching.blocks import WeightBlock, cut, forms
from portamento.verification.matching.cells import named_cells, widths_in
from portamento.verification.matching.links import Link
from portamento.verification.matching.repacking import SECOND_BIAS, links_for, zeros

_MOST_SUMMED = 2048  # blocks of biases, each of which is tried with every other


def _rounded(values: Array, dtype: DType) -> Array:
    with np.errstate(over="ignore"):
        return (values if values.dtype == dtype else values.astype(FLOAT32)).astype(dtype)


def _key(values: Array) -> bytes:
    return blake2b(np.ascontiguousarray(values).tobytes(), digest_size=16).digest()


class _Sources:
    """A's blocks of one height, by their values in one of B's dtypes."""

    def __init__(self, a: Tensors, units: int, dtype: DType) -> None:
        self._dtype = dtype
        self._by_value: dict[bytes, list[WeightBlock]] = defaultdict(list)
        self._vectors: list[tuple[WeightBlock, Array]] = []
        for name, tensor in a.items():
            blocks = [block for form in forms(tensor.shape) for block in cut(name, tensor.shape, form, units)]
            values = tensor.read() if blocks else np.empty(0)
            for block in blocks:
                self._by_value[_key(_rounded(block.of(values), dtype))].append(block)
                if block.form == "flat":
                    self._vectors.append((block, block.of(values).astype(np.result_type(FLOAT32, dtype))))
        starts = np.array([values[0] for _, values in self._vectors[:_MOST_SUMMED]])
        self._first_sums = _rounded(starts[:, None] + starts, dtype)

    def of(self, wanted: Array, used: set[WeightBlock]) -> tuple[WeightBlock, ...] | None:
        """No blocks for zeros, and None if these values aren't to be had."""
        if not wanted.any():
            return ()
        alike = [
            block for block in self._by_value.get(_key(wanted), ()) if (block.form == "flat") == (wanted.ndim == 1)
        ]
        if alike:
            return (min(alike, key=used.__contains__),)
        for one, other in np.argwhere(self._first_sums == wanted[0]) if wanted.ndim == 1 else ():
            (first, x), (second, y) = self._vectors[one], self._vectors[other]
            if one < other and np.array_equal(_rounded(x + y, self._dtype), wanted):
                return first, second
        return None


def _origins(a: Tensors, b: Tensors, units: int) -> dict[WeightBlock, tuple[WeightBlock, ...]]:
    sources = {dtype: _Sources(a, units, dtype) for dtype in {tensor.dtype for tensor in b.values()}}
    origins: dict[WeightBlock, tuple[WeightBlock, ...]] = {}
    used: set[WeightBlock] = set()
    for name, tensor in b.items():
        for blocks in filter(None, (cut(name, tensor.shape, form, units) for form in forms(tensor.shape))):
            values = tensor.read()
            found: dict[WeightBlock, tuple[WeightBlock, ...]] = {}
            for block in blocks:
                if (origin := sources[tensor.dtype].of(block.of(values), used)) is None:
                    break
                found[block] = origin
            if len(found) == len(blocks) and any(found.values()):
                origins |= found
                used.update(*found.values())
                break
    return origins


def _loses_nothing(link: Link, a: Tensors, origins: dict[WeightBlock, tuple[WeightBlock, ...]]) -> bool:
    taken = {source for block, sources in origins.items() if block.name in link.targets for source in sources}
    every = {block for one in taken for block in cut(one.name, a[one.name].shape, one.form, one.units)}
    return not any(block.read(a).any() for block in every - taken)


def match_gates(a: Tensors, b: Tensors, widths: set[int]) -> Iterator[Link]:
    """`a` and `b` are what is left of each side, and `widths` are the units that their cells may have."""
    a, b = ({name: one for name, one in side.items() if is_float(one.dtype) and one.size} for side in (a, b))
    for units in sorted(widths, reverse=True):
        origins = _origins(a, b, units) if a and b else {}
        for link in [link for link in links_for(origins, a, b) if _loses_nothing(link, a, origins)]:
            yield link
            a = {name: tensor for name, tensor in a.items() if name not in link.sources}
            b = {name: tensor for name, tensor in b.items() if name not in link.targets}


def stored_zeros(a: Tensors, b: Tensors, filled: set[str]) -> Iterator[Link]:
    """What B has in zeros for its recurrent layers: a graph's first states, and a bias that was summed into another."""
    widths = {directions * units for units in widths_in(a) | widths_in(b) for directions in (1, 2)}
    # Zeros in a weight's shape are more likely a weight that was never loaded.
    weights = {tuple(sorted(tensor.shape)) for tensor in a.values()}
    summed = {name for cell in named_cells(b) if len(cell.names - filled) == 1 for name in cell.names}
    for name, tensor in b.items():
        shape = tensor.shape
        is_state = len(shape) in (2, 3) and shape[-1] in widths and tuple(sorted(shape)) not in weights
        is_bias = len(shape) == 1 and name in summed
        if name not in filled and (is_state or is_bias) and is_float(tensor.dtype) and not tensor.read().any():
            yield zeros(name, b, SECOND_BIAS if is_bias else "a recurrent layer's first state")
