"""Move the constants of loops and branches to the top of a program, so that each weight has one name and one place."""

from collections.abc import Mapping
from dataclasses import replace

from portamento.formats.coreml.program import Argument, Block, MilOperation, Program


def renamed(given: Argument, names: Mapping[str, str]) -> Argument:
    if isinstance(given, tuple):
        return tuple(names.get(item, item) if isinstance(item, str) else item for item in given)
    return names.get(given, given) if isinstance(given, str) else given


class _Hoister:
    def __init__(self, program: Program) -> None:
        blocks = [block for operation in program.body.walk() for block in operation.blocks]
        computed = [operation for block in blocks for operation in block.operations if not operation.is_constant]
        self._taken = {output.name for operation in (*program.operations, *computed) for output in operation.outputs}
        self._taken.update(program.inputs, *(block.inputs for block in blocks))
        self.operations: list[MilOperation] = []

    def emptied(self, operation: MilOperation, outer: Mapping[str, str], scope: str) -> MilOperation:
        """The operation without the constants in its blocks, which go to `operations`. `outer` has the new names."""
        blocks = enumerate(operation.blocks)
        return replace(
            operation,
            arguments={key: renamed(given, outer) for key, given in operation.arguments.items()},
            blocks=tuple(self._block(block, outer, f"{scope}{operation.name}.{index}.") for index, block in blocks),
        )

    def _block(self, block: Block, outer: Mapping[str, str], scope: str) -> Block:
        names = {**outer, **{name: name for name in block.inputs}}
        steps = []
        for operation in block.operations:
            operation = self.emptied(operation, names, scope)
            for name in (output.name for output in operation.outputs):
                # Two branches may each use a name; only then is the scope spelled out.
                names[name] = scope + name if operation.is_constant and name in self._taken else name
                self._taken.add(names[name])
            if operation.is_constant:
                outputs = tuple(replace(output, name=names[output.name]) for output in operation.outputs)
                self.operations.append(replace(operation, outputs=outputs))
            else:
                steps.append(operation)
        return Block(block.inputs, steps, tuple(names.get(name, name) for name in block.outputs))


def hoisted(program: Program) -> Program:
    hoister = _Hoister(program)
    for operation in program.operations:
        emptied = hoister.emptied(operation, {}, "") if operation.blocks else operation
        hoister.operations.append(emptied)
    functions = {name: hoisted(function) for name, function in program.functions.items()}
    return replace(program, operations=hoister.operations, functions=functions)
