"""Try each route in turn, and keep the first whose file is the same model."""

import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from portamento import progress
from portamento.backends.export import BadOption, Exportable, Route, Written
from portamento.conversion.exported import Stop
from portamento.errors import MissingExtra, PortamentoError, raise_if_out_of_memory
from portamento.exporting.attempts import Attempt
from portamento.exporting.module import exportable_of
from portamento.exporting.naming import Names, names_for
from portamento.exporting.silence import silenced
from portamento.exporting.source import ExportSource
from portamento.exporting.streams import StepCall, over_a_stream
from portamento.model import CannotRun, LoadOptions, Runner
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
    """What its verdict is on."""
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


def verify_written(source: ExportSource, place: Path, probe: Probe, budget: float | None) -> Verdict:
    """It is opened as a user's file would be."""
    port = open_artifact(place, LoadOptions(), probe)
    verdict = compare(source.reference, port, probe, Options(budget=budget))
    verdict.assumptions += probe.assumptions
    verdict.notes += probe.notes
    return verdict


@dataclass
class Search:
    source: ExportSource
    reference: Runner
    runtime: Runtime
    options: Mapping[str, Any]
    verify: bool
    step: StepCall | None = None
    stops: list[Stop] = field(default_factory=list)

    def first_right(self, attempts: Iterable[Attempt], place: Path) -> Candidate | None:
        """Its files are at `place`."""
        routes = self.runtime.routes()
        for attempt in attempts:
            for route in routes:
                if (route.takes_free_axes or not attempt.axes) and (found := self._try(route, attempt, place)):
                    return found
        clear(place)
        return None

    def _try(self, route: Route, attempt: Attempt, place: Path) -> Candidate | None:
        from portamento.exporting import stops  # which needs torch

        names = names_for(self.reference, attempt.example, self.step.output_names if self.step else {})
        exportable = exportable_of(self.source, names, attempt, self.options)
        written = self._write(route, exportable, place)
        if isinstance(written, Exception):
            self.stops.append(stops.raised(route, exportable, written))
            return None
        add_companions(self.source, place)
        probes = [attempt.probe, over_a_stream(self.step, names)] if self.step else [attempt.probe]
        verdict = None
        for probe in probes if self.verify else ():
            try:
                verdict = verify_written(self.source, place, probe, None)
            except (MissingExtra, MemoryError, OSError):
                raise
            except (PortamentoError, CannotRun) as error:  # the file doesn't load, or doesn't run
                self.stops.append(stops.unusable(route, exportable, error))
                return None
            if not verdict.passed or verdict.levels.outputs != "passed":
                self.stops.append(stops.diverged(route, exportable, verdict))
                return None
        return Candidate(route, attempt, names, written, probes[-1], verdict)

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
