"""Give the converter's file the model's own names, integers and metadata."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from portamento.backends.litert.editing import add_buffer, add_tensor, new_operator
from portamento.backends.litert.graph import listed, text

_CAST_VERSION = 1


def _ends(names: Mapping[str, Any], tensors: list[int]) -> list[Any]:
    ends = [schema.TensorMapT() for _ in names]
    for end, name, tensor in zip(ends, names, tensors, strict=True):
        end.name, end.tensorIndex = name.encode(), tensor
    return ends


def _by_number(ends: list[Any]) -> list[int]:
    """The converter calls them `args_0` and `output_0`, and sorts those as text."""
    return [int(end.tensorIndex) for end in sorted(ends, key=lambda end: int(text(end.name).rpartition("_")[2]))]


def name_ends(model: Any, inputs: Mapping[str, bool], outputs: Mapping[str, bool]) -> None:
    """Each name comes with whether it is int64. The converter made those int32, and they are cast at the edge."""
    (signature,) = model.signatureDefs
    graph = model.subgraphs[signature.subgraphIndex]
    graph.inputs, graph.outputs = _by_number(signature.inputs), _by_number(signature.outputs)
    graph.operators = graph.operators or []
    for position, (name, wide) in enumerate(inputs.items()):
        if wide:
            inner = graph.inputs[position]
            graph.inputs[position] = add_tensor(graph, inner, type=schema.TensorType.INT64)
            graph.operators.insert(0, new_operator(model, "CAST", _CAST_VERSION, graph.inputs[position], inner))
        graph.tensors[graph.inputs[position]].name = name.encode()
    computed = {tensor for operator in graph.operators for tensor in listed(operator.outputs)}
    for position, (name, wide) in enumerate(outputs.items()):
        inner = graph.outputs[position]
        # An input, a constant or an earlier output gets a tensor of its own too.
        if wide or inner not in computed or inner in graph.outputs[:position]:
            kind = schema.TensorType.INT64 if wide else graph.tensors[inner].type
            graph.outputs[position] = add_tensor(graph, inner, type=kind, buffer=0)
            graph.operators.append(new_operator(model, "CAST", _CAST_VERSION, inner, graph.outputs[position]))
        graph.tensors[graph.outputs[position]].name = name.encode()
    signature.inputs, signature.outputs = _ends(inputs, graph.inputs), _ends(outputs, graph.outputs)


def add_metadata(model: Any, metadata: Mapping[str, str]) -> None:
    model.metadata = [entry for entry in model.metadata or () if text(entry.name) not in metadata]
    for key, value in metadata.items():
        entry = schema.MetadataT()
        entry.name, entry.buffer = key.encode(), add_buffer(model, np.frombuffer(value.encode(), np.uint8))
        model.metadata.append(entry)
