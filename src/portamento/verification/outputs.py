"""Decide which of the port's outputs stands for which of the reference's: by name, else by position."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence

from portamento.tensors import Tensor
from portamento.tensors.dtypes import is_float
from portamento.tensors.size import Size
from portamento.verification.pairing import Pair, agree
from portamento.verification.recording import OUTPUT, outputs_of
from portamento.verification.runs import Run

ABSENT = ""
"""In a pair, in place of an output that the port should have and lacks."""

# Outputs that a caller can tell apart may come in any order. Among those that are alike, position decides.
_LIKENESSES: tuple[Callable[[Tensor], Hashable], ...] = (
    lambda tensor: (tensor.shape, is_float(tensor.dtype)),
    lambda tensor: (tensor.size, is_float(tensor.dtype)),
    lambda tensor: tensor.size,
)


def _is_named(output: str) -> bool:
    return not output.removeprefix(OUTPUT)[:1].isdigit()


class _Outputs:
    def __init__(self, reference: Run, port: Run, optional: Collection[str], left_out: Collection[str]) -> None:
        self._reference, self._port = reference, port
        self._optional, self._left_out = optional, left_out
        self.pairs: dict[str, Pair] = {}

    def free(self) -> tuple[list[str], list[str]]:
        taken = {pair.port for pair in self.pairs.values()}
        return (
            [name for name in outputs_of(self._reference.values) if name not in self.pairs],
            [name for name in outputs_of(self._port.values) if name not in taken],
        )

    def _add(self, reference: Sequence[str], port: Sequence[str], by: str) -> None:
        for name, other in zip(reference, port, strict=False):
            self.pairs[name] = Pair(name, other, "name" if name == other else by, True)

    def _agree(self, reference: str, port: str) -> bool:
        wanted, found = self._reference.values[reference], self._port.values[port]
        noise = self._reference.noise.get(reference, Size())
        return wanted.size == found.size and agree(wanted.read(), found.read(), noise)

    def _required(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name not in self._optional and name not in self._left_out]

    def by_name(self) -> None:
        reference, port = self.free()
        shared = [name for name in reference if name in port and _is_named(name)]
        self._add(shared, shared, "name")

    def in_step(self) -> None:
        """Position alone, where it plainly holds. Shapes could mislead if the port has another layout."""
        reference, port = self.free()
        if len(reference) == len(port) and all(map(self._agree, reference, port)):
            self._add(reference, port, "order")

    def among_alike(self, likeness: Callable[[Tensor], Hashable]) -> None:
        groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, (names, run) in enumerate(zip(self.free(), (self._reference, self._port), strict=True)):
            for name in names:
                groups[likeness(run.values[name])][side].append(name)
        for reference, port in groups.values():
            if len(reference) == len(port):
                self._add(reference, port, "order")
                continue
            # One side has more. Values show which, so long as the order is kept.
            later = port
            for name in reference:
                if (other := next((one for one in later if self._agree(name, one)), None)) is not None:
                    self._add([name], [other], "value")
                    later = later[later.index(other) + 1 :]
            still_free = self.free()
            reference = self._required([name for name in reference if name in still_free[0]])
            self._add(reference, [name for name in port if name in still_free[1]], "order")

    def the_rest(self) -> None:
        """These have another shape in the port, or are not there at all."""
        reference, port = self.free()
        required = self._required(reference)
        self._add(required, port, "order")
        self._add(required[len(port) :], [ABSENT] * len(required), "order")


def pair_outputs(
    reference: Run, port: Run, known: Sequence[Pair], optional: Collection[str], left_out: Collection[str]
) -> list[Pair]:
    """One pair for each of the reference's outputs, except for those `left_out`, and `optional` ones that are absent.

    `known` pairs stand: the user's, and those of earlier cases.
    """
    outputs = _Outputs(reference, port, optional, left_out)
    outputs.pairs = {pair.reference: pair for pair in known if pair.reference in reference.values}
    outputs.by_name()
    outputs.in_step()
    for likeness in _LIKENESSES:
        outputs.among_alike(likeness)
    outputs.the_rest()
    kept = (name for name in outputs_of(reference.values) if name in outputs.pairs and name not in left_out)
    return [outputs.pairs[name] for name in kept]


class Lists:
    """A port may return more than the reference, but not in a list that grows with the input, as segments do."""

    def __init__(self) -> None:
        self._lengths: dict[str, set[int]] = defaultdict(set)

    def too_long(self, reference: Run, port: Run) -> Iterator[tuple[str, str]]:
        """For each such list, the reference's last item and what is wrong."""
        found = _lists(port)
        for name, items in _lists(reference).items():
            self._lengths[name].add(len(items))
            if len(self._lengths[name]) > 1 and len(found.get(name, ())) > len(items):
                yield items[-1], f"the port's list has {len(found[name])} items, and the reference's {len(items)}"


def _lists(run: Run) -> dict[str, list[str]]:
    """The outputs whose names end in a number, by what comes before it."""
    lists = defaultdict(list)
    for name in outputs_of(run.values):
        if numbered := re.fullmatch(r"(.*[./])\d+", name):
            lists[numbered[1]].append(name)
    return lists
