"""The ways in which a weight can be int8: the nodes of each, and the time that it takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper

from portamento.backends.onnx.builder import Graph, Value
from portamento.backends.onnx.int8.weights import Product, Weight
from portamento.backends.onnx.layers import FLOAT, INT8, INT8_FRAMES, Layers, Precision
from portamento.backends.onnx.scopes import reads
from portamento.backends.onnx.storing import constant_node
from portamento.tensors import Array, Held, Tensors
from portamento.tensors.dtypes import FLOAT32

INT8_WEIGHTS = "with int8 weights, computed in float"

_FIRST_OPSET = {INT8: 11, INT8_FRAMES: 13}
# Measured with VNNI, in float multiply-adds: an integer one; then for each value that goes in, and that comes out.
_INTEGER = 0.27
_AROUND_A_MATMUL = {INT8: (22, 10), INT8_FRAMES: (80, 10)}
_AROUND_A_CONV = {INT8: (35, 45), INT8_FRAMES: (110, 45)}
_GATHERING_A_TAP = 300
_AMONG_INTEGER_CONVS = 1.3  # a float conv's time there, since the transposes on both sides no longer cancel
_WORTH_IT = 0.85  # of float's time


def times_of(weight: Weight, opset: int) -> dict[str, float]:
    """The schemes that suit it, from the fastest to the exact one, with their times as shares of float's."""
    times = {}
    if weight.products:
        product, shape = weight.products[0], weight.tensor.shape
        outputs = shape[0] if product.transposed else shape[1]
        inputs = weight.tensor.size // outputs
        gathering = _GATHERING_A_TAP / (shape[1] * outputs) if product.is_conv and shape[2] > 1 else 0
        for scheme, (going_in, coming_out) in (_AROUND_A_CONV if product.is_conv else _AROUND_A_MATMUL).items():
            time = _INTEGER + going_in / outputs + coming_out / inputs + gathering
            if time < _WORTH_IT and opset >= _FIRST_OPSET[scheme]:
                times[scheme] = time
    in_float = _AMONG_INTEGER_CONVS if times and weight.products[0].is_conv else 1.0
    return times | {INT8_WEIGHTS: in_float, FLOAT: in_float}


class _Patch(Layers):
    """The nodes that stand in for one product. They read `x` and `bias`."""

    def build(self, product: Product, name: str, weight: Array) -> Value:
        x, matrix = Value(self.graph, "x"), product.matrix(weight)
        if product.is_conv:
            y = self._conv(product, name, x.transpose(0, 2, 1), matrix, weight.shape[2])
        else:
            y = self.product(name, x, matrix, None)
        if any(product.node.input[2:]):
            y = y + Value(self.graph, "bias")
        # onnxruntime cancels the transposes between two convs.
        return y.transpose(0, 2, 1) if product.is_conv else y

    def _conv(self, conv: Product, name: str, x: Value, matrix: Array, kernel: int) -> Value:
        """`x` is (batch, time, channels)."""
        if any(conv.pads):
            x = x.apply("Pad", [0, conv.pads[0], 0, 0, conv.pads[1], 0])
        if kernel == conv.stride == 1:
            return self.product(name, x, matrix, None)
        starts = self.graph.op("Range", 0, x.length(1) - (kernel - 1) * conv.dilation, conv.stride)
        taps = starts.reshape(-1, 1) + np.arange(kernel) * conv.dilation

        def windows(values: Value) -> Value:
            return values.apply("Gather", taps, axis=1).reshape(0, 0, len(matrix))

        if self._precision.schemes[name] == INT8_FRAMES:
            return self.product(name, windows(x), matrix, None)
        # Windows overlap, so rounding comes first, and only bytes are copied.
        small, scale, zero = self.graph.several("DynamicQuantizeLinear", 3, x)
        return self._int8(name, matrix, windows(small), scale, zero)


@dataclass
class Rewriter:
    weights: Sequence[Weight]
    opset: int
    levels: int
    """The largest weight of an integer product."""
    loudness: dict[str, Array] = field(default_factory=dict)
    """By weight: the mean square of each input of its products."""

    def rewritten(self, nodes: Sequence[Any], schemes: Mapping[str, str]) -> tuple[list[Any], Tensors]:
        """The nodes with these weights under these schemes, and the constants that they read in their place."""
        read = {name for node in nodes for name in reads(node)}
        outputs = {node.output[0] for node in nodes}
        first: list[Any] = []
        replaced: dict[str, list[Any]] = {}
        constants: dict[str, Array] = {}
        for weight in self.weights:
            scheme = schemes.get(weight.name, FLOAT)
            if weight.name not in read or scheme == FLOAT:
                continue
            if scheme == INT8_WEIGHTS:
                first += _stored_in_int8(weight, constants)
                continue
            for product in weight.products:
                if product.node.output[0] in outputs:
                    replaced[product.node.output[0]] = self._in_integers(weight, product, scheme, constants)
        later = [new for node in nodes for new in replaced.get(node.output[0], [node])]
        return first + later, {name: Held(values) for name, values in constants.items()}

    def _in_integers(self, weight: Weight, product: Product, scheme: str, constants: dict[str, Array]) -> list[Any]:
        graph, old = Graph(self.opset), product.node
        patch = _Patch(graph, {}, Precision({weight.name: scheme}, self.loudness, self.levels))
        result = patch.build(product, weight.name, weight.tensor.read())
        names = dict(zip(("x", "weight", "bias"), old.input, strict=False)) | {result.name: old.output[0]}
        nodes = []
        for name, values in graph.constants.items():
            if name.startswith(f"{weight.name}."):
                constants[name] = values
            else:
                names[name] = f"{old.output[0]}_{name}"
                nodes.append(constant_node(names[name], values))
        for node in graph.proto().graph.node:
            # With the old node's scope, so that the layer can still be told from its neighbours.
            step = node.name.removeprefix("/")
            node.name = f"{old.name or old.output[0]}_{step}"
            node.metadata_props.extend(old.metadata_props)
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [
                names.setdefault(name, f"{old.output[0]}_{step}_{index}") for index, name in enumerate(node.output)
            ]
            nodes.append(node)
        return nodes


def _stored_in_int8(weight: Weight, constants: dict[str, Array]) -> list[Any]:
    """onnxruntime works these nodes out once, as it loads. It would run a DequantizeLinear on every call."""
    values, name = weight.tensor.read(), weight.name
    step = (np.maximum(np.abs(values).max(weight.shared_axes, keepdims=True), 1e-30) / 127).astype(FLOAT32)
    constants[f"{name}_quantized"] = np.rint(values / step).astype(np.int8)
    constants[f"{name}_step"] = step
    return [
        helper.make_node("Cast", [f"{name}_quantized"], [f"{name}_levels"], f"{name}_Cast", to=onnx.TensorProto.FLOAT),
        helper.make_node("Mul", [f"{name}_levels", f"{name}_step"], [name], f"{name}_Mul"),
    ]
