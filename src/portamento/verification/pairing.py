"""Decide which of the port's layers stands for which of the reference's."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from portamento.errors import PortamentoError, suggest
from portamento.model import Runner
from portamento.verification.layout import aligned
from portamento.verification.noise import Noise
from portamento.verification.recording import OUTPUT, outputs_of
from portamento.tensors.size import Size, gap, size_of
from portamento.verification.tolerance import Tolerance
from portamento.tensors import Tensors
from portamento.tensors.dtypes import is_float

_KINDS = {
    "attention": r"attention|attn|mha",
    "batch norm": r"batchnorm",
    "norm": r"norm",
    "transposed conv": r"conv.*transpose",
    "conv": r"conv",
    "linear": r"linear|dense|gemm|matmul",
    "embedding": r"embed|gather",
    "recurrent": r"lstm|gru|rnn",
    "identity": r"dropout|identity",
    "activation": r"elu|silu|swish|mish|tanh|sigmoid|softplus|activation|^glu",
    "pool": r"pool",
}
_MOST_ALIGNED = 4_000_000  # cells of the table that pairs by order


def kind_of(class_name: str) -> str:
    """What a layer does, in words that every framework shares."""
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, class_name.lower())), class_name)


@dataclass(frozen=True)
class Pair:
    reference: str
    port: str
    by: str
    firm: bool
    """A difference here is a fault, whatever follows. Otherwise the two may just not be the same thing."""


class _Pairing:
    def __init__(self, reference: Runner, ours: Tensors, noise: Noise, port: Runner, theirs: Tensors) -> None:
        self.reference, self.port, self.ours, self.theirs, self.noise = reference, port, ours, theirs, noise
        self.pairs: dict[str, Pair] = {}
        self.taken: set[str] = set()
        self.barred: set[str] = set()
        self.equal = cache(self._equal)
        self.our_size = cache(lambda name: size_of(ours[name].read()))
        self.their_size = cache(lambda name: size_of(theirs[name].read()))

    def add(self, ours: str, theirs: str, by: str, firm: bool) -> None:
        self.pairs[ours] = Pair(ours, theirs, by, firm)
        self.taken.add(theirs)

    def free(self, outputs: bool = False) -> tuple[list[str], list[str]]:
        ours = [name for name in self.ours if name not in self.pairs and name not in self.barred]
        theirs = [name for name in self.theirs if name not in self.taken]
        return [n for n in ours if n.startswith(OUTPUT) == outputs], [
            n for n in theirs if n.startswith(OUTPUT) == outputs
        ]

    def distance(self, ours: str, theirs: str) -> float:
        """A bound that no layout can beat, from the two arrays' sizes alone."""
        if self.ours[ours].size != self.theirs[theirs].size:
            return math.inf
        a, b = self.our_size(ours), self.their_size(theirs)
        if not (a.finite and b.finite):
            return 1.0
        return max(abs(a.rms - b.rms) / (max(a.rms, b.rms) or 1), abs(a.peak - b.peak) / (max(a.peak, b.peak) or 1))

    def _equal(self, ours: str, theirs: str) -> bool:
        if self.distance(ours, theirs) > 1e-2:
            return False
        values = self.ours[ours].read()
        other = aligned(self.theirs[theirs].read(), values)
        return other is not None and Tolerance.of(values, self.noise.get(ours, Size())).allows(gap(values, other))

    def likeness(self, ours: str, theirs: str) -> float:
        a, b = self.reference.layer(ours), self.port.layer(theirs)
        same_kind = kind_of(a.kind) == kind_of(b.kind)
        same_word = ours.rpartition(".")[2] == theirs.rpartition(".")[2]
        return 2 * same_kind + (a.leaf == b.leaf) + 0.5 * same_word

    def by_user(self, given: Mapping[str, str | None]) -> None:
        def find(name: str, known: Tensors, side: str) -> str:
            if name not in known and OUTPUT + name not in known:
                raise PortamentoError(
                    f"the pairs name {name}, which is not a layer that the {side} ran",
                    suggest(name, known),
                    "Without pairs, the verdict lists the names on each side.",
                )
            return name if name in known else OUTPUT + name

        for ours, theirs in given.items():
            if theirs is None:
                self.barred.add(find(ours, self.ours, "reference"))
            else:
                self.add(find(ours, self.ours, "reference"), find(theirs, self.theirs, "port"), "user", True)

    def by_role(self) -> bool:
        def role(runner: Runner, name: str) -> tuple[str | None, str]:
            return runner.layer(name).role, name.partition("#")[2]

        ours, theirs = self.free()
        roles = {role(self.port, name): name for name in theirs if self.port.layer(name).role}
        found = {name: roles[role(self.reference, name)] for name in ours if role(self.reference, name) in roles}
        for name, other in found.items():
            self.add(name, other, "name", True)
        return bool(found)

    def by_name(self) -> None:
        our_numbers, their_numbers = _numbered(self.ours), _numbered(self.theirs)
        ours, theirs = self.free()
        for name in (name for name in ours if name in set(theirs)):
            # An index or a call count names the same layer only if both sides count the same things.
            if all(our_numbers[parent] == their_numbers[parent] for parent, _ in _indices(name)):
                leaves = self.reference.layer(name).leaf and self.port.layer(name).leaf
                self.add(name, name, "name", leaves and self.ours[name].size == self.theirs[name].size)
        for name in [name for name, pair in self.pairs.items() if pair.by == "name" and not self.equal(name, name)]:
            if self._fused(name):
                del self.pairs[name]
                self.taken.discard(name)

    def _fused(self, name: str) -> bool:
        """Whether on one side this layer also does what the next few do on the other."""

        def following(values: Tensors) -> list[str]:
            names = list(values)
            later = names[names.index(name) + 1 :][:3]
            return [n for n in later if not n.startswith(OUTPUT) and not name.startswith(n + ".")]

        def accounted(other: str) -> bool:
            return other not in self.pairs or self.equal(other, self.pairs[other].port)

        return any(accounted(n) and self.equal(n, name) for n in following(self.ours)) or any(
            accounted(n) and self.equal(name, n) for n in following(self.theirs)
        )

    def by_value(self, outputs: bool = False) -> None:
        ours, theirs = self.free(outputs)
        by_size = defaultdict(list)
        for name in theirs:
            by_size[self.theirs[name].size].append(name)
        for name in ours:
            options = [
                n for n in by_size[self.ours[name].size] if n not in self.taken and self.distance(name, n) < 1e-2
            ]
            options.sort(key=lambda other: -self.likeness(name, other))
            if (other := next((n for n in options if self.equal(name, n)), None)) is not None:
                self.add(name, other, "value", outputs)

    def by_order(self) -> None:
        """The best alignment of what is left that keeps both orders, held in place by the pairs so far."""
        ours, theirs = ([name for name in side if not name.startswith(OUTPUT)] for side in (self.ours, self.theirs))
        if not all(self.free()) or len(ours) * len(theirs) > _MOST_ALIGNED:
            return
        gain = np.array([[self._gain(name, other) for other in theirs] for name in ours])
        best = np.zeros((len(ours) + 1, len(theirs) + 1))
        for row, gains in enumerate(gain):
            best[row + 1, 1:] = np.maximum.accumulate(np.maximum(best[row, 1:], best[row, :-1] + gains))
        row, column = gain.shape
        while row and column:
            if best[row, column] == best[row, column - 1]:
                column -= 1
            elif best[row, column] == best[row - 1, column]:
                row -= 1
            else:
                row, column = row - 1, column - 1
                if ours[row] not in self.pairs:
                    self.add(ours[row], theirs[column], "order", False)

    def _gain(self, ours: str, theirs: str) -> float:
        if ours in self.pairs or theirs in self.taken or ours in self.barred:
            return 20.0 * (ours in self.pairs and self.pairs[ours].port == theirs)
        a, b = self.reference.layer(ours), self.port.layer(theirs)
        same_kind, distance = kind_of(a.kind) == kind_of(b.kind), self.distance(ours, theirs)
        if math.isinf(distance):
            # A few frames more or fewer may be the fault itself. A third of the channels is another layer.
            share = self.ours[ours].size / max(self.theirs[theirs].size, 1)
            return 1.0 * (same_kind and a.leaf and b.leaf and 0.7 < share < 1.4)
        if not (same_kind or not (a.leaf or b.leaf) or distance < 1e-2):
            return 0.0
        return 1 + self.likeness(ours, theirs) + 3 * (distance < 1e-2) - distance

    def outputs(self) -> None:
        ours, theirs = self.free(outputs=True)
        # Numbers are places in a tuple, and the port may return more or fewer things.
        named = [n for n in ours if n in theirs and (len(ours) == len(theirs) or not n[len(OUTPUT)].isdigit())]
        for name in named:
            self.add(name, name, "name", True)
        self.by_value(outputs=True)
        for same_size in (True, False):
            for name in self.free(outputs=True)[0]:
                for other in self.free(outputs=True)[1]:
                    a, b = self.ours[name], self.theirs[other]
                    if is_float(a.dtype) == is_float(b.dtype) and (a.size == b.size or not same_size):
                        self.add(name, other, "order", True)
                        break
        # Whatever else the port returns, it has to give the reference's main output.
        everything = outputs_of(self.ours)
        main = next((name for name in everything if self.ours[name].shape), everything[0])
        if main not in self.pairs and main not in self.barred:
            self.add(main, outputs_of(self.theirs)[0], "order", True)


def _indices(name: str) -> list[tuple[str, str]]:
    """Each number in a path, with what comes before it. A first call has the number ``."""
    path, _, call = name.partition("#")
    return [(path[: found.start()], found[0]) for found in re.finditer(r"(?<![^.])\d+(?![^.])", path)] + [
        (path + "#", call)
    ]


def _numbered(values: Tensors) -> dict[str, set[str]]:
    numbers = defaultdict(set)
    for name in values:
        for parent, number in _indices(name):
            numbers[parent].add(number)
    return numbers


def pair_layers(
    reference: Runner,
    ours: Tensors,
    noise: Noise,
    port: Runner,
    theirs: Tensors,
    given: Mapping[str, str | None],
) -> list[Pair]:
    """In the reference's order. `given` are the user's pairs; None there keeps a layer unpaired."""
    pairing = _Pairing(reference, ours, noise, port, theirs)
    pairing.by_user(given)
    if not pairing.by_role():
        pairing.by_name()
        pairing.by_value()
        pairing.by_order()
    pairing.outputs()
    return [pairing.pairs[name] for name in ours if name in pairing.pairs]
