"""From either exporter's graph to the file that a user gets."""

import ast
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from portamento.backends.export import Exportable, FreeAxis
from portamento.backends.onnx import builder

OPSET = 18
_IR_VERSION = 8  # the oldest that has this opset, since a runtime refuses one later than its own
_SCOPES = "pkg.torch.onnx.name_scopes"
_KEPT_INSIDE_BYTES = 1024  # onnxruntime has to see shapes and axes when it loads a graph


def _values_of(model: ir.Model) -> list[ir.Value]:
    return [
        value
        for graph in model.graphs()
        for value in (*graph.inputs, *graph.initializers.values(), *(one for node in graph for one in node.outputs))
    ]


def _name_by_layer(model: ir.Model) -> None:
    """A runtime's errors and profiles then say where they are, as they do for TorchScript's graphs."""
    counts: Counter[str] = Counter()
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if _SCOPES not in node.metadata_props:
            continue
        paths = [path for path in ast.literal_eval(node.metadata_props[_SCOPES])[:-1] if path]
        parts = [path.removeprefix(f"{parent}.") for parent, path in zip(["", *paths], paths, strict=False)]
        name = "/".join(["", *parts, node.op_type])
        node.name = f"{name}_{counts[name]}" if counts[name] else name
        counts[name] += 1


def _strip(model: ir.Model) -> None:
    """Of stack traces with this machine's paths, and of inner shapes, which a runtime would trust."""
    nodes = list(ir.traversal.RecursiveGraphIterator(model.graph))
    for owner in (model, *model.graphs(), *nodes, *_values_of(model)):
        owner.doc_string = None
        for key in set(owner.metadata_props) - {_SCOPES}:
            del owner.metadata_props[key]
    for value in (value for node in nodes for value in node.outputs if not value.is_graph_output()):
        value.type = None
        value.shape = None


def _give_own_nodes(graph: ir.Graph) -> None:
    """An output that is also an input, a weight or another output can't have a name of its own."""
    for index, value in enumerate(list(graph.outputs)):
        if value.producer() is None or value in graph.outputs[:index]:
            graph.append(copy := ir.node("Identity", [value], name=f"output_{index}"))
            copy.outputs[0].type = value.type
            copy.outputs[0].shape = value.shape
            graph.outputs[index] = copy.outputs[0]


def _rename(model: ir.Model, exportable: Exportable) -> None:
    graph = model.graph
    wanted = dict(zip([*graph.inputs, *graph.outputs], [*exportable.inputs, *exportable.outputs], strict=True))
    taken = {value.name for value in _values_of(model)} | set(wanted.values())
    for value in _values_of(model):
        if value not in wanted and value.name in wanted.values():
            name = f"{value.name}_"
            while name in taken:
                name += "_"
            taken.add(name)
            value.name = name
    for value, name in wanted.items():
        value.name = name


def input_shape(name: str, exportable: Exportable) -> ir.Shape:
    free = {axis.places[name]: axis.name for axis in exportable.axes if name in axis.places}
    return ir.Shape([free.get(at, length) for at, length in enumerate(exportable.inputs[name].shape)])


def _name_axes(graph: ir.Graph, exportable: Exportable) -> None:
    """An output's free axis is named as an input's if it is that one, and else after the output."""
    names: dict[str | None, str] = {}
    for value in graph.inputs:
        shape = input_shape(str(value.name), exportable)
        for old, new in zip(value.shape or (), shape, strict=False):
            if not isinstance(old, int) and not isinstance(new, int) and old.value:
                names[old.value] = str(new)
        value.shape = shape
    known = set(names.values())
    for value in graph.outputs:
        assert value.shape is not None
        lengths: list[int | str] = []
        for at, length in enumerate(value.shape):
            if isinstance(length, int):
                lengths.append(length)
                continue
            own = f"{value.name}_length" if f"{value.name}_length" not in known else f"{value.name}_axis_{at}"
            lengths.append(names.setdefault(length.value, own) if length.value else own)
            known.add(str(lengths[-1]))
        value.shape = ir.Shape(lengths)


def refuse_beyond(graph: ir.Graph, axis: FreeAxis) -> None:
    """ONNX can't declare a longest length. So past it, a node that is named for it looks outside a table."""

    def add(operator: str, *inputs: ir.Value, name: str = "", **attributes: object) -> ir.Value:
        name = name or f"{axis.name}_limit_{len(graph)}"
        graph.append(node := ir.node(operator, inputs, attributes, name=name))
        node.outputs[0].name = f"{name}_result"
        return node.outputs[0]

    def constant(number: int) -> ir.Value:
        return add("Constant", value=ir.tensor(np.array([number], np.int64)))

    assert axis.most is not None
    name, at = next(iter(axis.places.items()))
    given = next(value for value in graph.inputs if value.name == name)
    excess = add("Div", add("Shape", given, start=at, end=at + 1), constant(axis.most + 1))
    zero = add("Gather", constant(0), excess, name=f"{axis.name}_must_be_at_most_{axis.most}")
    for index, value in enumerate(list(graph.outputs)):
        checked = add("Reshape", value, add("Add", add("Shape", value), zero), allowzero=1)
        checked.name, value.name = value.name, f"{value.name}_unchecked_{len(graph)}"
        checked.type, checked.shape = value.type, value.shape
        graph.outputs[index] = checked


def finish(model: ir.Model, exportable: Exportable) -> None:
    """`model` has every input and output, in order and under any names."""
    common.LiftConstantsToInitializersPass()(model)
    _give_own_nodes(model.graph)
    common.NameFixPass()(model)
    _rename(model, exportable)
    _name_axes(model.graph, exportable)
    _name_by_layer(model)
    _strip(model)
    for axis in exportable.axes:
        if axis.most is not None:
            refuse_beyond(model.graph, axis)
    model.ir_version = _IR_VERSION
    model.metadata_props.update(exportable.metadata)


def save(model: ir.Model, path: Path) -> None:
    weights = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    if sum(weight.nbytes for weight in weights if weight is not None) > builder.EMBEDDED_BYTES:
        ir.save(model, path, external_data=f"{path.name}.data", size_threshold_bytes=_KEPT_INSIDE_BYTES)
    else:
        ir.save(ir.external_data.load_to_model(model), path)
    onnx.checker.check_model(path)
