"""What a graph's nodes should have for attributes and constants, where no cause has said."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from portamento.backends.onnx.artifact import OnnxArtifact
from portamento.backends.onnx.attributes import attributes_of, shared_out
from portamento.backends.onnx.editing import OnnxFile
from portamento.backends.onnx.graph import OnnxGraph
from portamento.backends.onnx.graph_set import GraphSet
from portamento.backends.structure import attributes
from portamento.backends.tree import ModuleTree
from portamento.model import Artifact, Divergence, Overrides
from portamento.tensors import Array, Tensors
from portamento.verification.streams import without_chunk

Attribute = tuple[str, str, Any]
"""A node's first output, the attribute's name, and its value."""

_WINDOWS = ("Conv", "ConvTranspose", "MaxPool", "AveragePool")
_NORMS = ("LayerNormalization", "BatchNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization")
# Each attribute: the operators that take it, and what frameworks call it.
_SPELLINGS = {
    "epsilon": ((*_NORMS, "SkipLayerNormalization", "SimplifiedLayerNormalization"), ("eps", "epsilon")),
    "alpha": (("LeakyRelu", "Elu", "Celu"), ("negative_slope", "alpha")),
    "approximate": (("Gelu",), ("approximate",)),
    "axis": (("Softmax", "LogSoftmax"), ("dim", "axis")),
    "dilations": (_WINDOWS, ("dilation", "kernel_dilation")),
    "strides": (_WINDOWS, ("stride", "strides")),
    "pads": (_WINDOWS, ("padding",)),
}
_USUAL: dict[str, dict[str, tuple[Any, ...]]] = {
    "Gemm": {"alpha": (1.0,), "beta": (1.0,)},
    "LeakyRelu": {"alpha": (0.01, 0.1, 0.2)},
    "Elu": {"alpha": (1.0,)},
    "Gelu": {"approximate": ("none", "tanh")},
    "GRU": {"linear_before_reset": (1, 0)},
    "Pad": {"mode": ("constant", "reflect", "edge")},
    "Softmax": {"axis": (-1,)},
    "LogSoftmax": {"axis": (-1,)},
}
_SMALL = 8  # values


def _stated(reference: Artifact, fault: Divergence) -> dict[str, Any]:
    """All that the reference says about the faulty step: its layer's attributes, and its operation's arguments."""
    runner, layer = reference.load().runner, without_chunk(fault.layer).partition("#")[0]
    stated = runner.settings(layer)
    if isinstance(runner, ModuleTree):
        modules = {runner.names.get(path): module for path, module in runner.modules(runner.model).items()}
        stated = attributes(modules.get(layer)) | stated
    if fault.operation and fault.operation.reference:
        stated = stated | fault.operation.reference.arguments
    return {key.strip("_"): value for key, value in stated.items()}


def _translated(name: str, value: Any, spatial_axes: int) -> Any:
    """None for a value that ONNX has no such attribute for, as with a padding of `same`."""
    if name not in ("dilations", "strides", "pads"):
        return value if type(value) in (int, float, str) else None
    counts = [value] * spatial_axes if type(value) is int else value
    if not isinstance(counts, (tuple, list)) or not all(type(count) is int for count in counts):
        return None
    return [*counts, *counts] if name == "pads" and len(counts) == spatial_axes else list(counts)


def _same(a: Any, b: Any) -> bool:
    return math.isclose(a, b, rel_tol=1e-6) if isinstance(a, float) and isinstance(b, float) else bool(a == b)


def attribute_guesses(
    reference: Artifact, fault: Divergence, nodes: Mapping[str, Any], graph: OnnxGraph
) -> Iterator[list[Attribute]]:
    """For each node: the reference's attributes, and then the usual values of those that it doesn't state."""
    stated, twins = _stated(reference, fault), _nodes_of(reference)
    for output, node in nodes.items():
        own = attributes_of(node, graph.model.opset_imports)
        kernel = graph.tensors.get(node.input[1]) if len(node.input) > 1 else None
        spatial_axes = len(own.get("kernel_shape", kernel.shape[2:] if kernel else ()))
        wanted = {
            name: _translated(name, stated[key], spatial_axes)
            for name, (operators, spellings) in _SPELLINGS.items()
            for key in (*spellings, name)
            if node.op_type in operators and key in stated
        }
        if output in twins and twins[output].op_type == node.op_type:
            wanted = attributes_of(twins[output], graph.model.opset_imports)
        wanted = shared_out([node], wanted, graph.model.opset_imports)[0]
        usual = _USUAL.get(node.op_type, {})
        unstated = [{name: value} for name, values in usual.items() if name not in wanted for value in values]
        for values in (wanted, *unstated):
            changes = [(output, name, value) for name, value in values.items() if value is not None]
            if changes := [change for change in changes if not _same(own.get(change[1]), change[2])]:
                yield changes


def _nodes_of(reference: Artifact) -> dict[str, Any]:
    """By their first output, if it is a graph too."""
    return OnnxFile(reference.files[0]).nodes() if isinstance(reference, (OnnxArtifact, GraphSet)) else {}


def stated_constants(reference: Artifact, fault: Divergence, constants: Tensors) -> Iterator[Overrides]:
    """Small constants: their namesakes in a reference that is a graph, and the amounts by which one pads."""
    small = {name: tensor.read() for name, tensor in constants.items() if 0 < tensor.size <= _SMALL}
    twins = reference.graph.tensors if isinstance(reference, OnnxArtifact) else {}
    alike = {name: twins[name].read() for name in small if name in twins and twins[name].shape == small[name].shape}
    yield Overrides(weights=alike)
    amounts = _stated(reference, fault).get("pad")
    if isinstance(amounts, (tuple, list)) and all(type(amount) is int for amount in amounts):
        for name, own in small.items():
            if own.dtype.kind == "i" and own.size >= len(amounts) and not own.size % 2 and own.sum() == sum(amounts):
                yield Overrides(weights={name: _padding(amounts, own.size)})


def _padding(amounts: Sequence[int], size: int) -> Array:
    """torch has (before, after) from the last axis back, as has its older exporter. Pad has every start first."""
    if size == len(amounts):
        return np.array(amounts)
    return np.pad(amounts, (0, size - len(amounts))).reshape(-1, 2)[::-1].T.reshape(-1)
