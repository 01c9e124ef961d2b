"""Find the tensors that may hold a folded weight. Its bits differ with who folded it, so no signature finds it."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from portamento.tensors import Array, Tensor
from portamento.tensors.dtypes import FLOAT32, FLOAT64, DType, is_float, ulp
from portamento.tensors.size import numeric, size_of
from portamento.tensors.tensor import leeway

_FINEST_HALF = 2.0**-24  # float16's step near zero, however small the weight
_LOOSEST = 0.25  # past this tolerance, the other tensor's peak says little about the weight's


def tolerance_for(weight: Tensor, other: DType) -> float:
    """As a share of the largest value."""
    return leeway(weight) + 8 * max(ulp(dtype) for dtype in (FLOAT32, weight.dtype, other) if is_float(dtype))


def _mean(values: Array) -> float:
    with np.errstate(all="ignore"):
        return float(numeric(values).real.mean(dtype=FLOAT64)) if values.size else math.nan


class Nearby:
    """Tensors by their mean. No layout changes it, and it moves no further than the values do."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._places = {name: place for place, name in enumerate(tensors)}
        self.sizes: dict[int, dict[DType, list[str]]] = {}
        for name, tensor in tensors.items():
            self.sizes.setdefault(tensor.size, defaultdict(list))[tensor.dtype].append(name)
        self._means: dict[tuple[int, DType], list[tuple[float, str]]] = {}

    def candidates(self, weight: Tensor, values: Array) -> list[str]:
        """In their first order. Every tensor that is within tolerance of these values, in any layout, is among them."""
        mean, peak = _mean(values), size_of(values).peak
        found = []
        for dtype, names in self.sizes[weight.size].items():
            tolerance = tolerance_for(weight, dtype)
            if tolerance > _LOOSEST or not math.isfinite(mean):
                found += names
                continue
            reach = 2 * tolerance * peak + _FINEST_HALF
            means = self._sorted_means(weight.size, dtype)
            first = bisect_left(means, mean - reach, key=lambda item: item[0])
            last = bisect_right(means, mean + reach, key=lambda item: item[0])
            found += [name for _, name in means[first:last]]
        return sorted(found, key=self._places.__getitem__)

    def _sorted_means(self, size: int, dtype: DType) -> list[tuple[float, str]]:
        if (size, dtype) not in self._means:
            means = ((_mean(self._tensors[name].read()), name) for name in self.sizes[size][dtype])
            self._means[size, dtype] = sorted(item for item in means if math.isfinite(item[0]))
        return self._means[size, dtype]
