"""Both models loaded and made level, and their networks compared with the rounding taken out."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial

from portamento import progress
from portamento.errors import some
from portamento.model import Artifact, Case, LoadedModel, Runner
from portamento.model.residency import make_room
from portamento.tensors import Tensors
from portamento.tensors.dtypes import FLOAT32
from portamento.verification.excerpts import misled_by_the_excerpt
from portamento.verification.layers import Comparison
from portamento.verification.levelling import level, with_channels
from portamento.verification.probe import Probe
from portamento.verification.probe.trying import LOUD
from portamento.verification.rows import LeftoverRounding
from portamento.verification.runs import Replay
from portamento.verification.spool import Spool
from portamento.verification.streaming import Stream, suggesting_state
from portamento.verification.unrounding import MeasuredBy, Unrounded, as_stored, as_traced, restored, unbounded
from portamento.verification.weights import Accounted, check_account

REFERENCE, PORT = 0, 1
MAIN = ""
"""In place of a part's name: the network that a model's inputs go into."""


def network(model: LoadedModel, part: str) -> Runner:
    return model.runner if part == MAIN else model.parts[part].runner


def loaded_bytes(artifact: Artifact) -> int:
    """What its weights will take in float32. Nothing for a live model, which is in memory already."""
    return FLOAT32.itemsize * sum(tensor.size for tensor in artifact.weights().values()) if artifact.files else 0


def _load(artifact: Artifact, device: str | None) -> LoadedModel:
    make_room(loaded_bytes(artifact))
    return artifact.load(device)


@dataclass(frozen=True)
class UnroundedRun:
    """One comparison of the two, each with some of its rounding taken out."""

    reference: Unrounded
    port: Unrounded
    accounted: Accounted | None
    networks: Mapping[str, Comparison] = field(default_factory=dict)
    """The main one first. They end at the first that fails."""
    still_rounded: str = ""
    """Why rounding was left in, if it was. Layers were then held only to what it does to them."""

    @property
    def main(self) -> Comparison:
        return self.networks[MAIN]

    @property
    def wrong(self) -> Comparison | None:
        return next((comparison for comparison in self.networks.values() if comparison.failure), None)

    @property
    def unbounded(self) -> bool:
        """Nothing is known of that rounding, so layers could not be held to anything."""
        return unbounded in self.main.leftovers


class Models:
    def __init__(
        self, reference: Artifact, port: Artifact, probe: Probe, evaluate: bool, rounded_from: Tensors | None = None
    ) -> None:
        """Loads both. Raises MissingExtra, before anything is run, if a framework is missing."""
        self._probe = probe
        self._rounded_from = rounded_from
        self._loaded: dict[tuple[int, int], tuple[Artifact, LoadedModel]] = {}
        with progress.task("Loading both models"):
            self._reference, self._port = as_stored(reference), port
            self.port_rounding = port.rounding()
            loaded = _load(self._reference.artifact, probe.devices[REFERENCE]), _load(port, probe.devices[PORT])
        self.adjustments = list(level(*loaded, evaluate))
        self._stream = self._lined_up(*loaded) if probe.state else None
        self.reference = self._levelled(REFERENCE, loaded[REFERENCE])
        with self._hinting(loaded[PORT]):
            self.cases = self._main_cases(self._levelled(PORT, loaded[PORT]))
        if not self._stream:
            self.adjustments[PORT] = with_channels(self.adjustments[PORT], *loaded, self.cases[0].inputs)
        self.port = self._levelled(PORT, loaded[PORT])
        """As its users will run it."""
        self._loaded[REFERENCE, id(self._reference.artifact)] = self._reference.artifact, self.reference
        self._loaded[PORT, id(port)] = port, self.port
        self.parts = [
            name
            for name, part in self.port.parts.items()
            if name in self.reference.parts and (part.separate or self.reference.parts[name].separate)
        ]

    def _lined_up(self, reference: LoadedModel, port: LoadedModel) -> Stream:
        reference, port = self.adjustments[REFERENCE](reference), self.adjustments[PORT](port)
        stream = Stream(reference, port, self._probe)
        if self.port_rounding:
            whole = stream.whole_reference(reference.runner)
            weights = whole.weights() or self._reference.artifact.weights()
            exact = restored(self._port, self.port_rounding, whole, weights, stream.sample(), {}).artifact
            port = self.adjustments[PORT](_load(exact, self._probe.devices[PORT]))
        stream.align(reference.runner, port.runner)
        return stream

    def _levelled(self, side: int, model: LoadedModel) -> LoadedModel:
        model = self.adjustments[side](model)
        if self._stream is None:
            return model
        return self._stream.port(model) if side == PORT else self._stream.reference(model)

    def as_port(self, model: LoadedModel) -> LoadedModel:
        """Another model of the port's inputs and outputs, made level as that is."""
        return self._levelled(PORT, model)

    def _hinting(self, port: LoadedModel) -> AbstractContextManager[None]:
        return nullcontext() if self._stream or port.front_end else suggesting_state(port.runner)

    def _main_cases(self, port: LoadedModel, whole: bool = False) -> list[Case]:
        if self._stream:
            return self._stream.cases(self.reference.runner, self._probe.vary, whole)
        return self._probe.cases(self.reference, port, whole)

    def load(self, side: int, artifact: Artifact) -> LoadedModel:
        """A copy of the reference or of the port, made level as that one is."""
        if (side, id(artifact)) not in self._loaded:
            loaded = self._levelled(side, _load(artifact, self._probe.devices[side]))
            self._loaded[side, id(artifact)] = artifact, loaded
        return self._loaded[side, id(artifact)][1]

    def compare(self, accounted: Accounted | None, pairs: Mapping[str, str | None], spool: Spool) -> UnroundedRun:
        """Strictly first. Only a failure that leftover rounding may explain is looked at again."""
        run = partial(self._run, pairs=pairs, spool=spool)
        with self._hinting(self.port):
            found = run(self._with_port_restored(self._reference, accounted))
        lossy_reference = self._reference.artifact is not self._reference.original
        if lossy_reference and (found.wrong or (accounted and accounted.outcome.fault)):
            # The port may be the more exact of the two.
            reference = self._reference_restored()
            found = run(self._with_port_restored(reference, check_account(reference.artifact, self._port)))
        if found.wrong and (lost := [*found.port.lost, *found.reference.lost]):
            # A weight that is known to be wrong is lost for that reason, and its layer is the place to show.
            known_wrong = found.accounted and found.accounted.outcome.fault
            if found.accounted and not found.reference.lost and found.accounted.wrong.issuperset(lost):
                return found
            loose = run(replace(found, still_rounded=f"no original was found for {some(lost, 3)}"), dither=True)
            return found if known_wrong and not loose.wrong else loose
        return found

    def _with_port_restored(self, reference: Unrounded, accounted: Accounted | None) -> UnroundedRun:
        runner = self.load(REFERENCE, reference.artifact).runner
        weights = runner.weights() or reference.artifact.weights() if self.port_rounding else {}
        wanted = accounted.wanted if accounted else {}
        inputs = self.cases[0].inputs
        port = restored(self._port, self.port_rounding, runner, weights, inputs, wanted, tables=self._rounded_from)
        return UnroundedRun(reference, port, accounted, still_rounded=port.obstacle or reference.obstacle)

    def _reference_restored(self) -> Unrounded:
        port, original = as_stored(self._port).artifact, self._reference.original
        runner = self.load(PORT, port).runner
        accounted = check_account(port, original)
        wanted: Tensors = accounted.wanted if accounted else {}
        weights = runner.weights() or port.weights()
        rounding = self._reference.rounding
        # On one grid, neighbouring values would meet at the edge between them, and pass for one.
        one_grid = bool(rounding and self.port_rounding and rounding.scheme == self.port_rounding.scheme)
        return restored(original, rounding, runner, weights, self.cases[0].inputs, wanted, nearest=not one_grid)

    def _run(
        self, found: UnroundedRun, pairs: Mapping[str, str | None], spool: Spool, dither: bool = False
    ) -> UnroundedRun:
        sides = found.reference, found.port
        models = [self.load(side, one.artifact) for side, one in enumerate(sides)]
        dithers = [
            [self.load(side, copy) for copy in one.dithers()] if dither else [] for side, one in enumerate(sides)
        ]
        networks = {}
        for part in (MAIN, *self.parts):
            runners = [network(model, part) for model in models]
            reference, port = (
                _leftover(one, runner, [network(copy, part) for copy in copies])
                for one, runner, copies in zip(sides, runners, dithers, strict=True)
            )
            only_ordinary = unbounded in (reference, port)
            cases = self._cases(part, self.cases, sides, only_ordinary)
            given_pairs = pairs if part == MAIN else {}
            begin = partial(Comparison, runners[REFERENCE], runners[PORT], spool, given_pairs, (reference, port))
            comparison = begin().run(cases)
            if misled_by_the_excerpt(comparison, cases):
                if "length" not in self._probe.vary:  # the other variations have the excerpt's length too
                    whole = self._main_cases(self.port, whole=True)
                    cases = self._cases(part, whole, sides, only_ordinary)
                comparison = begin().run([case for case in cases if not case.excerpt])
            networks[part] = comparison
            if comparison.failure:
                break
            if part != MAIN and runners == [model.runner for model in models]:
                networks[MAIN].further.append(comparison)
        return replace(found, networks=networks)

    def _cases(
        self, part: str, main: list[Case], sides: tuple[Unrounded, Unrounded], only_ordinary: bool
    ) -> list[Case]:
        whole_clips: Callable[[], list[Case]] = cache(partial(self._probe.cases, self.reference))
        cases = main if part == MAIN else self.reference.parts[part].cases(whole_clips)
        if only_ordinary:
            return [case for case in cases if not case.extreme]
        # Fixed ranges clip what is beyond them, on purpose.
        calibrated = any(one.rounding and one.rounding.calibrated for one in sides)
        return [case for case in cases if not (calibrated and case.name == LOUD)]


def _leftover(model: Unrounded, runner: Runner, dithers: list[Runner]) -> LeftoverRounding | None:
    if model.obstacle:
        measured = isinstance(runner, Replay) and any(run.rounding for run in runner.runs)
        return as_traced if measured else unbounded
    return MeasuredBy(dithers) if dithers else None
