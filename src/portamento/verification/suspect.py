"""The first wrong layer, told apart from its victims, and the experiments that causes may run on it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from portamento.model import PLAIN, Arrays, Overrides, Runner
from portamento.tensors import Array
from portamento.tensors.size import Size, gap, masked, numeric, size_of
from portamento.verification.judging import rounding_noise
from portamento.verification.layers import Comparison, Failure
from portamento.verification.layout import aligned, best_layout
from portamento.verification.pairing import Pair, kind_of
from portamento.verification.recording import tapped
from portamento.verification.tolerance import Tolerance, unmasked

_RECENT = 6
_GONE = 0.02  # a formula's own rounding is allowed for, so long as it leaves no more than this share of the error
_FORMULA_NOISE = 1e-5


@dataclass(frozen=True)
class Finding:
    cause: str
    fix: str
    evidence: str
    at: Pair | None = None
    """The layer at fault, if it is an earlier one than the suspect."""


@dataclass(frozen=True)
class View:
    """One value, as each side has it. `port` is in the reference's layout, if its shape allows."""

    what: str
    reference: Array
    port: Array
    tolerance: Tolerance

    @cached_property
    def error(self) -> Size:
        return gap(self.reference, self.port) if self.reference.shape == self.port.shape else self.tolerance.scale

    def agree(self, a: Array, b: Array) -> bool:
        """Whether a correction that leaves these two has removed the error."""
        if a.shape != b.shape or not a.size:
            return False
        left = gap(a, b)
        small = self.tolerance.allows(left) or left.rms < _FORMULA_NOISE * size_of(b).rms
        return left.finite and small and left.rms < (0.5 if self.tolerance.allows(left) else _GONE) * self.error.rms


def _view_of(what: str, reference: Array, port: Array, noise: Size) -> View:
    found = aligned(port, reference)
    reference, port = unmasked(reference, port if found is None else found)
    return View(what, numeric(reference), numeric(port), Tolerance.of(reference, noise))


def _entrance(name: str) -> str:
    return f"{name}<"


class Suspect:
    def __init__(self, comparison: Comparison, failure: Failure) -> None:
        self.reference, self.port, self.failure = comparison.reference, comparison.port, failure
        self.inputs, self.row = failure.reference.case.inputs, failure.first
        self._pairs = {pair.reference: pair for pair in comparison.pairs}
        self.victim = self._pairs[self.row.name]
        """The first layer whose output is wrong. Every correction is judged there."""
        self.culprit = self.victim
        self.at_entrance = False
        """The error was made by code that is in no layer, just before the victim."""
        self.evidence: list[str] = []
        self.mended_by: Overrides | None = None
        self.views = [self._view(self.victim)]
        self._masked = masked(failure.reference.values[self.victim.reference].read())
        """Where the victim holds a mask's values, which the views have zeros for."""
        self._isolate()

    def _view(self, pair: Pair) -> View:
        reference, port = (
            self.failure.reference.values[pair.reference].read(),
            self.failure.port.values[pair.port].read(),
        )
        return _view_of("output", reference, port, self._noise(pair))

    def _noise(self, pair: Pair) -> Size:
        noise = self.failure.reference.noise.get(pair.reference, Size())
        return noise | rounding_noise(pair, self.failure.reference, self.failure.port)

    def _isolate(self) -> None:
        """Give the victim the reference's input. If that mends it, the error was made before it."""
        name = self.victim.reference.partition("#")[0]
        around = [pair for other, pair in self._pairs.items() if name.startswith(other + ".")]
        around.sort(key=lambda pair: -len(pair.reference))
        sides = []
        for runner, names in (
            (self.reference, [pair.reference for pair in (self.victim, *around)]),
            (self.port, [pair.port for pair in (self.victim, *around)]),
        ):
            overrides = Overrides(watch=frozenset(names), until=names[0])
            found = tapped(runner, self.inputs, set(map(_entrance, names)), overrides)
            sides.append([found.get(_entrance(layer)) for layer in names])
        (reference, *reference_outer), (port, *port_outer) = sides
        self.entered = None if reference is None else numeric(reference)
        """What the reference's layer was given."""
        if reference is None or port is None:
            return
        layout = best_layout(port, reference)
        fed = layout.undo(reference, port.shape) if layout else reference
        # A dropout that is off does nothing, so whatever the port does in its place is the parent's own code.
        idle = kind_of(self.reference.layer(name).kind) == "identity" and self.victim.by == "order"
        if idle and around:
            self.culprit, self.at_entrance = around[0], True
            return
        if not self.mends(Overrides(feed={self.victim.port: fed})):
            self.evidence.append("Fed the reference's input it is still wrong, so the error is its own.")
            return
        self.evidence.append(f"{self.victim.reference} is right when fed the reference's input: it inherits the error.")
        if maker := self._maker(port):
            self.culprit = maker
            self.views.insert(0, self._view(maker))
            return
        self.at_entrance = True
        self.views.insert(0, self._loose_view(reference, port))
        for pair, a, b in zip(around, reference_outer, port_outer, strict=True):
            if a is None or b is None or (view := self._loose_view(a, b)).tolerance.allows(view.error):
                self.culprit = pair
                self.evidence.append(f"The error is made by the code of {pair.reference} itself, between its layers.")
                return
        self.evidence.append("The error is made just before it, by code that is in no layer.")

    def _loose_view(self, reference: Array, port: Array) -> View:
        """An input has no measured noise, so it borrows the victim's, in proportion."""
        measured = self.views[-1].tolerance
        noise = size_of(reference) * (measured.noise.rms / measured.scale.rms if measured.scale.rms else 0.0)
        return _view_of("input", reference, port, noise)

    def _maker(self, entered: Array) -> Pair | None:
        """The layer whose output this is: its own error was too small to fail, until the victim magnified it."""
        for pair in reversed(self.earlier[:_RECENT]):
            output = self.failure.port.values[pair.port]
            if output.shape == entered.shape and np.array_equal(output.read(), entered):
                return pair
        return None

    @cached_property
    def earlier(self) -> list[Pair]:
        """The pairs that were compared before the victim, latest first."""
        rows = self.failure.rows
        return [self._pairs[row.name] for row in rows[: rows.index(self.row)]][::-1]

    @property
    def kind(self) -> str:
        return kind_of(self.reference.layer(self.culprit.reference).kind)

    @property
    def own(self) -> bool:
        """The culprit is a layer that holds the fault, not the code around one."""
        return not self.at_entrance

    def recent(self) -> Iterator[tuple[str, Array]]:
        """The reference's values from just before the victim, one of which the faulty step must have read."""
        if self.entered is not None and self.own:
            yield "its input", self.entered
        values = self.failure.reference.values
        names = list(values)
        for name in names[: names.index(self.victim.reference)][::-1][:_RECENT]:
            yield name, numeric(values[name].read())
        yield from ((f"input {name}", numeric(array)) for name, array in self.inputs.items())

    def _matches(
        self, runner: Runner, name: str, wanted: Array, overrides: Overrides, inputs: Arrays | None, loose: bool
    ) -> bool:
        found = tapped(runner, inputs or self.inputs, {name}, replace(overrides, until=name)).get(name)
        found = None if found is None else aligned(found, wanted)
        if found is None:
            return False
        view = self.views[-1]
        if self._masked is not None and self._masked.shape == found.shape:
            found = np.where(self._masked, 0, found)
        left = gap(wanted, found)
        return view.tolerance.allows(left) or (
            loose and left.rms < _GONE * min(view.error.rms, view.tolerance.scale.rms)
        )

    def mends(self, overrides: Overrides = PLAIN, inputs: Arrays | None = None, loose: bool = False) -> bool:
        """Whether the port, so changed, gives the reference's value."""
        mended = self._matches(self.port, self.victim.port, self.views[-1].reference, overrides, inputs, loose)
        if mended and (overrides.weights or overrides.settings):
            self.mended_by = overrides
        return mended

    def reproduces(self, overrides: Overrides = PLAIN, inputs: Arrays | None = None, loose: bool = False) -> bool:
        """Whether the reference, so changed, gives the port's value: for a port that can't be changed."""
        return self._matches(self.reference, self.victim.reference, self.views[-1].port, overrides, inputs, loose)
