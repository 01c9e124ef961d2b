"""The end of `convert`: write beside the output, and move that into place only if it hasn't failed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from portamento.conversion.earlier import written_earlier
from portamento.conversion.gather import Opened
from portamento.conversion.planning import Planned, Request
from portamento.conversion.record import write_record
from portamento.conversion.result import Conversion
from portamento.conversion.written import check_written, require_room, write_bundle
from portamento.errors import some
from portamento.exporting.run import ExportRequest, export
from portamento.exporting.source import ExportSource
from portamento.formats.staging import Stage, staged
from portamento.recipes.recipe import Recipe
from portamento.report.data import as_data
from portamento.report.files import check_report_beside, write_report
from portamento.room import require_disk
from portamento.sources.adapter_files import AdapterFiles
from portamento.sources.classes import showing_tracebacks
from portamento.sources.source import Place
from portamento.targets.usage import usage_of
from portamento.tensors.dtypes import FLOAT32
from portamento.verification.probe import Probe
from portamento.verification.verdict import Level


@dataclass(frozen=True)
class Delivery:
    output: Path
    one_file: bool
    report: Place | None
    required: Collection[Level]
    rules: Recipe | None
    adapter: AdapterFiles | None

    def of_plan(self, planned: Planned, opened: Sequence[Opened], request: Request, probe: Probe) -> Conversion:
        result = planned.result
        result.notes += [note for one in opened for note in one.notes]
        if result.quantisation and not result.quantisation.met:
            result.fail_on_cost(result.quantisation)
            result.conclude()
        else:
            require_room(planned, self.output, request.verify)
            with staged(self.output, written_earlier) as stage:
                write_bundle(planned.bundle, stage.path, result, request.verify, self.one_file)
                self._check_place(stage)  # now that the files' names are known, and before the long verification
                if request.verify:
                    check_written(planned, stage.path, probe, request.budget)
                    result.conclude(self.required)
                self._keep(stage, result, opened, planned.usage)
        write_report(self.report, result)
        return result

    def of_export(self, source: ExportSource, request: ExportRequest, probe: Probe) -> Conversion:
        nbytes = sum(tensor.size for tensor in source.reference.weights().values()) * FLOAT32.itemsize
        require_disk(self.output, nbytes, "the port", "Free some space, or write it to another disk.")
        with staged(self.output, written_earlier) as stage, showing_tracebacks(source.reference):
            result = export(source, request, probe, stage.path)
            if request.verify or result.first_divergence:
                result.conclude(self.required)
            if result.passed is not False:
                self._check_place(stage)
            self._keep(stage, result, source.opened, request.runtime.usage)
        write_report(self.report, result)
        return result

    def _check_place(self, stage: Stage) -> None:
        stage.check()
        check_report_beside(self.report, self.output, stage.path)

    def _keep(self, stage: Stage, result: Conversion, opened: Sequence[Opened], usage: str) -> None:
        if result.passed is False:
            return
        if stage.path.is_dir():
            write_record(stage.path, as_data(result), opened, self.rules, self.adapter)
        stage.commit()
        result.output = self.output
        result.usage = usage_of(usage, self.output)
        if stage.kept:
            result.notes.append(f"Kept in {self.output}, and not part of this port: {some(stage.kept, 8)}.")
