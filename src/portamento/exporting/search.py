"""Try each route in turn, and keep the first whose file is the same model."""

import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from portamento import progress
from portamento.backends.export import BadOption, Exportable, Route, Written
from portamento.conversion.exported import Stop
from portamento.errors import MissingExtra, PortamentoError, raise_if_out_of_memory
from portamento.exporting.attempts import Attempt
from portamento.exporting.axes import Shapes
from portamento.exporting.branches import guard
from portamento.exporting.module import exportable_of
from portamento.exporting.naming import Names, names_for
from portamento.exporting.source import ExportSource
from portamento.exporting.streams import StepCall, over_a_stream
from portamento.model import Arrays, CannotRun, LoadOptions
from portamento.silence import silenced
from portamento.sources.artifacts import open_artifact
from portamento.targets.runtimes import Runtime
from portamento.verification.compare import Options, compare
from portamento.verification.probe import Probe
from portamento.verification.verdict import Verdict


@dataclass(frozen=True)
class Candidate:
    route: Route
    attempt: Attempt
    names: Names
    written: Written
    probe: Probe
    """What its verdict is on, but for the witnesses of branches."""
    verdict: Verdict | None
    """None with --no-verify."""


def clear(place: Path) -> None:
    if place.is_dir():
        shutil.rmtree(place)
    place.unlink(missing_ok=True)


def make_room(runtime: Runtime, place: Path) -> Path:
    """Where the graph goes, with nothing of an earlier candidate beside it."""
    clear(place)
    if runtime.file:
        place.mkdir()
    return runtime.graph_in(place)


def add_companions(source: ExportSource, place: Path) -> None:
    for name in (*source.texts, *source.copies):
        (place / name).parent.mkdir(parents=True, exist_ok=True)
    for name, text in source.texts.items():
        (place / name).write_text(text, encoding="utf-8")
    for name, path in source.copies.items():
        shutil.copyfile(path, place / name)


def verify_written(
    source: ExportSource, place: Path, probe: Probe, budget: float | None, exact: Path | None = None
) -> Verdict:
    """It is opened as a user's file would be. `exact` is the float32 export, if it was lowered from one."""
    port = open_artifact(place, LoadOptions(), probe)
    rounded_from = open_artifact(exact, LoadOptions(), probe).weights() if exact else {}
    verdict = compare(source.reference, port, probe, Options(budget=budget, rounded_from=rounded_from))
    verdict.assumptions += probe.assumptions
    verdict.notes += probe.notes
    return verdict


def _declines(place: Path, probe: Probe, inputs: Arrays) -> str:
    return open_artifact(place, LoadOptions(), probe).load().runner.declines(inputs)


@dataclass
class RouteSearch:
    source: ExportSource
    shapes: Shapes
    runtime: Runtime
    options: Mapping[str, Any]
    verify: bool
    step: StepCall | None = None
    stops: list[Stop] = field(default_factory=list)
    wrong: tuple[Names, Attempt] | None = None
    """The last whose file ran, and diverged."""

    def first_right(self, attempts: Iterable[Attempt], place: Path) -> Candidate | None:
        """Its files are at `place`."""
        routes = self.runtime.routes()
        if not any(route.takes_free_axes for route in routes):
            attempts = (attempt for attempt in attempts if not attempt.axes)
        for attempt in guard.with_witnesses(attempts, self.source, self.shapes) if self.verify else attempts:
            if fault := guard.unreached(attempt.branches):
                self._stop(attempt, guard.stop_for("any route", attempt, fault))
                continue
            for route in routes:
                if (route.takes_free_axes or not attempt.axes) and (found := self._try(route, attempt, place)):
                    return found
        clear(place)
        return None

    def _try(self, route: Route, attempt: Attempt, place: Path) -> Candidate | None:
        from portamento.exporting import stops  # which needs torch

        names = names_for(self.shapes.reference, attempt.example, self.step.output_names if self.step else {})
        exportable = exportable_of(self.source, names, attempt, self.options)
        written = self._write(route, exportable, place)
        if isinstance(written, Exception):
            self._stop(attempt, stops.raised(route, exportable, written))
            return None
        add_companions(self.source, place)
        witnessed = guard.probe_for(attempt, written.axes)
        in_use = over_a_stream(self.step, names) if self.step else attempt.probe
        probes = [witnessed, in_use] if self.step else [witnessed]
        verify = partial(verify_written, self.source, place, budget=None)
        verdict = None
        for probe in probes if self.verify else ():
            stop = verdict = None
            try:
                verdict = verify(probe)
            except (MissingExtra, MemoryError, OSError):
                raise
            except (PortamentoError, CannotRun) as error:  # the file doesn't load, or doesn't run
                stop = stops.unusable(route, exportable, error)
            if verdict is not None and (not verdict.passed or verdict.levels.outputs != "passed"):
                stop = stops.diverged(route, exportable, verdict)
                self.wrong = names, attempt
            declines = partial(_declines, place, probe)
            if probe is witnessed and (fault := guard.fault_of(attempt, probe, verdict, verify, declines)):
                stop = guard.stop_for(route.name, attempt, fault)
            if stop:
                self._stop(attempt, stop)
                return None
        return Candidate(route, attempt, names, written, in_use, verdict)

    def _stop(self, attempt: Attempt, stop: Stop) -> None:
        """A line that stops a route on several examples is named once."""
        guard.note_stop(attempt.branches, stop)
        if not stop.line or all(replace(stop, problem=one.problem) != one for one in self.stops):
            self.stops.append(stop)

    def _write(self, route: Route, exportable: Exportable, place: Path) -> Written | Exception:
        graph = make_room(self.runtime, place)
        try:
            with progress.task(f"Exporting by {route.name}"), silenced():
                return route.write(exportable, graph)
        except (BadOption, MissingExtra, MemoryError, OSError):
            raise
        except Exception as error:  # an exporter may raise anything
            raise_if_out_of_memory(error)
            return error
