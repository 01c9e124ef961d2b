"""Change one step of a model's recorded operations, and see whether it then gives what the other model does."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from portamento.model import CannotRun
from portamento.model.tape import Call, Edit, Edits, Step
from portamento.tensors import Array
from portamento.tensors.size import numeric, size_of
from portamento.verification.operations.branch import MOVES, CallSite, TapeBranch
from portamento.verification.suspect import Suspect

NOTHING = "nothing"
"""What a step becomes when it is taken out."""

_MOST_SITES = 48
_MOST_REPLAYS = 2000
_MOST_REPLAYED_BYTES = 2**33
_FITTING_STEPS = 8


@dataclass(frozen=True)
class Rewrite:
    cause: str
    was: str
    becomes: str
    """What the changed model does before and after, in words that can follow "use"."""
    step: int
    edits: Callable[["Experiment"], Edits]
    """It finds its steps anew, so that it can be tried on other inputs."""
    layer: str = ""
    """The layer that it takes out, if it does."""

    @property
    def change(self) -> str:
        return f"Without {self.was}" if self.becomes == NOTHING else f"With {self.becomes} in place of {self.was}"

    def fix(self, on_port: bool) -> str:
        if self.becomes == NOTHING:
            return f"Take out {self.was}." if on_port else f"Apply {self.was}, as the reference does."
        return f"Use {self.becomes}, not {self.was}." if on_port else f"Use {self.was}, not {self.becomes}."


class Experiment:
    """On the reference, which is to give the port's value; or on the port, which is to give the reference's."""

    def __init__(self, suspect: Suspect, on_port: bool) -> None:
        self.suspect, self.on_port = suspect, on_port
        self.runner = suspect.port if on_port else suspect.reference
        self.own, self.others = ("the port's", "the reference's") if on_port else ("the reference's", "the port's")
        self.victim = suspect.victim.port if on_port else suspect.victim.reference
        parting = suspect.parting
        branch, self.other = (parting.port, parting.reference) if on_port else (parting.reference, parting.port)
        if branch is None or branch.tape.replay is None:
            raise CannotRun("its operations can't be replayed")
        self.branch: TapeBranch = branch
        self._replay = branch.tape.replay
        view = suspect.views[-1]
        self._wanted = view.reference if on_port else view.port
        made = (branch.result(index) for index in branch.unequal)
        replayed_bytes = sum(values.nbytes for values in made if values is not None)
        self._replays_left = min(_MOST_REPLAYS, _MOST_REPLAYED_BYTES // (replayed_bytes or 1))

    @cached_property
    def doubted(self) -> list[int]:
        """One step of each site that may be at fault: the unequal ones, and those that only lay out their inputs."""
        branch = self.branch
        read = [key for index in branch.unequal for key in branch.steps[index].reads]
        moves = branch.upstream([*read, branch.end], lambda key: branch.made_by(key) in MOVES)
        by_site: dict[CallSite, int] = {}
        for index in sorted({*branch.unequal[: 8 * _MOST_SITES], *moves}):
            if not branch.steps[index].sealed:
                by_site.setdefault(branch.sites[index], index)
        return list(by_site.values())

    def steps(self, names: Collection[str] | None = None) -> Iterator[tuple[int, Step]]:
        chosen = [index for index in self.doubted if names is None or self.branch.name(index) in names]
        return ((index, self.branch.steps[index]) for index in chosen[:_MOST_SITES])

    def at(self, index: int, edit: Edit) -> Callable[["Experiment"], Edits]:
        """Wherever this step's site runs."""
        return self.at_each({index: edit})

    def at_each(self, edits: Mapping[int, Edit]) -> Callable[["Experiment"], Edits]:
        by_site = {self.branch.sites[index]: edit for index, edit in edits.items()}
        return lambda other: {index: by_site[site] for index, site in enumerate(other.branch.sites) if site in by_site}

    def changed(self, index: int, **arguments: Any) -> Callable[["Experiment"], Edits]:
        return self.at(index, lambda call: call(**arguments))

    def locate(self, key: int) -> Callable[["Experiment", int], Array]:
        """A way to find this value in another run: the latest from its site before a given step."""
        branch = self.branch
        given = next((name for name, other in branch.tape.inputs.items() if other == key), None)
        maker = branch.makers.get(key)

        def find(experiment: "Experiment", before: int) -> Array:
            found = experiment.branch.tape.inputs.get(given or "")
            if maker is not None:
                made = experiment.branch.at(branch.sites[maker])
                nearest = [index for index in made if index < before][-1:] or made
                found = experiment.branch.steps[nearest[0]].writes[branch.steps[maker].writes.index(key)]
            return experiment.branch.tape.values[found or 0]

        return find

    def using(self, index: int, key: int, edit: Callable[[Any, Array], Any]) -> Callable[["Experiment"], Edits]:
        """An edit that is handed another of the run's values too."""
        site, find = self.branch.sites[index], self.locate(key)

        def edits(other: "Experiment") -> Edits:
            def edit_at(at: int) -> Edit:
                return lambda call: edit(call, find(other, at))

            return {at: edit_at(at) for at in other.branch.at(site)}

        return edits

    def outcome(self, edits: Callable[["Experiment"], Edits]) -> Array | None:
        """The wrong value with these edits, laid out as the value that is wanted. None if they don't fit."""
        found = self.replayed(edits, [self.branch.end])
        return None if found is None else self.suspect.like(found[self.branch.end], self._wanted)

    def replayed(self, edits: Callable[["Experiment"], Edits], keys: Collection[int]) -> dict[int, Array] | None:
        if self._replays_left <= 0:
            return None
        self._replays_left -= 1
        try:
            return self._replay(edits(self), keys)
        except (CannotRun, LookupError):
            return None

    def succeeds(self, edits: Callable[["Experiment"], Edits]) -> bool:
        found = self.outcome(edits)
        return found is not None and self.suspect.views[-1].agree(found, self._wanted, rewritten=True)

    @cached_property
    def numbers(self) -> list[float]:
        """Those that the other model's unequal steps are given."""
        steps = [self.other.steps[index] for index in self.other.unequal] if self.other else []
        given = (value for step in steps for value in step.operation.arguments.values())
        flat = (one for value in given for one in (value if isinstance(value, list) else [value]))
        return list(dict.fromkeys(one for one in flat if type(one) in (int, float)))[:_MOST_SITES]

    def fit(
        self, edits_for: Callable[[float], Callable[["Experiment"], Edits]], starts: Iterable[float]
    ) -> float | None:
        """The number, of the sign of the best start, with which the edit succeeds."""

        def misses(number: float) -> Array | None:
            found = self.outcome(edits_for(number))
            return None if found is None else numeric(found).astype(np.float64) - self._wanted

        def how_far(number: float) -> float:
            left = misses(number)
            return math.inf if left is None else size_of(left).rms

        number = min(starts, key=how_far)
        for _ in range(_FITTING_STEPS):
            if self.succeeds(edits_for(number)):
                return next(one for one in _roundings(number) if one == number or self.succeeds(edits_for(one)))
            left, nearby = misses(number), misses(number * 1.01)
            if left is None or nearby is None or not np.any(left != nearby):
                return None
            # Gauss-Newton on the logarithm, since floors and bases are off by orders of magnitude.
            slope = (nearby - left) / math.log(1.01)
            stride = -float(np.vdot(slope, left) / np.vdot(slope, slope))
            if not math.isfinite(stride) or abs(stride) < 1e-8:
                return None
            number *= math.exp(min(max(stride, -3), 1.5))
        return None


def calling(function: str, call: Call) -> Any:
    return call(function)


def given_as(argument: str, call: Call, values: Array) -> Any:
    return call(**{argument: values})


def _roundings(number: float) -> list[float]:
    return [*(float(f"{number:.{digits}g}") for digits in (1, 2, 4)), number]
