"""The first wrong layer, told apart from its victims, and the experiments that causes may run on it."""

import copy
import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

import numpy as np

from portamento.model import PLAIN, Arrays, CannotRun, Case, Overrides, Runner
from portamento.tensors import Array
from portamento.tensors.dtypes import as_real
from portamento.tensors.size import Size, gap, masked, numeric, size_of
from portamento.verification.finding import Finding
from portamento.verification.judging import rounding_noise
from portamento.verification.layers import Comparison, Failure
from portamento.verification.layout import aligned, best_layout
from portamento.verification.operations.parting import Parting, Wrong, find_parting
from portamento.verification.pairing import Pair, kind_of
from portamento.verification.recording import is_output, is_within, record, tapped
from portamento.verification.runs import Run, refusal
from portamento.verification.tolerance import MULTIPLE, SUSPICIOUS, signal_of
from portamento.verification.view import GONE, View

__all__ = ["Finding", "Suspect", "View"]

_RECENT = 6
_SLACK, _SLACK_AT_EXTREMES = 1e-4, 1e-2
_EQUAL_AT_LEAST, _EQUAL_AT_MOST = 1e-6, 1e-4
_ABOVE_THE_NOISE = 3


def _entrance(name: str) -> str:
    return f"{name}<"


@dataclass(frozen=True)
class Experiment:
    """A change to one side that made the two agree."""

    on_port: bool
    overrides: Overrides
    loose: bool


class Suspect:
    def __init__(self, comparison: Comparison, failure: Failure, unsealed: Collection[str] = ()) -> None:
        """`unsealed` are layers of the reference whose operations are to be looked at even if they agree."""
        self._spool, self._unsealed = comparison.spool, unsealed
        self.reference, self.port, self.failure = comparison.reference, comparison.port, failure
        self.inputs, self.row = failure.reference.case.inputs, failure.first
        self._pairs = {pair.reference: pair for pair in comparison.pairs}
        self.victim = self._pairs[self.row.name]
        """The first layer whose output is wrong. Every correction is judged there."""
        self.culprit = self.victim
        earlier = takewhile(lambda name: name != failure.rows[0].name, self._pairs)
        sectioned = failure.reference.layers is not None
        self._before_the_section = [
            comparison.worst[name] for name in earlier if sectioned and name in comparison.worst
        ]
        """A large case is compared a few layers at a time, so its rows lack these."""
        self._folded = comparison.healing.folded - {self.victim}
        self.at_entrance = False
        """The error was made by code that is in no layer, just before the victim."""
        self.right_when_fed = False
        self.given_a_wrong_input = False
        self.evidence: list[str] = []
        self.last_success: Experiment | None = None
        """Of `mends` or `reproduces`, at the victim and on the case's own inputs."""
        self.mend_shown_elsewhere: Overrides | None = None
        """A correction that was judged at another layer, so it can't be checked again at the victim."""
        self._slack = 0.0
        self.views = [self._view(self.victim)]
        self._isolate()

    @property
    def pairs(self) -> list[Pair]:
        return list(self._pairs.values())

    @cached_property
    def _masked(self) -> Array | None:
        """Where the victim holds a mask's values, which the views have zeros for."""
        return masked(self.failure.reference.values[self.victim.reference].read())

    def _view(self, pair: Pair) -> View:
        reference, port = (
            self.failure.reference.values[pair.reference].read(),
            self.failure.port.values[pair.port].read(),
        )
        return View.of("output", reference, port, self._noise(pair), self._slack)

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
            (self.reference, [pair.entrance for pair in (self.victim, *around)]),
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
        given = self._loose_view(reference, port)
        self.given_a_wrong_input = given.wrong
        # A dropout that is off does nothing, so whatever the port does in its place is the parent's own code.
        idle = kind_of(self.reference.layer(name).kind) == "identity" and self.victim.by == "order"
        if idle and around:
            self.culprit, self.at_entrance = around[0], True
            return
        if not self.mends(Overrides(feed={self.victim.port: fed})):
            self.evidence.append("Fed the reference's input it is still wrong, so the error is its own.")
            return
        self.right_when_fed = True
        self.evidence.append(f"{self.victim.reference} is right when fed the reference's input: it inherits the error.")
        if maker := self._maker(reference, port):
            self.culprit = maker
            self.views.insert(0, self._view(maker))
            return
        self.at_entrance = True
        self.views.insert(0, given)
        for pair, a, b in zip(around, reference_outer, port_outer, strict=True):
            if a is None or b is None or (view := self._loose_view(a, b)).tolerance.allows(view.error):
                self.culprit = pair
                self.evidence.append(f"The error is made by the code of {pair.reference} itself, between its layers.")
                return
        self.evidence.append("The error is made just before it, by code that is in no layer.")

    def _loose_view(self, reference: Array, port: Array) -> View:
        """An input has no measured noise, so it borrows the victim's, in proportion."""
        noise = size_of(reference) * self.views[-1].relative_noise
        return View.of("input", reference, port, noise, self._slack)

    def _maker(self, reference: Array, port: Array) -> Pair | None:
        """The layer whose output these are: its own error was too small to fail, until the victim magnified it."""
        for pair in reversed(self.earlier[:_RECENT]):
            outputs = self.failure.reference.values[pair.reference], self.failure.port.values[pair.port]
            if outputs[1].shape == port.shape and np.array_equal(outputs[1].read(), port):
                made = aligned(outputs[0].read(), reference)
                return pair if made is not None and np.array_equal(made, reference) else None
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

    def like(self, found: Array, wanted: Array) -> Array | None:
        """One of the victim's outputs, as the views hold it."""
        laid_out = aligned(as_real(found), wanted)
        if laid_out is not None and self._masked is not None and self._masked.shape == laid_out.shape:
            return np.where(self._masked, 0, laid_out)
        return laid_out

    def _matches(self, on_port: bool, overrides: Overrides, inputs: Arrays | None, loose: bool) -> bool:
        view = self.views[-1]
        runner, name = (self.port, self.victim.port) if on_port else (self.reference, self.victim.reference)
        wanted = view.reference if on_port else view.port
        found = tapped(runner, inputs or self.inputs, {name}, replace(overrides, until=name)).get(name)
        found = None if found is None else self.like(found, wanted)
        if found is None:
            return False
        left = gap(wanted, found)
        nearly = left.rms < GONE * min(view.error.rms, view.tolerance.scale.rms)
        matches = view.allows(left) or (nearly and bool(loose or view.slack))
        if matches and inputs is None and not overrides.feed:
            self.last_success = Experiment(on_port, overrides, loose)
        return matches

    def mends(self, overrides: Overrides = PLAIN, inputs: Arrays | None = None, loose: bool = False) -> bool:
        """Whether the port, so changed, gives the reference's value."""
        return self._matches(True, overrides, inputs, loose)

    def reproduces(self, overrides: Overrides = PLAIN, inputs: Arrays | None = None, loose: bool = False) -> bool:
        """Whether the reference, so changed, gives the port's value: for a port that can't be changed."""
        return self._matches(False, overrides, inputs, loose)

    @property
    def _equal_within(self) -> float:
        """Of their size, for two operations' results: well above the victim's noise, and well below its error."""
        view = self.views[-1]
        error = min(view.tolerance.relative(view.error), 1.0)
        midway = math.sqrt(view.relative_noise * error)
        highest = max(_EQUAL_AT_MOST, MULTIPLE * view.relative_noise)
        lowest = max(_EQUAL_AT_LEAST, _ABOVE_THE_NOISE * view.relative_noise)
        return max(min(midway, highest), lowest)

    @cached_property
    def parting(self) -> Parting:
        """Both models' operations up to the victim, without those inside the layers that agree."""
        unsealed = {*self._unsealed, self.culprit.reference}
        rows = [
            row for row in (*self._before_the_section, *self.failure.rows) if row.passed and not is_output(row.name)
        ]
        rows = [row for row in rows if not any(is_within(layer, row.name) for layer in unsealed)]
        reference = Wrong(
            self.reference,
            self.victim.reference,
            self.failure.reference.values[self.victim.reference].read(),
            {row.name for row in rows},
            {pair.reference for pair in self._folded},
        )
        port = Wrong(
            self.port,
            self.victim.port,
            self.failure.port.values[self.victim.port].read(),
            {row.port_name for row in rows},
            {pair.port for pair in self._folded},
        )
        return find_parting(reference, port, self.failure.reference.case, self._equal_within)

    def with_parting(self, parting: Parting) -> "Suspect":
        other = copy.copy(self)
        vars(other)["parting"] = parting
        return other

    def on(self, case: Case) -> "Suspect | None":
        """The same layer on another case, where it may be right. None if the case can't show anything."""
        reference = self._run(self.reference, self.victim.reference, case)
        port = reference and self._run(self.port, self.victim.port, case)
        if not reference or not port or not size_of(signal_of(reference.values[self.row.name].read())).finite:
            return None
        other = copy.copy(self)
        for cached in ("parting", "_masked"):
            vars(other).pop(cached, None)
        other.inputs, other.failure = case.inputs, replace(self.failure, reference=reference, port=port)
        other._slack = max(_SLACK_AT_EXTREMES if case.extreme else _SLACK, SUSPICIOUS * self.views[-1].relative_noise)
        other.views = [other._view(self.victim)]
        entered = [
            tapped(runner, case.inputs, {_entrance(name)}, Overrides(watch=frozenset([name]), until=name))
            for runner, name in ((self.reference, self.victim.entrance), (self.port, self.victim.port))
            if self.entered is not None and (runner is self.reference or self.views[0].what == "input")
        ]
        given = [values for found in entered for values in found.values()]
        other.entered = numeric(given[0]) if given else None
        if self.views[0].what == "input":
            if len(given) < 2:
                return None
            other.views.insert(0, other._loose_view(*given))
        elif len(self.views) > 1:
            other.views.insert(0, other._view(self.culprit))
        return other

    def _run(self, runner: Runner, until: str, case: Case) -> Run | None:
        run = Run(case)
        if not refusal(runner, case):
            with suppress(CannotRun):
                record(runner, case.inputs, self._spool, run.values, Overrides(until=until))
        return run if until in run.values else None

    def is_wrong_earlier(self) -> bool:
        """On another case: a layer that agreed on the first one doesn't here, so this one has a fault of its own."""
        reference, port = self.failure.reference.values, self.failure.port.values
        pairs = [pair for pair in self.earlier if pair != self.culprit and pair.reference in reference]
        views = (self._view(pair) for pair in pairs[:_RECENT] if pair.port in port)
        return any(view.wrong for view in views)
