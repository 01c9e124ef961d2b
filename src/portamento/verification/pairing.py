"""Decide which of the port's layers stands for which of the reference's."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import filterfalse

import numpy as np

from portamento.errors import PortamentoError, suggest
from portamento.model import Runner
from portamento.tensors import Array, Tensors
from portamento.tensors.size import Size, gap, size_of
from portamento.verification.layout import aligned
from portamento.verification.noise import Noise
from portamento.verification.recording import OUTPUT, is_output
from portamento.verification.tolerance import Tolerance, signal_of, unmasked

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
    first: str = ""
    """If the port's layer is several of the reference's in one: the first of those."""

    @property
    def entrance(self) -> str:
        """The reference's layer that is given what the port's is."""
        return self.first or self.reference


def agree(reference: Array, port: Array, noise: Size) -> bool:
    """In any layout."""
    found = aligned(port, reference)
    if found is None:
        return False
    reference, found = unmasked(reference, found)
    return Tolerance.of(reference, noise).allows(gap(reference, found))


class _Pairing:
    def __init__(
        self, reference: Runner, reference_values: Tensors, noise: Noise, port: Runner, port_values: Tensors
    ) -> None:
        self.reference, self.port = reference, port
        self.reference_values, self.port_values = reference_values, port_values
        self.noise = noise
        self.pairs: dict[str, Pair] = {}
        self.taken: set[str] = set()
        self.barred: set[str] = set()
        self.equal = cache(self._equal)
        self.reference_size = cache(lambda name: size_of(signal_of(reference_values[name].read())))
        self.port_size = cache(lambda name: size_of(signal_of(port_values[name].read())))

    def add(self, reference: str, port: str, by: str, firm: bool) -> None:
        self.pairs[reference] = Pair(reference, port, by, firm)
        self.taken.add(port)

    def free(self) -> tuple[list[str], list[str]]:
        """The layers of each model that have no pair yet."""
        reference = [name for name in self.reference_values if name not in self.pairs and name not in self.barred]
        port = [name for name in self.port_values if name not in self.taken]
        return list(filterfalse(is_output, reference)), list(filterfalse(is_output, port))

    def distance(self, reference: str, port: str) -> float:
        """A bound that no layout can beat, from the two arrays' sizes alone."""
        if self.reference_values[reference].size != self.port_values[port].size:
            return math.inf
        a, b = self.reference_size(reference), self.port_size(port)
        if not (a.finite and b.finite):
            return 1.0
        return max(abs(a.rms - b.rms) / (max(a.rms, b.rms) or 1), abs(a.peak - b.peak) / (max(a.peak, b.peak) or 1))

    def _equal(self, reference: str, port: str) -> bool:
        if self.distance(reference, port) > 1e-2:
            return False
        return agree(
            self.reference_values[reference].read(), self.port_values[port].read(), self.noise.get(reference, Size())
        )

    def likeness(self, reference: str, port: str) -> float:
        a, b = self.reference.layer(reference), self.port.layer(port)
        same_kind = kind_of(a.kind) == kind_of(b.kind)
        same_word = reference.rpartition(".")[2] == port.rpartition(".")[2]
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

        for reference, port in given.items():
            if port is None and reference in self.reference.layers:
                self.barred.add(reference)
            elif port is None:
                self.barred.add(find(reference, self.reference_values, "reference"))
            else:
                self.add(
                    find(reference, self.reference_values, "reference"),
                    find(port, self.port_values, "port"),
                    "user",
                    True,
                )

    def by_role(self) -> bool:
        def role(runner: Runner, name: str) -> tuple[str | None, str]:
            return runner.layer(name).role, name.partition("#")[2]

        reference, port = self.free()
        roles = {role(self.port, name): name for name in port if self.port.layer(name).role}
        found = {name: roles[role(self.reference, name)] for name in reference if role(self.reference, name) in roles}
        for name, other in found.items():
            self.add(name, other, "name", True)
        return bool(found)

    def by_name(self) -> None:
        reference_numbers, port_numbers = _numbered(self.reference_values), _numbered(self.port_values)
        reference, port = self.free()
        for name in (name for name in reference if name in set(port)):
            # An index or a call count names the same layer only if both sides count the same things.
            if all(reference_numbers[parent] == port_numbers[parent] for parent, _ in _indices(name)):
                leaves = self.reference.layer(name).leaf and self.port.layer(name).leaf
                self.add(name, name, "name", leaves and self.reference_values[name].size == self.port_values[name].size)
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

        return any(accounted(n) and self.equal(n, name) for n in following(self.reference_values)) or any(
            accounted(n) and self.equal(name, n) for n in following(self.port_values)
        )

    def by_value(self) -> None:
        reference, port = self.free()
        by_size = defaultdict(list)
        for name in port:
            by_size[self.port_values[name].size].append(name)
        for name in reference:
            options = [
                n
                for n in by_size[self.reference_values[name].size]
                if n not in self.taken and self.distance(name, n) < 1e-2
            ]
            options.sort(key=lambda other: -self.likeness(name, other))
            if (other := next((n for n in options if self.equal(name, n)), None)) is not None:
                self.add(name, other, "value", False)

    def by_order(self) -> None:
        """The best alignment of what is left that keeps both orders, held in place by the pairs so far."""
        reference, port = (
            [name for name in side if not name.startswith(OUTPUT)] for side in (self.reference_values, self.port_values)
        )
        if not all(self.free()) or len(reference) * len(port) > _MOST_ALIGNED:
            return
        gain = np.array([[self._gain(name, other) for other in port] for name in reference])
        best = np.zeros((len(reference) + 1, len(port) + 1))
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
                if reference[row] not in self.pairs:
                    self.add(reference[row], port[column], "order", False)

    def _gain(self, reference: str, port: str) -> float:
        if reference in self.pairs or port in self.taken or reference in self.barred:
            return 20.0 * (reference in self.pairs and self.pairs[reference].port == port)
        a, b = self.reference.layer(reference), self.port.layer(port)
        same_kind, distance = kind_of(a.kind) == kind_of(b.kind), self.distance(reference, port)
        if math.isinf(distance):
            # A few frames more or fewer may be the fault itself. A third of the channels is another layer.
            share = self.reference_values[reference].size / max(self.port_values[port].size, 1)
            return 1.0 * (same_kind and a.leaf and b.leaf and 0.7 < share < 1.4)
        if not (same_kind or not (a.leaf or b.leaf) or distance < 1e-2):
            return 0.0
        return 1 + self.likeness(reference, port) + 3 * (distance < 1e-2) - distance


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
    reference_values: Tensors,
    noise: Noise,
    port: Runner,
    port_values: Tensors,
    given: Mapping[str, str | None],
) -> list[Pair]:
    """In the reference's order. `given` are the user's pairs, of outputs too; None there keeps a layer unpaired."""
    pairing = _Pairing(reference, reference_values, noise, port, port_values)
    pairing.by_user(given)
    if not pairing.by_role():
        pairing.by_name()
        pairing.by_value()
        pairing.by_order()
    return [pairing.pairs[name] for name in reference_values if name in pairing.pairs]
