"""Write down a stored graph's operations, whose values have names."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from portamento.backends.structure import leaves
from portamento.model import Arrays
from portamento.model.findings import Operation
from portamento.model.tape import Step, Tape, described
from portamento.tensors import Array
from portamento.tensors.dtypes import is_float

_MOST_LISTED = 16  # integers; enough for the pads of any tensor


@dataclass(frozen=True)
class RecordedNode:
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    layer: str


@dataclass(frozen=True, eq=False)
class Seal:
    """One call of a layer that is not looked into."""

    layer: str
    operation: Operation
    nodes: Sequence[int]


@dataclass
class _Crossing:
    """The keys of what has entered and left a sealed layer so far."""

    reads: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)


class GraphRecorder:
    def __init__(
        self,
        tape: Tape,
        nodes: Sequence[RecordedNode],
        seals: Iterable[Seal],
        outputs: Collection[str],
        constant: Callable[[str], Array | None],
    ) -> None:
        """`constant` gives None for a name that is no constant's."""
        self._tape, self._nodes, self._constant = tape, nodes, constant
        self._keys: dict[str, tuple[int, ...]] = {}
        self._constant_keys: dict[str, int] = {}
        self._open: dict[Seal, _Crossing] = {}
        self._paused: dict[Seal, list[int]] = {}
        self._makers = {name: index for index, node in enumerate(nodes) for name in node.writes}
        self._readers: dict[str, list[int]] = defaultdict(list)
        for index, node in enumerate(nodes):
            for name in node.reads:
                self._readers[name].append(index)
        # The outermost comes last, and stands.
        self._seals = {index: seal for seal in sorted(seals, key=lambda seal: len(seal.nodes)) for index in seal.nodes}
        self._outputs = outputs

    def seal_servants(self, candidates: Iterable[int]) -> None:
        """Of these nodes, such as work out a shape or turn a weight, those that serve one sealed layer join it."""
        for index in sorted(candidates, reverse=True):
            writes = self._nodes[index].writes
            served = {self._seals.get(reader) for name in writes for reader in self._readers[name]}
            if len(served) == 1 and (seal := served.pop()) and not any(name in self._outputs for name in writes):
                self._seals.setdefault(index, seal)

    def wanted(self, index: int) -> list[str]:
        """The results of a node that go on the tape."""
        seal, writes = self._seals.get(index), self._nodes[index].writes
        if seal is None or index == seal.nodes[-1]:
            return list(writes)
        return [
            name
            for name in writes
            if name in self._outputs or any(self._seals.get(reader) is not seal for reader in self._readers[name])
        ]

    def start(self, inputs: Arrays, known_as: Mapping[str, str]) -> None:
        """An input that an earlier graph of the same model wrote stays the value that it was."""
        earlier = {id(values): key for key, values in self._tape.values.items()}
        for name, values in inputs.items():
            if id(values) in earlier:
                self._keys[name] = (earlier[id(values)],)
            else:
                self._tape.inputs[known_as.get(name, name)] = self._write(name, values)[0]

    def ran(self, index: int, values: Mapping[str, Any], operation: Callable[[], Operation]) -> None:
        """`values` hold the node's `wanted` results."""
        node, seal = self._nodes[index], self._seals.get(index)
        entering = [name for name in node.reads if seal is None or self._seal_of(name) is not seal]
        # Where nodes from outside come between a layer's own, it takes several steps, so that reads follow writes.
        for other in map(self._seal_of, entering):
            if other is not None and other in self._open:
                self._close(other)
        reads = [key for name in entering for key in (self._keys.get(name, ()) if seal else self._read(name))]
        writes = [key for name in self.wanted(index) for key in self._write(name, values.get(name))]
        if seal is None:
            self._tape.steps.append(Step(operation(), node.layer, tuple(reads), tuple(writes)))
            return
        crossing = self._open.setdefault(seal, _Crossing(self._paused.pop(seal, [])))
        crossing.reads += reads
        crossing.writes += writes
        if index == seal.nodes[-1]:
            self._close(seal)

    def shown(self, name: str) -> Any:
        """A value that the node in hand has read, as its argument."""
        keys = self._keys.get(name) or self._read(name)
        if len(keys) != 1:
            return f"{len(keys)} tensors"
        return as_argument(self._tape.values[keys[0]]) if keys[0] in self._tape.values else "tensor"

    def _seal_of(self, name: str) -> Seal | None:
        return self._seals.get(self._makers.get(name, -1))

    def _close(self, seal: Seal) -> None:
        crossing = self._open.pop(seal)
        reads = tuple(dict.fromkeys(crossing.reads))
        self._paused[seal] = [*reads, *crossing.writes]
        self._tape.steps.append(Step(seal.operation, seal.layer, reads, tuple(crossing.writes), sealed=True))

    def _read(self, name: str) -> tuple[int, ...]:
        if name in self._keys:
            return self._keys[name]
        if self._constant_keys.get(name) not in self._tape.values:
            values = self._constant(name)
            if values is None:
                return ()
            self._constant_keys[name] = self._tape.add(values)
        return (self._constant_keys[name],)

    def _write(self, name: str, value: Any) -> tuple[int, ...]:
        is_list = isinstance(value, np.ndarray) and value.dtype == object
        arrays = (leaf for _, leaf in leaves(value.tolist() if is_list else value) if isinstance(leaf, np.ndarray))
        self._keys[name] = tuple(map(self._tape.add, arrays))
        return self._keys[name]


def as_argument(values: Array) -> Any:
    """Pads and axes are listed, and a number has the digits that its author typed."""
    if values.dtype.kind in "iub" and values.ndim == 1 and values.size <= _MOST_LISTED:
        return values.tolist()
    if is_float(values.dtype) and values.size == 1:
        return described(float(str(values.flat[0])))
    return described(values)
