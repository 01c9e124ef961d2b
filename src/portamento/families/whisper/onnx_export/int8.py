"""Whisper's products in int8, with a scale for each output channel and one for each frame or token.

Whisper has a few frames and tokens whose activations are far larger than the rest. One scale for a whole tensor, which
is onnxruntime's own way, leaves the others so few levels that whisper-tiny changes a sixth of its tokens.
Nothing here needs calibration, so the weights stream.
"""

import numpy as np

from portamento.backends.onnx.builder import Value
from portamento.errors import PortamentoError
from portamento.families.whisper.onnx_export.weights import FloatWeights
from portamento.tensors import Array, Computed, Tensor, ops
from portamento.tensors.dtypes import FLOAT32

_LEVELS = 127
_INT8 = np.dtype(np.int8)


def _steps_of(rows: Array) -> Array:
    """For each row of (outputs, inputs).

    x86 without VNNI adds the products of two neighbouring inputs in 16 bits, which saturate if their weights add up
    to more than 128. So such sums must fit the grid too. That costs half a bit at most rows, and not a whole one.
    """
    neighbours = rows[:, :-1:2] + rows[:, 1::2]
    reach = np.maximum(np.abs(rows).max(axis=1), np.abs(neighbours).max(axis=1, initial=0))
    return np.asarray(np.maximum(reach, 1e-30) / _LEVELS)


class _Matrix:
    """Its codes are (inputs, outputs). The steps are found as the codes are, and kept until they are written."""

    def __init__(self, name: str, rows: Tensor) -> None:
        self._name = name
        self._rows = ops.cast(rows, FLOAT32, name)
        self._steps: Array | None = None

    def codes(self) -> Array:
        codes = np.empty(self._rows.shape[::-1], _INT8)
        steps = np.empty(self._rows.shape[0], FLOAT32)
        start = 0
        for rows in ops.row_blocks(self._rows):
            if not np.isfinite(rows).all():
                raise PortamentoError(f"{self._name} holds NaN or infinity, which int8 can't", "Check the checkpoint.")
            block = slice(start, start + len(rows))
            steps[block] = _steps_of(rows)
            codes[:, block] = np.rint(rows / steps[block, None]).astype(_INT8).T
            start = block.stop
        self._steps = steps
        return codes

    def steps(self) -> Array:
        if self._steps is None:
            self.codes()
        assert self._steps is not None
        return self._steps


class Int8Weights(FloatWeights):
    def _codes_and_steps(self, path: str) -> tuple[Value, Value]:
        rows = self._rows(path)
        matrix = _Matrix(f"{path}.weight", rows)
        codes = self.graph.weight(f"{path}.int8", Computed(rows.shape[::-1], _INT8, matrix.codes))
        return codes, self.graph.weight(f"{path}.step", Computed(rows.shape[:1], FLOAT32, matrix.steps))

    def _product(self, path: str, x: Value) -> Value:
        """Standard operators, which onnxruntime fuses. It also shares a quantiser among products of one input."""
        codes, steps = self._codes_and_steps(path)
        reach = self.graph.op("Max", x.apply("ReduceMax", [-1]), x.apply("ReduceMin", [-1]).apply("Neg"), 1e-12)
        small, scale, zero = self.graph.several("DynamicQuantizeLinear", 3, x / reach)
        return small.apply("MatMulInteger", codes, zero).cast(FLOAT32) * (scale * steps) * reach

    def embedded(self, table: str, tokens: Value) -> Value:
        """From the columns of the output layer's own matrix, if the two are tied."""
        codes, steps = self._codes_and_steps(table)
        columns = codes.apply("Gather", tokens, axis=1).cast(FLOAT32) * steps.apply("Gather", tokens)
        return columns.transpose(1, 2, 0)

    def logits(self, table: str, x: Value) -> Value:
        return self._product(table, x)
