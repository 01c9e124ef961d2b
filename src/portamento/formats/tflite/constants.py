"""A stored tensor, as the real numbers that it stands for."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from portamento.errors import PortamentoError
from portamento.formats.storage import Span, Stored, valid_shape
from portamento.formats.tflite.flatbuffer import Table
from portamento.tensors import Array, Computed, Rounded, Shape, Tensor
from portamento.tensors.dtypes import DTYPES, FLOAT32
from portamento.tensors.tensor import Bounds

TYPES = dict(enumerate(["float32", "float16", "int32", "uint8", "int64", "string", "bool", "int16", "complex64"]))
TYPES |= dict(enumerate(["int8", "float64", "complex128", "uint64", "resource", "variant", "uint32", "uint16"], 9))
TYPES |= dict(enumerate(["int4", "bfloat16", "int2", "uint4", "float8_e4m3fn", "float8_e5m2"], 17))

_PACKED = {"int4": ("int8", 4), "int2": ("int8", 2), "uint4": ("uint8", 4)}
_BY_BLOCK = 2
_HALF_A_STEP = 0.5001
_FLOAT16_ULP = 2.0**-10


@dataclass(frozen=True)
class _Grid:
    steps: Callable[[], Array]
    zeros: Callable[[], Array]
    """Both broadcast to the tensor's shape."""
    step_error: float = 0.0
    """The share by which the steps may themselves have been rounded."""


def unreadable(span: Span, name: str, why: str) -> PortamentoError:
    return PortamentoError(
        f"{name} in {span.path} {why}, which can't be read", "Give the model as it was exported without that."
    )


def _unpacked(packed: Array, bits: int, shape: Shape) -> Array:
    """The first value is in a byte's lowest bits."""
    parts = [(packed << (8 - bits - shift)) >> (8 - bits) for shift in range(0, 8, bits)]
    return np.stack(parts, axis=-1).reshape(-1)[: math.prod(shape)].reshape(shape)


def stored(name: str, tensor: Table, span: Span) -> Tensor:
    """With no regard to its quantisation."""
    shape, kind = valid_shape(tensor.integers(0)), TYPES.get(tensor.number(1, "b"), "unknown")
    if tensor.table(6):
        raise unreadable(span, name, "is stored sparse")
    if kind in _PACKED:
        wide, bits = _PACKED[kind]
        packed = Stored(span, (math.ceil(math.prod(shape) * bits / 8),), DTYPES[wide])
        return Computed(shape, packed.dtype, lambda: _unpacked(packed.read(), bits, shape))
    if kind not in DTYPES:
        raise unreadable(span, name, f"has the data type {tensor.number(1, 'b')}")
    return Stored(span, shape, DTYPES[kind])


def _by_axis(quantisation: Table, shape: Shape) -> _Grid | None:
    steps, zeros = quantisation.array(2, "<f4"), quantisation.array(3, "<i8")
    if not steps.size:
        return None
    along = [1] * len(shape)
    if steps.size > 1:
        # Some converters give a bias its weight's axis.
        axis = quantisation.number(6, "i") if len(shape) > 1 else 0
        if shape[axis] != steps.size:
            raise ValueError(f"a tensor of shape {shape} has {steps.size} scales")
        along[axis] = steps.size
    zeros = np.broadcast_to(zeros if zeros.size else 0, steps.shape)
    return _Grid(steps.reshape(along).copy, zeros.reshape(along).copy)


def _by_block(details: Table, shape: Shape, other: Callable[[int], Tensor]) -> _Grid:
    block = details.integers(3) or [*[1] * (len(shape) - 1), details.number(2, "i")]
    counts = [math.ceil(length / size) for length, size in zip(shape, block, strict=True)]
    steps = other(details.number(0, "i"))
    zeros = other(details.number(1, "i")) if details.number(1, "i") >= 0 else None
    if any(part is not None and part.size != math.prod(counts) for part in (steps, zeros)):
        raise ValueError(f"a tensor of shape {shape} has {steps.size} scales for blocks of {block}")

    def spread(part: Tensor | None) -> Array:
        if part is None:
            return np.zeros((), FLOAT32)
        places = (np.arange(length) // size for length, size in zip(shape, block, strict=True))
        return part.read().astype(FLOAT32).reshape(counts)[np.ix_(*places)]

    return _Grid(lambda: spread(steps), lambda: spread(zeros), _FLOAT16_ULP)


def real(name: str, tensor: Table, span: Span, other: Callable[[int], Tensor]) -> Tensor:
    """`other` gives another of its graph's tensors by index, since a block's scales are one."""
    codes, quantisation = stored(name, tensor, span), tensor.table(4)
    if quantisation is None or codes.dtype.kind not in "iu":
        return codes
    details = quantisation.table(5)
    if details and quantisation.number(4, "B") != _BY_BLOCK:
        raise unreadable(span, name, "has a custom or multi-axis quantisation")
    grid = _by_block(details, codes.shape, other) if details else _by_axis(quantisation, codes.shape)
    return _on_grid(codes, TYPES[tensor.number(1, "b")], grid) if grid else codes


def _on_grid(codes: Tensor, kind: str, grid: _Grid) -> Rounded:
    bits = _PACKED[kind][1] if kind in _PACKED else 8 * codes.dtype.itemsize
    # A symmetric grid leaves out its lowest code.
    lowest, highest = (0, 2**bits - 1) if codes.dtype.kind == "u" else (1 - 2 ** (bits - 1), 2 ** (bits - 1) - 1)

    def values() -> Array:
        return np.asarray((codes.read().astype(FLOAT32) - grid.zeros().astype(FLOAT32)) * grid.steps())

    def bounds() -> Bounds:
        found, middle = codes.read(), values()
        reach = _HALF_A_STEP * np.abs(grid.steps()) + grid.step_error * np.abs(middle)
        return np.where(found <= lowest, -np.inf, middle - reach), np.where(found >= highest, np.inf, middle + reach)

    return Rounded(codes.shape, FLOAT32, values, f"int{bits}", bounds)
