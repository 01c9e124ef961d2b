"""Hold a graph's initialisers to a source's tensors, each by the way that the graph's nodes use it.

Nothing here, or in a family's account, comes from the builders: a mistake in one must not be made twice.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import dropwhile, pairwise

import numpy as np

from portamento.backends.onnx.patterns import ProductPattern, joined_product, product_giving
from portamento.backends.onnx.wiring import Miswired, Operand, Wiring
from portamento.errors import some
from portamento.model import Divergence, Expected
from portamento.tensors import Array, Computed, Shape, Tensor, Tensors
from portamento.tensors.dtypes import FLOAT32
from portamento.tensors.tensor import Folded, Summed

_EXPORT_AGAIN = "Export it again from this source."


@dataclass(frozen=True)
class Wanted:
    """Values that are worked out from the source when they are asked for."""

    shape: Shape
    read: Callable[[], Array]
    sources: tuple[str, ...] = ()
    terms: int = 0
    """Of the weight norm that was folded into them, if one was."""
    term_sizes: "Wanted | None" = None
    """If an adapter was added to them: as `Summed` has them."""

    def arranged(self, move: Callable[[Array], Array]) -> "Wanted":
        """`move` only selects, repeats or reorders."""
        shape = move(np.broadcast_to(False, self.shape)).shape
        term_sizes = self.term_sizes and self.term_sizes.arranged(move)
        return replace(self, shape=shape, read=lambda: move(self.read()), term_sizes=term_sizes)


def computed(formula: Callable[..., Array], *parts: Wanted) -> Wanted:
    """For small tensors, since it is worked out at once. With no parts, a constant of the architecture."""
    values = np.asarray(formula(*(part.read() for part in parts)), FLOAT32)
    return Wanted(values.shape, lambda: values, tuple(name for part in parts for name in part.sources))


def filled(shape: Shape, value: float) -> Wanted:
    return Wanted(shape, lambda: np.full(shape, value, FLOAT32))


def stacked(parts: Sequence[Wanted]) -> Wanted:
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    sources = tuple(name for part in parts for name in part.sources)
    term_sizes = None
    if any(part.term_sizes for part in parts):
        term_sizes = stacked([part.term_sizes or filled(part.shape, 0) for part in parts])
    return Wanted(shape, lambda: np.concatenate([part.read() for part in parts]), sources, term_sizes=term_sizes)


def _broadcast(shape: Shape) -> Shape:
    return tuple(dropwhile(lambda length: length == 1, shape))


class Audit:
    """Of one file. `stored` are its weights as real numbers, and `prefix` goes before their names."""

    def __init__(self, wiring: Wiring, stored: Tensors, source: Tensors, prefix: str = "") -> None:
        self.wiring = wiring
        self.expected: list[Expected] = []
        self.left_out: list[str] = []
        self.faults: list[Divergence] = []
        self._stored = stored
        self._source = source
        self._prefix = prefix
        self._claimed: set[str] = set()

    @contextmanager
    def layer(self, path: str) -> Iterator[None]:
        """A layer that isn't wired as it should be is a fault, and the rest is still read."""
        try:
            yield
        except Miswired as error:
            evidence = f"{path} in {self.wiring.checkpoint.path.name} is not the source's layer: {error}."
            self.faults.append(Divergence(path, "different weights", _EXPORT_AGAIN, (evidence,)))

    def source(self, name: str) -> Wanted:
        tensor = self._source[name]
        terms = tensor.terms if isinstance(tensor, Folded) else 0
        term_sizes = Wanted(tensor.shape, tensor.term_sizes) if isinstance(tensor, Summed) else None
        return Wanted(tensor.shape, lambda: tensor.read().astype(FLOAT32, copy=False), (name,), terms, term_sizes)

    def bias(self, path: str) -> Wanted | None:
        return self.source(f"{path}.bias") if f"{path}.bias" in self._source else None

    def _weight_name(self, initialiser: str) -> str:
        """An int8 initialiser is listed as the matrix that it stands for."""
        stem = initialiser.removesuffix(".int8")
        for name in (initialiser, f"{stem}.matrix", f"{stem.removesuffix('.smoothed')}.matrix"):
            if name in self._stored:
                return name
        raise Miswired(f"{initialiser} holds no real numbers")

    def hold(self, operand: Operand, wanted: Wanted) -> None:
        """The node must receive the wanted values."""
        self._claimed.add(operand.name)
        if _broadcast(operand.shape) != _broadcast(wanted.shape):
            raise Miswired(f"{operand.name} is used with the shape {operand.shape}, not {wanted.shape}")
        name = self._weight_name(operand.name)
        stored = self._stored[name]

        def read() -> Array:
            return operand.as_stored(wanted.read())

        lazy: Tensor = Computed(stored.shape, FLOAT32, read)
        if wanted.terms:
            lazy = Folded(stored.shape, FLOAT32, read, wanted.terms)
        elif term_sizes := wanted.term_sizes:
            lazy = Summed(lazy, lambda: operand.as_stored(term_sizes.read()))
        self.expected.append(Expected(self._prefix + name, stored, lazy, wanted.sources))

    def claim(self, names: Iterable[str]) -> None:
        """Initialisers that are checked as part of a weight, such as its steps."""
        self._claimed.update(names)

    def hold_bias(self, operand: Operand | None, wanted: Wanted | None) -> None:
        """No bias, on either side, is the same as a bias of zeros."""
        if operand:
            self.hold(operand, wanted or filled(operand.shape, 0))
        elif wanted and wanted.read().any():
            raise Miswired(f"it doesn't add {some(wanted.sources)}")
        elif wanted:
            self.left_out += wanted.sources

    def product(self, value: str, weight: Wanted, bias: Wanted | None) -> ProductPattern:
        """The product that gives this value. `weight` is (outputs, inputs), with any further axes flattened."""
        found = product_giving(self.wiring, value)
        self._claimed.update(found.scales)
        matrix = weight.arranged(lambda values: values.reshape(len(values), -1))
        self.hold(found.matrix, matrix if found.transposed else matrix.arranged(np.transpose))
        self.hold_bias(found.bias, bias)
        return found

    def linear(self, path: str, layer: str | None = None) -> None:
        """`layer` is the graph's layer that does its job, if that was found by the wiring."""
        with self.layer(path):
            self.product(self.wiring.result(layer or path), self.source(f"{path}.weight"), self.bias(path))

    def linears(self, layers: dict[str, str]) -> None:
        """Several that read one input, as one product or apart. `layers` has the graph's layer for each path."""
        if not all(self.wiring.within(layer, "Identity") for layer in layers.values()):
            for path, layer in layers.items():
                self.linear(path, layer)
            return
        value, shares = joined_product(self.wiring, list(layers.values()))
        paths = [path for _, path in sorted(zip(shares, layers, strict=True))]
        weight = stacked([self.source(f"{path}.weight") for path in paths])
        self.product(value, weight, stacked([self.source(f"{path}.bias") for path in paths]))

    def layer_norm(self, path: str) -> None:
        with self.layer(path):
            node = self.wiring.only(path, "LayerNormalization")
            self.hold(self.wiring.constant(node, 1), self.source(f"{path}.weight"))
            self.hold(self.wiring.constant(node, 2), self.source(f"{path}.bias"))

    def in_order(self, layers: Sequence[str]) -> None:
        """Each of these reads what the one before gives, so in any valid graph it ends later."""
        for earlier, later in pairwise(layers):
            with self.layer(later):
                if self.wiring.end(later) < self.wiring.end(earlier):
                    raise Miswired(f"it runs before {earlier}, not after")

    def close(self) -> None:
        """Whatever no layer has claimed is a fault. A single number is part of the arithmetic, and no weight."""
        checkpoint = self.wiring.checkpoint
        weights = (name for name, tensor in checkpoint.items() if tensor.dtype.name != "int64" and tensor.size > 1)
        if extra := [name for name in weights if name not in self._claimed]:
            evidence = f"Nothing in the source accounts for {some(extra)} in {checkpoint.path.name}."
            layer = extra[0].rpartition(".")[0] or extra[0]
            self.faults.append(Divergence(layer, "different weights", _EXPORT_AGAIN, (evidence,)))
