"""Put a program together. coremltools' builder would do, but importing it takes longer than the whole export."""

from collections import Counter
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from typing import Any

import numpy as np

from portamento.errors import PortamentoError
from portamento.formats.coreml.program import Argument, MilOperation, Variable, numpy_type
from portamento.tensors import Array, Computed, Held, Tensor, ops
from portamento.tensors.dtypes import FLOAT32, DType

Axes = tuple[int | None, ...]


def to_int8(name: str, weight: Tensor, dtype: DType) -> tuple[Array, Array]:
    """Symmetric, with one scale for each index of the first axis."""
    values = weight.read().astype(FLOAT32, copy=False)
    rest = tuple(range(1, values.ndim))
    step = np.maximum(values.max(rest, keepdims=True), -values.min(rest, keepdims=True)) / 127
    scale = ops.cast(Held(step), dtype, name).read()
    if not np.isfinite(scale).all():
        raise PortamentoError(f"{name} holds NaN or infinity, so it can't be quantised", "Check the checkpoint.")
    # Rounded up, or the largest weight would fall off the grid; and never zero.
    scale = np.where((scale < step) | (scale == 0), np.nextafter(scale, dtype.type(np.inf)), scale)
    steps = values / scale.astype(FLOAT32)
    return np.rint(steps, out=steps).astype(np.int8), scale


class Builder:
    """Every argument is written out, since Core ML fills in no defaults."""

    def __init__(self, ios: int, dtype: str, quantised: Collection[str] = ()) -> None:
        self.ios, self.dtype, self.scope = ios, dtype, ""
        self.operations: list[MilOperation] = []
        self._quantised, self._counts = quantised, Counter[str]()
        self._int8: Callable[..., tuple[Array, Array]] = lru_cache(1)(to_int8)  # its two parts are written in turn

    def _add(self, kind: str, arguments: dict[str, Argument], output: Variable) -> Variable:
        self.operations.append(MilOperation(kind, arguments, (output,)))
        return output

    def _argument(self, name: str, value: Any, floats: str) -> str:
        if isinstance(value, Variable):
            return value.name
        values = np.asarray(value)
        dtype = {"f": floats, "i": "int32", "b": "bool", "U": "string"}[values.dtype.kind]
        held = Held(values if dtype == "string" else values.astype(numpy_type(dtype)))
        return self._add("const", {"val": held}, Variable(name, dtype, held.shape)).name

    def op(self, kind: str, axes: Axes | None = None, /, of: str = "", name: str = "", **given: Any) -> Variable:
        """The result has the shape `axes` and the type `of`; by default, those of the first variable given."""
        first = next(value for value in given.values() if isinstance(value, Variable))
        if not name:
            self._counts[stem := f"{self.scope}_{kind}".lstrip("_")] += 1
            name = stem if self._counts[stem] == 1 else f"{stem}_{self._counts[stem]}"
        name = name.replace(".", "_")
        arguments: dict[str, Argument] = {k: self._argument(f"{name}_{k}_0", v, first.dtype) for k, v in given.items()}
        return self._add(kind, arguments, Variable(name, of or first.dtype, first.shape if axes is None else axes))

    def cast(self, x: Variable, dtype: str) -> Variable:
        return x if x.dtype == dtype else self.op("cast", of=dtype, x=x, dtype=dtype)

    def transpose(self, x: Variable, *perm: int) -> Variable:
        return self.op("transpose", tuple(x.shape[axis] for axis in perm), x=x, perm=perm)

    def reshape(self, x: Variable, *axes: int | None) -> Variable:
        return self.op("reshape", axes, x=x, shape=[length or -1 for length in axes])

    def cut(self, x: Variable, start: int, stop: int, axes: Axes | None = None) -> Variable:
        """Along the last axis."""
        whole = len(x.shape) - 1
        ends: dict[str, Any] = {
            "begin": [0] * whole + [start],
            "end": [0] * whole + [stop],
            "stride": [1] * (whole + 1),
        }
        masks: dict[str, Any] = {"begin_mask": [True] * whole + [False], "end_mask": [True] * whole + [False]}
        return self.op("slice_by_index", axes, x=x, squeeze_mask=[False] * (whole + 1), **ends, **masks)

    def gather(self, x: Variable, indices: Any, axis: int, axes: Axes) -> Variable:
        newer: dict[str, Any] = {"batch_dims": 0} if self.ios >= 16 else {}
        newer |= {"validate_indices": False} if self.ios >= 17 else {}
        return self.op("gather", axes, x=x, indices=indices, axis=axis, **newer)

    def weight(self, name: str, tensor: Tensor) -> Variable:
        dtype, own = numpy_type(self.dtype), name.replace(".", "_")
        if name not in self._quantised:
            return self._add("const", {"val": ops.cast(tensor, dtype, name)}, Variable(own, self.dtype, tensor.shape))
        parts, count = partial(self._int8, name, tensor, dtype), tensor.shape[0]
        data = Computed(tensor.shape, np.dtype(np.int8), lambda: parts()[0])
        scale = Computed((count, *[1] * (len(tensor.shape) - 1)), dtype, lambda: parts()[1])
        output = Variable(f"{own}_quantized", self.dtype, tensor.shape)
        if self.ios >= 18:
            return self._add("constexpr_blockwise_shift_scale", {"data": data, "scale": scale}, output)
        older: dict[str, Argument] = {"quantized_data": data, "scale": ops.reshape(scale, (count,))}
        older |= {"zero_point": Held(np.zeros(count, np.int8)), "axis": Held(np.array(0, np.int32))}
        return self._add("constexpr_affine_dequantize", older, output)
