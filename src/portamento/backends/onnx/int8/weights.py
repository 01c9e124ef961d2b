"""The weights of a graph that are worth rounding, and the nodes that read them."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from portamento.backends.onnx.graph import OnnxGraph, input_of
from portamento.backends.onnx.scopes import scopes_of
from portamento.tensors import Array, Tensor
from portamento.tensors.dtypes import FLOAT32

_POSITIONS = {
    **dict.fromkeys(("MatMul", "Gemm", "Einsum"), (0, 1)),
    **dict.fromkeys(("Conv", "ConvTranspose"), (1,)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2)),
    "Gather": (0,),
}
# What onnxruntime's optimisers make of them.
_FUSED_POSITIONS = {"FusedMatMul": (0, 1), "FusedGemm": (0, 1), "FusedConv": (1,), "Attention": (1,)}
_LEAST_VALUES = 64
_LEAST_SHARE = 2e-4  # of all the weights; a smaller one would only lengthen the search
_LEAST_GROUP = 8  # values to a scale, which itself takes four bytes


@dataclass(frozen=True)
class Product:
    """A node that multiplies rows of its first input by the weight, and so can work in integers."""

    node: Any
    is_conv: bool = False
    transposed: bool = False
    """The weight is (outputs, inputs)."""
    stride: int = 1
    dilation: int = 1
    pads: tuple[int, ...] = (0, 0)

    def matrix(self, weight: Array) -> Array:
        """(inputs, outputs). A conv's inputs are the channels of one tap after another."""
        return weight.T.reshape(-1, len(weight)) if self.transposed else weight


@dataclass(frozen=True)
class Weight:
    name: str
    layer: str
    """What a report calls it."""
    tensor: Tensor
    shared_axes: tuple[int, ...]
    """Those along which its values share a scale."""
    products: tuple[Product, ...]
    """All of its readers, or none if any of them can't work in integers."""


def weight_inputs(node: ir.Node) -> dict[int, ir.Value]:
    """The inputs that may be weights, by position."""
    positions = {"": _POSITIONS, "com.microsoft": _FUSED_POSITIONS}.get(node.domain, {}).get(node.op_type, ())
    return {at: value for at in positions if (value := input_of(node, at)) is not None}


def _summed_axes(node: ir.Node, position: int, rank: int) -> tuple[int, ...]:
    """The axes of a weight that one output channel is made from."""
    kind, axes = node.op_type.removeprefix("Fused"), range(rank)
    if kind in ("MatMul", "Gemm", "Attention"):
        transposed = node.attributes.get_int("transB" if position else "transA", 0)
        return (rank - 2,) if position != transposed else (rank - 1,)
    if kind in ("LSTM", "GRU", "RNN"):
        return (rank - 1,)
    own = {"ConvTranspose": 1, "Gather": node.attributes.get_int("axis", 0) % rank}.get(kind, 0)
    return tuple(axis for axis in axes if axis != own)


def _product(node: ir.Node, position: int, rank: int) -> Product | None:
    given = node.attributes
    if node.domain or position != 1 or node.inputs[0] is None or node.inputs[0].is_initializer():
        return None
    if node.op_type == "MatMul" and rank == 2:
        return Product(ir.to_proto(node))
    if node.op_type == "Gemm":
        plain = given.get_float("alpha", 1.0) == given.get_float("beta", 1.0) == 1 and not given.get_int("transA", 0)
        return Product(ir.to_proto(node), transposed=bool(given.get_int("transB", 0))) if plain else None
    # With groups, or over two axes, onnxruntime's float kernels are faster than any integer product of windows.
    if node.op_type != "Conv" or rank != 3 or given.get_int("group", 1) != 1:
        return None
    if given.get_string("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    (stride,) = given.get_ints("strides", [1])
    (dilation,) = given.get_ints("dilations", [1])
    return Product(ir.to_proto(node), True, True, stride, dilation, tuple(given.get_ints("pads", [0, 0])))


def _products(graph: OnnxGraph, value: ir.Value, rank: int) -> tuple[Product, ...]:
    """What a branch or a loop multiplies can't be listened to, so its layers compute in float."""
    found = [_product(node, at, rank) if node.graph is graph.model.graph else None for node, at in value.uses()]
    products = tuple(filter(None, found))
    alike = len({product.transposed for product in products}) == 1
    return products if alike and len(products) == len(found) else ()


def _layer(node: ir.Node) -> str:
    return next(reversed(scopes_of(ir.to_proto(node))), "")


def weights_of(graph: OnnxGraph) -> list[Weight]:
    """In the order of their first use."""
    readers: dict[ir.Value, tuple[ir.Node, int]] = {}
    for node in graph.nodes():
        for position, value in weight_inputs(node).items():
            tensor = graph.tensors.get(str(value.name))
            if tensor is not None and tensor.dtype == FLOAT32 and len(tensor.shape) > 1:
                readers.setdefault(value, (node, position))
    total = sum(graph.tensors[str(value.name)].size for value in readers)
    layers = {value: _layer(node) for value, (node, _) in readers.items()}
    counts = Counter(layers.values())
    found = []
    for value, (node, position) in readers.items():
        name = str(value.name)
        tensor = graph.tensors[name]
        if tensor.size < max(_LEAST_VALUES, _LEAST_SHARE * total) or not np.isfinite(tensor.read()).all():
            continue
        rank = len(tensor.shape)
        axes = _summed_axes(node, position, rank)
        if np.prod([tensor.shape[axis] for axis in axes]) < _LEAST_GROUP:
            axes = tuple(range(rank))
        layer = layers[value]
        is_own = layer and counts[layer] == 1 and layer not in graph.tensors
        found.append(Weight(name, layer if is_own else name, tensor, axes, _products(graph, value, rank)))
    return found
