"""Follow a signal through a program."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from portamento.formats.coreml.program import CoreMLCheckpoint, MilOperation, meant
from portamento.tensors import Tensor
from portamento.tensors.dtypes import FLOAT16

MOVES = ("cast", "identity", "transpose", "reshape", "expand_dims", "squeeze", "slice_by_index")


class Flow:
    """The operations that the values of one input pass through."""

    def __init__(self, checkpoint: CoreMLCheckpoint, source: str) -> None:
        self.constants, self._carried = checkpoint.constants, checkpoint.program.carried(source)
        self.steps = [one for one in checkpoint.program.operations if one.name in self._carried]
        self.maker = {output.name: one for one in checkpoint.program.operations for output in one.outputs}
        self._readers = defaultdict(list)
        for operation in self.steps:
            for name in self.signals(operation):
                self._readers[name].append(operation)

    def signals(self, operation: MilOperation) -> list[str]:
        return [name for name in operation.reads() if name in self._carried]

    def constant(self, operation: MilOperation, key: str) -> Tensor | None:
        given = operation.arguments.get(key)
        return given if isinstance(given, Tensor) else self.constants.get(str(given))

    def operand(self, operation: MilOperation) -> str | None:
        """The constant that an operation of two values has, on whichever side."""
        return next((name for name in operation.reads() if name in self.constants), None)

    def setting(self, operation: MilOperation, key: str, default: Any = None) -> Any:
        """An argument's first value."""
        tensor = self.constant(operation, key)
        if tensor is None or not tensor.size:
            return default
        value = tensor.read().ravel()[0].item()
        return meant(value) if tensor.dtype == FLOAT16 else float(f"{value:.6g}") if type(value) is float else value

    def between(self, first: MilOperation | None, last: MilOperation | None) -> list[MilOperation]:
        return self.steps[self.steps.index(first) + 1 if first else 0 : self.steps.index(last) if last else None]

    def after(self, operation: MilOperation, through: Collection[str] = MOVES) -> Iterator[MilOperation]:
        """What reads its result, looking past the kinds in `through`."""
        pending, seen = [operation], set()
        while pending:
            for reader in [one for output in pending.pop().outputs for one in self._readers[output.name]]:
                if reader not in seen and reader.kind not in through:
                    yield reader
                elif reader not in seen:
                    pending.append(reader)
                seen.add(reader)

    def before(self, variable: object, kinds: Collection[str]) -> list[MilOperation]:
        """The nearest operations of these kinds that a variable's values come from."""
        pending, seen, found = [str(variable)], set(), []
        while pending:
            maker = self.maker.get(name := pending.pop())
            if maker and name in self._carried and maker not in seen:
                seen.add(maker)
                if maker.kind in kinds:
                    found.append(maker)
                else:
                    pending += maker.reads()
        return found
