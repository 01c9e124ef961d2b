"""The operations of one run, with the values that pass between them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from portamento.model.findings import Operation
from portamento.tensors import Array

MOST_TAPE_BYTES = 2**29
"""Past this, a tape forgets its oldest values. A fault is looked for from the end."""

Place = tuple[str, int]
"""A file, and a line in it."""


@dataclass(frozen=True)
class Step:
    operation: Operation
    layer: str
    """The innermost layer that was running, as a tap names it. Empty for the model's own code."""
    reads: tuple[int, ...]
    """Its tensor arguments in order, weights too, as keys of the tape's `values`."""
    writes: tuple[int, ...]
    callers: tuple[Place, ...] = ()
    """The lines that led to the operation's, from its caller out to the layer's own method."""
    sealed: bool = False
    """It stands for all of `layer`, which agreed and so was not looked into."""


class Call(Protocol):
    """One step of a tape as it is replayed. Tensors go in and come out as arrays."""

    arguments: Mapping[str, Any]

    def __call__(self, function: str | None = None, /, **changed: Any) -> Any:
        """Its result with these arguments changed, or that of another of the framework's functions."""


Edit = Callable[[Call], Any]
"""Gives what a step is to give in place of its own result."""
Edits = Mapping[int, Edit]
"""By the step's index."""


@dataclass
class Tape:
    steps: list[Step] = field(default_factory=list)
    values: dict[int, Array] = field(default_factory=dict)
    """Oldest first. A value is never written twice: an operation in place makes a new one."""
    inputs: dict[str, int] = field(default_factory=dict)
    """The model's own."""
    calls: dict[str, Place] = field(default_factory=dict)
    """The line that called each layer of a live model."""
    replay: Callable[[Edits, Collection[int]], dict[int, Array]] | None = None
    """Some values as they would be with these edits. It raises CannotRun if they don't fit. None if there is no way."""
    _made: int = 0
    _bytes: int = 0

    def edited(self, edits: Edits) -> "Tape":
        """As if the model had been written so."""
        replay = self.replay
        assert replay is not None
        values = replay(edits, self.values)
        return replace(self, values=values, replay=lambda more, wanted: replay({**edits, **more}, wanted))

    def add(self, values: Array) -> int:
        """Keep a value, and give its key."""
        self._made += 1
        self.values[self._made] = values
        self._bytes += values.nbytes
        while self._bytes > MOST_TAPE_BYTES and len(self.values) > 1:
            self._bytes -= self.values.pop(next(iter(self.values))).nbytes
        return self._made


def described(value: Any) -> Any:
    """An argument as JSON can hold it. A tensor of one value is that number, and any other is its shape."""
    if isinstance(value, (np.ndarray, np.generic)):
        return described(value.item()) if value.size == 1 else f"tensor{value.shape}"
    if isinstance(value, (tuple, list)):
        return [described(item) for item in value]
    if isinstance(value, slice):
        ends = [value.start, value.stop] + ([] if value.step is None else [value.step])
        return ":".join("" if end is None else str(end) for end in ends)
    if isinstance(value, float) and not np.isfinite(value):
        return str(value)
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    return "..." if value is Ellipsis else str(value)
