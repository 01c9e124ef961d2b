"""What the exact run shows of each product: how much arithmetic it is, and how loud its inputs are."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from portamento.backends.onnx.int8.weights import Product, Weight
from portamento.tensors import Array

_MOST_ROWS = 4096  # that are listened to


class InputLevels:
    def __init__(self, weights: Sequence[Weight]) -> None:
        self._weights = weights
        self._readers: dict[str, list[tuple[Weight, Product]]] = defaultdict(list)
        for weight in weights:
            for product in weight.products:
                self._readers[product.node.input[0]].append((weight, product))
        self._squares: dict[str, list[Array]] = defaultdict(list)
        self.work = dict.fromkeys((weight.name for weight in weights), 0.0)
        """Multiply-adds. None are counted for a weight that computes in float whatever its scheme."""

    def hear(self, name: str, values: Array) -> None:
        for weight, product in self._readers[name] if values.size else ():
            frames = values.swapaxes(1, 2) if product.is_conv else values
            rows = frames.size // frames.shape[-1]
            self.work[weight.name] += weight.tensor.size * rows / product.stride
            places = np.unravel_index(np.arange(0, rows, rows // _MOST_ROWS + 1), frames.shape[:-1] or (1,))
            squares = np.nan_to_num(np.atleast_2d(frames)[places], posinf=0, neginf=0).astype(float) ** 2
            shares = squares / (squares.sum(axis=1, keepdims=True) + 1e-24)  # every frame has an equal say
            taps = weight.tensor.shape[2] if product.is_conv else 1
            self._squares[weight.name].append(np.tile(shares.mean(axis=0), taps))

    def loudness(self) -> dict[str, Array]:
        """By weight: the mean square of each input of its matrix. All are alike for one that got no values."""
        found = {}
        for weight in self._weights:
            if weight.products:
                shape = weight.tensor.shape
                inputs = weight.tensor.size // shape[0] if weight.products[0].transposed else shape[0]
                found[weight.name] = np.mean(self._squares[weight.name] or [np.ones(inputs)], axis=0)
        return found
