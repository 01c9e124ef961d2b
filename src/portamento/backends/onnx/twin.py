"""A lossy graph's twin: the same layers, computed in float32 with nothing rounded."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
import onnx_ir as ir

from portamento.backends.onnx.dequantise import Obstacle, Reals
from portamento.backends.onnx.graph import OnnxGraph, remove
from portamento.backends.onnx.lowering import LOWERINGS, is_quantised
from portamento.tensors import Computed, Rounded, Tensor, Tensors
from portamento.tensors.dtypes import FLOAT32, is_half

_HALVES = {ir.DataType.FLOAT16: "float16", ir.DataType.BFLOAT16: "bfloat16"}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


@dataclass(frozen=True)
class Twin:
    weights: Tensors
    """The lossy graph's own, as they are stored."""
    graph: OnnxGraph | None = None
    """None if the graph loses nothing, or if there is an obstacle."""
    scheme: str = ""
    """Empty if the graph loses nothing."""
    obstacle: str = ""
    halves: frozenset[str] = field(default_factory=frozenset)
    """The 16-bit float types that the graph has."""
    calibrated: bool = False

    @property
    def rounded(self) -> Tensors:
        return {name: one for name, one in self.weights.items() if isinstance(one, Rounded) or is_half(one.dtype)}

    def holding(self, exact: Mapping[str, Tensor]) -> OnnxGraph:
        """Names that it has no weight for are passed over: they may be another file's."""
        assert self.graph is not None
        own = {name: tensor for name, tensor in exact.items() if name in self.weights}
        for name, tensor in own.items():
            if tensor.shape != self.weights[name].shape:
                raise ValueError(f"{name} has the shape {self.weights[name].shape}, not {tensor.shape}")
        return self.graph.holding({name: _in_float32(tensor) for name, tensor in own.items()})


def _in_float32(tensor: Tensor) -> Tensor:
    """Also as a plain tensor, since a twin's weights count as exact."""
    return Computed(tensor.shape, FLOAT32, lambda: np.asarray(tensor.read(), FLOAT32))


def _typed_values(graph: OnnxGraph) -> list[ir.Value]:
    owners = graph.model.graphs()
    return [value for owner in owners for value in (*owner.inputs, *owner.outputs, *owner.initializers.values())]


def _type_attributes(graph: OnnxGraph) -> list[tuple[ir.Node, str, int]]:
    return [
        (node, name, attribute.value)
        for node in graph.nodes()
        for name, attribute in node.attributes.items()
        if name in _TYPE_ATTRIBUTES and attribute.type == ir.AttributeType.INT
    ]


def _halves(graph: OnnxGraph) -> frozenset[str]:
    types = {value.dtype for value in _typed_values(graph)} | {kind for _, _, kind in _type_attributes(graph)}
    return frozenset(name for kind, name in _HALVES.items() if kind in types)


def _widened(kind: ir.TypeProtocol) -> ir.TypeProtocol:
    """A new one, since a cloned graph shares its types with the first."""
    if isinstance(kind, ir.TensorType):
        return ir.TensorType(ir.DataType.FLOAT)
    return type(kind)(_widened(kind.elem_type))


def _widen(graph: OnnxGraph) -> None:
    for value in _typed_values(graph):
        if value.type is not None and value.dtype in _HALVES:
            value.type = _widened(value.type)
    for node, name, kind in _type_attributes(graph):
        if kind in _HALVES:
            node.attributes[name] = ir.AttrInt64(name, int(ir.DataType.FLOAT))
    for name, tensor in graph.tensors.items():
        if is_half(tensor.dtype) or isinstance(tensor, Rounded):
            graph.tensors[name] = _in_float32(tensor)


def _is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _prune(graph: OnnxGraph, unread: set[str]) -> None:
    """Remove what nothing reads any more. `unread` are the constants that nothing ever did."""
    for node in reversed(graph.nodes()):
        if not any(map(_is_read, node.outputs)):
            remove(node)
    constants = graph.model.graph.initializers
    for name in [name for name, value in constants.items() if not _is_read(value) and name not in unread]:
        del constants[name]
        graph.tensors.pop(name, None)


def _lower(graph: OnnxGraph) -> tuple[str, bool]:
    """Gives the first obstacle, if there is one, and whether activations have fixed ranges."""
    reals, reasons = Reals(graph), {}
    unread = {name for name, value in graph.model.graph.initializers.items() if not _is_read(value)}
    for node in graph.nodes():
        try:
            if node.op_type in LOWERINGS:
                LOWERINGS[node.op_type](reals, node)
        except Obstacle as obstacle:
            reasons[node] = str(obstacle)
        except (ValueError, IndexError, KeyError):
            reasons[node] = "has inputs that don't fit each other"
    graph.model.graph.sort()
    _prune(graph, unread)
    # A dynamic quantiser may stay for its scale alone, which rounds nothing.
    left = [node for node in graph.nodes() if is_quantised(node)]
    left = [node for node in left if node.op_type != "DynamicQuantizeLinear" or _is_read(node.outputs[0])]
    for node in left:
        scales = [str(one.name) for one in node.inputs[1:] if one is not None and "scale" in str(one.name)]
        graph.incidental.update(scales)
    if not left:
        return "", reals.calibrated
    node = min(left, key=lambda node: (node not in reasons, node.op_type in LOWERINGS))
    reason = reasons.get(
        node, "gives integers that are used as such" if node.op_type in LOWERINGS else "has no float equal"
    )
    return f"its {node.op_type} node {node.name} {reason}", reals.calibrated


def _make(stored: OnnxGraph) -> Twin:
    halves = _halves(stored)
    quantised = any(map(is_quantised, stored.nodes()))
    if not stored.as_stored or not (halves or quantised):
        return Twin(stored.weights())
    graph = stored.copy()
    obstacle, calibrated = _lower(graph) if quantised else ("", False)
    weights = graph.weights()
    _widen(graph)
    scheme = min(halves, default="")
    if quantised:
        sizes: Counter[str] = Counter()
        for weight in weights.values():
            if isinstance(weight, Rounded) and weight.scheme != "int32":
                sizes[weight.scheme] += weight.size
        scheme = max(sizes, key=sizes.__getitem__, default="int8")
    return Twin(weights, None if obstacle else graph, scheme, obstacle, halves, calibrated)


_TWINS: WeakKeyDictionary[OnnxGraph, Twin] = WeakKeyDictionary()


def twin_of(graph: OnnxGraph) -> Twin:
    if graph not in _TWINS:
        _TWINS[graph] = _make(graph)
    return _TWINS[graph]
