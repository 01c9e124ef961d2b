"""Unpack quantised blocks into the values that they stand for, and into what could have been rounded to those."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from portamento.tensors import Array
from portamento.tensors.dtypes import FLOAT32
from portamento.tensors.tensor import Bounds

_HALF_A_STEP = 0.5001
_LARGEST_SCALE = 128  # of a k-quant's group, in units of its block's, which may themselves be rounded to zero


def _float16_error(values: Array) -> Array:
    """The most by which rounding to float16 moves a value of this size."""
    return np.maximum(np.abs(values) * FLOAT32.type(2.0**-11), FLOAT32.type(2.0**-25))


@dataclass(frozen=True)
class BlockGrid:
    """Each value is code * step + offset. The codes are (groups, values), and the rest (groups, 1)."""

    codes: Array
    steps: Array
    offsets: Array | None = None

    def values(self) -> Array:
        scaled = self.codes * self.steps
        return scaled if self.offsets is None else scaled + self.offsets

    def bounds(self) -> Bounds:
        """whisper-quantize reads a float16 file, so a weight may have been rounded once before."""
        values = self.values()
        below, above = self._reach()
        low, high = values - below, values + above
        return low - _float16_error(low), high + _float16_error(high)

    def _reach(self) -> Bounds:
        raise NotImplementedError


@dataclass(frozen=True)
class _Spanning(BlockGrid):
    """It reaches its block's extremes. The codes were chosen before the step and the offset were rounded."""

    capped: int | None = None
    """The top code, where it also stands for the one above it."""

    def _reach(self) -> Bounds:
        step_error = _float16_error(self.steps)
        half_step = _HALF_A_STEP * (np.abs(self.steps) + step_error)
        reach = half_step + np.abs(self.codes, dtype=FLOAT32) * step_error
        if self.offsets is not None:
            reach += _float16_error(self.offsets)
        if self.capped is None:
            return reach, reach
        further = reach + (self.codes == self.capped) * half_step
        descends = np.signbit(self.steps)
        return np.where(descends, further, reach), np.where(descends, reach, further)


@dataclass(frozen=True, kw_only=True)
class _Fitted(BlockGrid):
    """A k-quant's, which is fitted to its group and may clip it. The codes were chosen last."""

    lowest: int
    highest: int
    unseen: Array
    """How far from its offset a value can be in a group whose step was rounded to zero."""

    def _reach(self) -> Bounds:
        half_step = _HALF_A_STEP * np.abs(self.steps)
        towards_lowest = np.where(self.codes == self.lowest, np.inf, half_step)
        towards_highest = np.where(self.codes == self.highest, np.inf, half_step)
        descends, flat = self.steps < 0, self.steps == 0
        below = np.where(descends, towards_highest, towards_lowest)
        above = np.where(descends, towards_lowest, towards_highest)
        return np.where(flat, self.unseen, below), np.where(flat, self.unseen, above)


def _half(blocks: Array, start: int) -> Array:
    return blocks[:, start : start + 2].copy().view("<f2").astype(FLOAT32)


def _fields(packed: Array, bits: int, run: int) -> Array:
    """Each `run` bytes give `run` codes from their lowest bits, then as many from their next bits, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = (packed.reshape(len(packed), -1, 1, run) >> shifts) & (2**bits - 1)
    return fields.reshape(len(packed), -1).view(np.int8)


def _small_codes(blocks: Array, bits: int) -> Array:
    """A block of 32 ends with its nibbles, and any fifth bits come just before them."""
    codes = _fields(blocks[:, -16:], 4, 16)
    if bits == 5:
        codes |= np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little").view(np.int8) << 4
    return codes


def _q8_0(blocks: Array) -> BlockGrid:
    return _Spanning(blocks[:, 2:].view(np.int8), _half(blocks, 0))


def _symmetric(blocks: Array, bits: int) -> BlockGrid:
    middle = 2 ** (bits - 1)
    return _Spanning(_small_codes(blocks, bits) - middle, _half(blocks, 0), capped=middle - 1)


def _with_minimum(blocks: Array, bits: int) -> BlockGrid:
    return _Spanning(_small_codes(blocks, bits), _half(blocks, 0), _half(blocks, 2))


def _k_grid(
    codes: Array, span: range, scales: Array, unit: Array, minimums: tuple[Array, Array] | None = None
) -> BlockGrid:
    """A block's groups have small integers as `scales`, of the block's `unit`. `minimums` is another such pair."""
    unseen = len(span) * (np.abs(unit) + _LARGEST_SCALE * _float16_error(unit))
    offsets = None
    if minimums:
        counts, minimum_unit = minimums
        offsets = -(counts * minimum_unit).reshape(-1, 1)
        unseen = unseen + np.abs(minimum_unit) + _LARGEST_SCALE * _float16_error(minimum_unit)
    return _Fitted(
        codes.reshape(scales.size, -1),
        (scales * unit).reshape(-1, 1),
        offsets,
        lowest=span[0],
        highest=span[-1],
        unseen=np.repeat(unseen, scales.shape[1], axis=0),
    )


def _q2_k(blocks: Array) -> BlockGrid:
    scales, minimums = np.split(_fields(blocks[:, :16], 4, 16), 2, axis=1)
    return _k_grid(_fields(blocks[:, 16:80], 2, 32), range(4), scales, _half(blocks, 80), (minimums, _half(blocks, 82)))


def _q3_k(blocks: Array) -> BlockGrid:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    scales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return _k_grid(codes - 4, range(-4, 4), scales - 32, _half(blocks, 108))


def _q4_or_q5_k(blocks: Array, bits: int) -> BlockGrid:
    codes = _fields(blocks[:, -128:], 4, 32)
    if bits == 5:
        codes |= _fields(blocks[:, 16:48], 1, 32) << 4
    # Of eight 6-bit numbers, four have a byte each, whose two spare bits complete the nibbles of the other four.
    of_scales, of_minimums, nibbles = np.split(blocks[:, 4:16], 3, axis=1)
    scales = np.hstack([of_scales & 63, nibbles & 15 | of_scales >> 6 << 4])
    minimums = np.hstack([of_minimums & 63, nibbles >> 4 | of_minimums >> 6 << 4])
    return _k_grid(codes, range(2**bits), scales, _half(blocks, 0), (minimums, _half(blocks, 2)))


def _q6_k(blocks: Array) -> BlockGrid:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return _k_grid(codes - 32, range(-32, 32), blocks[:, 192:208].view(np.int8), _half(blocks, 208))


GRIDS: dict[str, Callable[[Array], BlockGrid]] = {
    "q8_0": _q8_0,
    "q5_0": partial(_symmetric, bits=5),
    "q4_0": partial(_symmetric, bits=4),
    "q5_1": partial(_with_minimum, bits=5),
    "q4_1": partial(_with_minimum, bits=4),
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "q4_k": partial(_q4_or_q5_k, bits=4),
    "q5_k": partial(_q4_or_q5_k, bits=5),
    "q6_k": _q6_k,
}
"""Each takes (blocks, bytes of a block)."""
