"""A Core ML program's operations as the steps of a tape."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from portamento.backends.coreml.mil.machine import Machine
from portamento.backends.graph_recorder import GraphRecorder, RecordedNode, Seal, as_argument
from portamento.formats.coreml import program
from portamento.model import Layer
from portamento.model.findings import Operation
from portamento.model.tape import Tape
from portamento.tensors import Array, Tensor

_FIRST = ("x", "values", "data", "input", "cond", "a", "y", "b", "weight", "bias")
"""A file keeps an operation's arguments in no order."""


def _arguments(operation: program.MilOperation) -> list[tuple[str, program.Argument]]:
    keys = [key for key in _FIRST if key in operation.arguments]
    keys += sorted(operation.arguments.keys() - keys)
    return [(key, operation.arguments[key]) for key in keys]


def _named(operation: program.MilOperation) -> Iterator[tuple[str, str | Tensor]]:
    """Each of its arguments, with a name made up for a constant that is written in place."""
    for key, given in _arguments(operation):
        for place, item in enumerate(given if isinstance(given, tuple) else (given,)):
            yield item if isinstance(item, str) else f"{operation.name}/{key}/{place}", item


def _extents(
    steps: Sequence[program.MilOperation], layers: Mapping[str, Layer], ends: Mapping[str, int]
) -> dict[str, list[int]]:
    """Each layer's operations. A program has no scopes, so a block goes back to the last other layer that it reads."""
    makers = {output.name: index for index, one in enumerate(steps) for output in one.outputs}

    def of_block(block: str) -> list[int]:
        others = {end for layer, end in ends.items() if not f"{layer}.".startswith(f"{block}.")}
        needed = {ends[block]}
        found: list[int] = []
        for index in range(ends[block], -1, -1):
            if index in needed:
                if found and index in others:
                    break
                found.append(index)
                needed.update(makers[name] for name in steps[index].reads() if name in makers)
        return found[::-1]

    return {layer: [end] if layers[layer].leaf else of_block(layer) for layer, end in ends.items()}


def recorder_of(
    tape: Tape,
    machine: Machine,
    layers: Mapping[str, Layer],
    ends: Mapping[str, int],
    sealed: Collection[str],
    last: int | None,
    constant: Callable[[str], Array | None],
) -> GraphRecorder:
    """`ends` give the operation that each layer ends with, and `last` the one that the run does."""
    steps = machine.steps
    extents = _extents(steps, layers, ends)
    by_size = sorted(extents, key=lambda layer: (-len(extents[layer]), len(layer)))
    innermost = {index: layer for layer in by_size for index in extents[layer]}
    in_place = {name: item for one in steps for name, item in _named(one) if isinstance(item, Tensor)}

    def node(index: int, operation: program.MilOperation) -> RecordedNode:
        reads = [name for name, _ in _named(operation)]
        reads += [name for block in operation.blocks for name in block.captured()]
        return RecordedNode(tuple(reads), tuple(output.name for output in operation.outputs), innermost.get(index, ""))

    def numbers(name: str) -> Array | None:
        values = in_place[name].read() if name in in_place else constant(name)
        return None if values is None or values.dtype.kind == "U" else values

    seals = [
        Seal(layer, Operation(layers[layer].kind, {}, steps[extent[-1]].name), extent)
        for layer, extent in extents.items()
        if layer in sealed and last not in extent[:-1]
    ]
    nodes = [node(index, operation) for index, operation in enumerate(steps)]
    recorder = GraphRecorder(tape, nodes, seals, machine.program.outputs, numbers)
    recorder.seal_servants(set(range(len(steps))) - innermost.keys() - _carrying(machine))
    return recorder


def _carrying(machine: Machine) -> set[int]:
    carried = machine.program.carried(*machine.program.inputs)
    return {index for index, operation in enumerate(machine.steps) if operation.name in carried}


def operation_of(
    operation: program.MilOperation,
    recorder: GraphRecorder,
    constants: Mapping[str, Tensor],
    changed: Mapping[str, Any],
) -> Operation:
    def shown(given: program.Argument) -> Any:
        if isinstance(given, tuple):
            return [shown(item) for item in given]
        if isinstance(given, Tensor):
            return as_argument(given.read())
        is_text = given in constants and constants[given].dtype.kind == "U"
        return as_argument(constants[given].read()) if is_text else recorder.shown(given)

    arguments = {key: shown(given) for key, given in _arguments(operation)}
    arguments |= {key: as_argument(np.asarray(value)) for key, value in changed.items()}
    return Operation(operation.kind, arguments, operation.name)
