"""Layers on channels-last values, where every large product is one MatMul that can be made int8."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from portamento.backends.onnx.builder import Graph, Value
from portamento.tensors import Array, Tensors
from portamento.tensors.dtypes import FLOAT32

INT8, INT8_FRAMES, FLOAT = "int8", "int8, scaled by frame and channel", "float"

_MOST_SMOOTHING = 8.0  # a channel that was quiet in calibration may not be for another voice


@dataclass
class Precision:
    """How each product is computed. The defaults give a float graph."""

    schemes: Mapping[str, str] = field(default_factory=dict)
    loudness: Mapping[str, Array] = field(default_factory=dict)
    """Each product's input channels' mean square, from calibration."""
    levels: int = 127
    listening: bool = False
    """Give each product's loudness and arithmetic as outputs."""
    switched: bool = False
    """Hold every scheme, and let the input `schemes` choose among them for each product."""


class Layers:
    def __init__(self, graph: Graph, tensors: Tensors, precision: Precision) -> None:
        self.graph, self._tensors, self._precision = graph, tensors, precision
        self.products: list[str] = []
        self._switches = graph.input("schemes", ["products"], np.int64) if precision.switched else None

    def read(self, name: str) -> Array:
        return self._tensors[name].read().astype(FLOAT32, copy=False)

    def has(self, name: str) -> bool:
        return name in self._tensors

    def stays_float(self, name: str) -> bool:
        precision = self._precision
        return not (precision.listening or precision.switched) and precision.schemes.get(name, FLOAT) == FLOAT

    def weight(self, name: str) -> Value:
        return self.graph.constant(name, self.read(name))

    def norm(self, path: str, x: Value, eps: float) -> Value:
        with self.graph.layer(path):
            return x.apply(
                "LayerNormalization", self.weight(f"{path}.weight"), self.weight(f"{path}.bias"), epsilon=eps
            )

    def activation(self, x: Value, kind: str, after_bias: bool = True) -> Value:
        if kind in ("swish", "silu"):
            return x * x.apply("Sigmoid")
        if kind.startswith("gelu") and self.graph.opset >= 20:
            # The reshape keeps onnxruntime from fusing the bias in, which makes GELU three times slower.
            x = x.apply("Reshape", x.apply("Shape")) if after_bias else x
            return x.apply("Gelu", approximate="tanh" if kind == "gelu_tanh" else "none")
        if kind == "gelu":
            return x * ((x * 0.5**0.5).apply("Erf") + 1.0) * 0.5
        return x.apply("Clip", -1.0, 1.0) if kind == "hardtanh" else x.apply(kind.capitalize())

    def linear(self, path: str, x: Value, matrix: Array | None = None) -> Value:
        """`matrix` is (inputs, outputs), if it isn't just the layer's weight transposed."""
        if matrix is None:
            weight = self.read(f"{path}.weight")
            matrix = weight.reshape(len(weight), -1).T
        with self.graph.layer(path):
            return self.product(path, x, matrix, self.read(f"{path}.bias") if self.has(f"{path}.bias") else None)

    def together(self, name: str, paths: Sequence[str], x: Value) -> list[Value]:
        """Linear layers that read one input, as one product."""
        matrix, bias = (np.concatenate([self.read(f"{path}.{part}") for path in paths]) for part in ("weight", "bias"))
        parts = self.split(self.product(name, x, matrix.T, bias), -1, len(paths))
        for index, path in enumerate(paths):
            with self.graph.layer(path):
                parts[index] = parts[index].apply("Identity")
        return parts

    def split(self, x: Value, axis: int, parts: int) -> list[Value]:
        counted = {"num_outputs": parts} if self.graph.opset >= 18 else {}
        return self.graph.several("Split", parts, x, axis=axis, **counted)

    def windows(self, length: Value, kernel: int, stride: int = 1) -> Value:
        """(frames, kernel): the input positions that each frame of an unpadded conv reads."""
        return self.graph.op("Range", 0, length - (kernel - 1), stride).reshape(-1, 1) + np.arange(kernel)

    def product(self, name: str, x: Value, matrix: Array, bias: Array | None) -> Value:
        graph, precision = self.graph, self._precision
        self.products.append(name)
        added = None if bias is None else graph.constant(f"{name}.bias", bias)
        if precision.listening:
            rows = x.reshape(-1, len(matrix))
            level = rows / (rows.apply("ReduceL2", [1]) + 1e-12)  # every frame has an equal say
            graph.output(f"loudness/{name}", (level * level).apply("ReduceMean", [0], keepdims=0), None)
            graph.output(f"work/{name}", rows.length(0) * matrix.size, None, np.int64)

        def way(scheme: str) -> Value:
            if scheme == FLOAT:
                y = x @ graph.constant(f"{name}.matrix", matrix)
            elif scheme == INT8:
                y = self._int8(name, matrix, *graph.several("DynamicQuantizeLinear", 3, x))
            else:
                y = self._int8_by_frame(name, x, matrix)
            return y if added is None else y + added

        if self._switches is None:
            return way(precision.schemes.get(name, FLOAT))
        chosen = self._switches.apply("Gather", len(self.products) - 1)
        return graph.branch(
            chosen.apply("Equal", 2),
            lambda: way(FLOAT),
            lambda: graph.branch(chosen.apply("Equal", 0), lambda: way(INT8), lambda: way(INT8_FRAMES)),
        )

    def _int8(self, name: str, matrix: Array, small: Value, scale: Value, zero: Value) -> Value:
        """Standard operators, in the pattern that onnxruntime fuses into one kernel."""
        step = np.maximum(np.abs(matrix).max(axis=0), 1e-30) / self._precision.levels
        rounded = self.graph.constant(f"{name}.int8", np.rint(matrix / step).astype(np.int8))
        return small.apply("MatMulInteger", rounded, zero).cast(FLOAT32) * (
            scale * self.graph.constant(f"{name}.step", step)
        )

    def _int8_by_frame(self, name: str, x: Value, matrix: Array) -> Value:
        """One scale for a whole clip leaves its quiet frames, and its quiet channels, only a few levels."""
        balance = (np.square(matrix).mean(axis=1) + 1e-20) ** 0.25 / (self._precision.loudness[name] + 1e-20) ** 0.25
        smoothing = np.clip(balance / np.median(balance), 1e-3, _MOST_SMOOTHING).astype(FLOAT32)
        graph, name = self.graph, f"{name}.smoothed"
        x = x * graph.constant(f"{name}.by", smoothing)
        high, low = x.apply("ReduceMax", [-1]), x.apply("ReduceMin", [-1])
        reach = graph.op("Max", high, low.apply("Neg"), 1e-12)
        # The frames' extremes give the scale that all of x / reach would, and spare two passes over it.
        _, scale, zero = graph.several("DynamicQuantizeLinear", 3, graph.op("Concat", high, low, axis=-1) / reach)
        steps = (reach * scale).reshape(-1)
        zeros = zero.apply("Expand", steps.apply("Shape"))
        small = x.reshape(-1, len(matrix)).apply("QuantizeLinear", steps, zeros, axis=0)
        return (
            self._int8(name, matrix / smoothing[:, None], small.apply("Reshape", x.apply("Shape")), scale, zero) * reach
        )
