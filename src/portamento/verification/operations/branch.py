"""One model's operations that lead to a wrong value."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from portamento.model.tape import Step, Tape
from portamento.tensors import Array

MOVES = frozenset(
    {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"}
    | {"transpose", "permute", "swapaxes", "movedim", "T", "mT", "t", "expand", "expand_as", "clone", "detach"}
    | {"to", "float", "type_as", "getitem", "narrow", "chunk", "split", "unbind", "tensor_split", "dropout"}
)
"""Operations that compute nothing."""


class CallSite(NamedTuple):
    """A place in a model's code. It is the same on every input, and in every pass of a loop."""

    layer: str
    file: str
    line: int | None
    name: str
    nth: int
    """Among the operations of that name that the line does."""


@dataclass
class TapeBranch:
    tape: Tape
    end: int
    """The key of the wrong value."""
    excused: Collection[int] = ()
    """Values that are right, although the other model has no equal of them."""
    has_equal: Callable[[int], bool] = lambda key: False
    """Whether the other model has this value too, up to layout."""
    unequal: list[int] = field(default_factory=list)
    """The steps, in order, whose results the other model lacks and that reach the end without healing."""
    first: int | None = None
    """The one of them that is reported."""

    @property
    def steps(self) -> list[Step]:
        return self.tape.steps

    @cached_property
    def makers(self) -> dict[int, int]:
        """For each value that isn't an input or a weight, the index of its step."""
        return {key: index for index, step in enumerate(self.steps) for key in step.writes}

    @cached_property
    def sites(self) -> list[CallSite]:
        found: list[CallSite] = []
        lines: dict[str, tuple[str, int | None]] = {}
        on_its_line: dict[str, Counter[str]] = {}
        for step in self.steps:
            layer, operation = step.layer.partition("#")[0], step.operation
            # A line may call another layer and then go on, so each call of a layer keeps its own count.
            if lines.get(step.layer) != (operation.file, operation.line):
                lines[step.layer] = operation.file, operation.line
                on_its_line[step.layer] = Counter()
            count = on_its_line[step.layer]
            found.append(CallSite(layer, operation.file, operation.line, operation.name, count[operation.name]))
            count[operation.name] += 1
        return found

    def at(self, site: CallSite) -> list[int]:
        return [index for index, other in enumerate(self.sites) if other == site]

    def name(self, index: int) -> str:
        return self.steps[index].operation.name

    def made_by(self, key: int) -> str:
        return self.name(self.makers[key]) if key in self.makers else ""

    def is_given(self, key: int) -> bool:
        """It is an input, a weight, or the result of a layer that agreed."""
        return key not in self.makers or self.steps[self.makers[key]].sealed

    def is_made(self, key: int) -> bool:
        return not self.is_given(key)

    def value(self, key: int) -> Array | None:
        return self.tape.values.get(key)

    def result(self, index: int) -> Array | None:
        return next(map(self.value, self.steps[index].writes), None)

    def varies(self, index: int) -> bool:
        return not self.varying.isdisjoint(self.steps[index].writes)

    @cached_property
    def varying(self) -> set[int]:
        """The values that depend on the model's inputs, and not only on their shapes."""
        keys = set(self.tape.inputs.values())
        for step in self.steps:
            takes_a_shape = step.operation.name.lower() == "shape" or step.operation.name.endswith("_like")
            if not keys.isdisjoint(step.reads) and not takes_a_shape and not step.operation.name.startswith("new_"):
                keys.update(step.writes)
        return keys

    def upstream(self, keys: Iterable[int], through: Callable[[int], bool] = lambda key: True) -> list[int]:
        """The steps, in order, that make these values and what those are made from. Only `through` values count."""
        waiting, seen, found = list(keys), set(), set()
        while waiting:
            key = waiting.pop()
            if key not in seen and key in self.makers and through(key):
                found.add(self.makers[key])
                waiting += self.steps[self.makers[key]].reads
            seen.add(key)
        return sorted(found)

    def downstream(self, keys: Iterable[int]) -> Iterator[int]:
        """The steps, in order, that depend on these values. An agreed layer ends the way."""
        reached = set(keys)
        for index, step in enumerate(self.steps):
            if not step.sealed and not reached.isdisjoint(step.reads):
                reached.update(step.writes)
                yield index

    def between(self, start: int, stop: int) -> list[int]:
        """The steps that lead from one value to another."""
        before = set(self.upstream([stop], lambda key: key > start))
        return [index for index in self.downstream([start]) if index in before]
