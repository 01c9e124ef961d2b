"""One of a file's graphs as a list of nodes, with each fused activation as a node of its own."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from portamento.errors import DamagedFile, first_line
from portamento.formats.tflite.constants import TYPES
from portamento.formats.tflite.reader import TfliteCheckpoint
from portamento.formats.tflite.scopes import Scope, activation_scope
from portamento.tensors import Array, Tensor, Tensors
from portamento.tensors.dtypes import FLOAT32, is_float


def names_of(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if name.isupper()}


OPERATORS = names_of(schema.BuiltinOperator)
MOVES = {"RESHAPE", "TRANSPOSE", "SQUEEZE", "EXPAND_DIMS", "CAST", "QUANTIZE", "DEQUANTIZE"}
"""They give the values that they were given."""
WEIGHTED = {"FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D", "TRANSPOSE_CONV", "CONV_3D_TRANSPOSE"}
DRAWS = {"RANDOM_STANDARD_NORMAL": "normal", "RANDOM_UNIFORM": "uniform"}

_ACTIVATIONS = names_of(schema.ActivationFunctionType)
_FUSING = WEIGHTED | {"ADD", "SUB", "MUL", "DIV", "AVERAGE_POOL_2D", "MAX_POOL_2D"}


def text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")


def listed(vector: Any) -> list[int]:
    return [] if vector is None else [int(item) for item in vector]


def type_of(tensor: Any) -> str:
    return TYPES.get(tensor.type, "unknown")


def grid_of(tensor: Any) -> tuple[float, int] | None:
    """The step and the zero of an activation that is computed in integers."""
    grid = tensor.quantization
    if grid is None or grid.scale is None or not len(grid.scale) or "int" not in type_of(tensor):
        return None
    return float(grid.scale[0]), next(iter(listed(grid.zeroPoint)), 0)


def as_real(tensor: Any, values: Array) -> Array:
    grid = grid_of(tensor)
    return np.asarray((values.astype(FLOAT32) - grid[1]) * FLOAT32.type(grid[0])) if grid else values


def as_stored(tensor: Any, values: Array) -> Array:
    """In the tensor's own type. Integers that are given for a quantised one are taken as its codes."""
    dtype, grid = np.dtype(type_of(tensor)), grid_of(tensor)
    if grid and is_float(values.dtype):
        values = np.clip(np.rint(values / grid[0]) + grid[1], np.iinfo(dtype).min, np.iinfo(dtype).max)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(values, dtype, order="C")


@dataclass(frozen=True)
class LiteNode:
    kind: str
    operator: Any
    """As the schema has it."""
    code: Any
    reads: tuple[int, ...]
    """Tensors by index, with -1 for an input that is left out."""
    writes: tuple[int, ...]
    scope: Scope

    @property
    def options(self) -> Any:
        return self.operator.builtinOptions or self.operator.builtinOptions2

    @property
    def calls(self) -> list[int]:
        """The graphs that a loop, a branch or a composite runs."""
        options = vars(self.options) if self.options else {}
        named = (value for key, value in options.items() if "subgraph" in key.lower() and value is not None)
        return [int(number) for value in named for number in np.atleast_1d(value)]


def plain_node(kind: str, read: int, write: int, scope: Scope) -> LiteNode:
    code = schema.OperatorCodeT()
    code.builtinCode = getattr(schema.BuiltinOperator, kind)
    code.deprecatedBuiltinCode = min(code.builtinCode, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return LiteNode(kind, schema.OperatorT(), code, (read,), (write,), scope)


def with_options(node: LiteNode, **changes: Any) -> LiteNode:
    operator = copy.copy(node.operator)
    operator.builtinOptions = copy.copy(operator.builtinOptions)
    vars(operator.builtinOptions).update(changes)
    return replace(node, operator=operator)


@dataclass(frozen=True)
class Subgraph:
    tensors: list[Any]
    nodes: list[LiteNode]
    inputs: list[int]
    outputs: list[int]
    data: Mapping[int, Array | Tensor]
    """Each constant: the file's own bytes, or other values in their place."""
    names: Mapping[int, str]
    """The constants' names in the checkpoint."""

    @cached_property
    def carried(self) -> set[int]:
        """The tensors that depend on an input or on noise."""
        found = set(self.inputs)
        for node in self.nodes:
            if node.kind in DRAWS or not found.isdisjoint(node.reads):
                found.update(node.writes)
        return found

    @cached_property
    def origins(self) -> dict[int, int]:
        """For a tensor that was only moved or dequantised, the one that it was at first."""
        found: dict[int, int] = {}
        for node in (node for node in self.nodes if node.kind in MOVES):
            found[node.writes[0]] = found.get(node.reads[0], node.reads[0])
        return found

    def is_real(self, index: int) -> bool:
        return type_of(self.tensors[index]).startswith(("float", "complex")) or bool(grid_of(self.tensors[index]))


@dataclass(frozen=True)
class LiteSignature:
    key: str
    """Empty for a file that has none."""
    graph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


@dataclass(frozen=True)
class LiteProgram:
    graphs: list[Subgraph]
    signatures: list[LiteSignature]
    """The default one first."""
    weights: Tensors
    as_stored: bool = True


def _in_order(ends: list[Any] | None) -> dict[str, int]:
    """Converters sort the names as text, which puts `args_10` before `args_2`."""
    found = {text(end.name): int(end.tensorIndex) for end in ends or ()}
    numbered = [parts for name in found if (parts := re.fullmatch(r"(.*_)(\d+)", name))]
    if len(numbered) < len(found) or len({parts[1] for parts in numbered}) > 1:
        return found
    return {parts[0]: found[parts[0]] for parts in sorted(numbered, key=lambda parts: int(parts[2]))}


def _signatures(model: Any, main: Subgraph) -> list[LiteSignature]:
    found = [
        LiteSignature(text(one.signatureKey), one.subgraphIndex, _in_order(one.inputs), _in_order(one.outputs))
        for one in model.signatureDefs or ()
    ]

    def named(ends: list[int], side: str) -> dict[str, int]:
        names = [text(main.tensors[index].name) for index in ends]
        distinct = all(names) and len(set(names)) == len(names)
        return dict(zip(names if distinct else (f"{side}_{n}" for n in range(len(ends))), ends, strict=True))

    unsigned = LiteSignature("", 0, named(main.inputs, "input"), named(main.outputs, "output"))
    return sorted(found, key=lambda one: one.key != "serving_default") or [unsigned]


def _unfused(node: LiteNode, tensors: list[Any]) -> list[LiteNode]:
    """The source model has a layer's value before its activation. That tensor is added to `tensors`."""
    activation = _ACTIVATIONS.get(getattr(node.options, "fusedActivationFunction", 0), "")
    if node.kind not in _FUSING or not activation.startswith("RELU"):
        return [node]
    result = tensors[node.writes[0]]
    if type_of(result) != "float32" and not grid_of(result):
        return [node]
    tensors.append(result)
    before = replace(with_options(node, fusedActivationFunction=0), writes=(len(tensors) - 1,))
    scope = activation_scope(text(result.name), node.scope, activation.lower())
    return [before, plain_node(activation, before.writes[0], node.writes[0], scope)]


def _graph(model: Any, number: int, checkpoint: TfliteCheckpoint, file: Array) -> Subgraph:
    graph = model.subgraphs[number]
    tensors, data, nodes = list(graph.tensors or ()), {}, []
    for index, tensor in enumerate(tensors if model.buffers else ()):
        buffer = model.buffers[tensor.buffer]
        stored = file[buffer.offset : buffer.offset + buffer.size] if buffer.offset > 1 else buffer.data
        if stored is not None and len(stored):
            data[index] = stored
    for operator, scope in zip(graph.operators or (), checkpoint.scopes[number], strict=True):
        code = model.operatorCodes[operator.opcodeIndex]
        kind = OPERATORS.get(max(code.builtinCode, code.deprecatedBuiltinCode), "UNKNOWN")
        reads, writes = tuple(listed(operator.inputs)), tuple(listed(operator.outputs))
        nodes += _unfused(LiteNode(kind, operator, code, reads, writes, scope), tensors)
    names = {index: name for (home, index), name in checkpoint.names.items() if home == number}
    return Subgraph(tensors, nodes, listed(graph.inputs), listed(graph.outputs), data, names)


def read_program(checkpoint: TfliteCheckpoint) -> LiteProgram:
    file = np.asarray(np.memmap(checkpoint.path, np.uint8, "r"))
    try:
        model = schema.ModelT.InitFromPackedBuf(file.data, 0)
    except Exception as error:  # the reader has not looked at the operators' options
        raise DamagedFile(checkpoint.path, f"is corrupt: it starts as tflite, but then {first_line(error)}") from error
    graphs = [_graph(model, number, checkpoint, file) for number in range(len(model.subgraphs))]
    return LiteProgram(graphs, _signatures(model, graphs[0]), dict(checkpoint.tensors))
