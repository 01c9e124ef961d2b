"""Write the port again with its faults mended. A mend counts only once the files that hold it have been verified."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from portamento.errors import some
from portamento.formats.staging import check_output, staged
from portamento.mending.destination import destination_of, refuse_inside
from portamento.mending.search import MendSearch, VerifiedDraft
from portamento.model import Artifact, LoadOptions
from portamento.sources.artifacts import open_artifact
from portamento.verification.compare import Options, compare
from portamento.verification.probe import Probe
from portamento.verification.verdict import Fix, Verdict


class Mending:
    def __init__(
        self, output: Path, force: bool, reference: Artifact, port: Artifact, load_options: LoadOptions
    ) -> None:
        """Refuses an output or a port that could not be written, before anything is run."""
        self._output, self._reference, self._load_options = output, reference, load_options
        refuse_inside(output, "port", port)
        refuse_inside(output, "reference", reference)
        inputs = [*reference.files, *port.files]
        check_output(output, inputs, force=True, may_be_folder=True)
        self._destination = destination_of(output, port, load_options)
        for place in filter(None, (output, self._destination.data)):
            check_output(place, inputs, force, self._destination.is_folder)

    def write(self, verdict: Verdict, probe: Probe, options: Options) -> None:
        """Fills the verdict's `fix`."""
        unmended = Fix(None, bool(verdict), verdict.levels, left=list(verdict.divergences))
        if verdict.passed:
            verdict.fix = unmended
            return
        destination = self._destination
        with ExitStack() as scope:
            stage = scope.enter_context(staged(self._output))
            scratch = stage.path.with_name(f"{stage.path.name}.drafts")
            scratch.mkdir()
            search = MendSearch(self._reference, probe, options, scratch)
            last = search.run(self._first_draft(scratch / "copy", verdict, probe, options))
            notes = [f"Not mended: {obstacle}." for obstacle in dict.fromkeys(search.obstacles)]
            if not search.edits:
                verdict.fix = replace(unmended, notes=notes if destination.is_folder else notes + destination.notes)
                return
            folder, result = last.draft.folder, last.verdict
            (folder if destination.is_folder else folder / self._output.name).rename(stage.path)
            if destination.data:
                data = scope.enter_context(staged(destination.data))
                (folder / destination.data.name).rename(data.path)
                stage.check()
                data.commit()
            stage.commit()
        notes += last.draft.notes
        if stage.kept:  # these may change how the folder is read
            notes.append(f"Kept what else was in {self._output}: {some(stage.kept)}.")
            written = open_artifact(self._output / last.draft.entry, self._load_options, probe)
            result = compare(self._reference, written, probe, options)
        changes = list(dict.fromkeys(edit.described() for edit in search.edits))
        mended = search.mended(result)
        left = list(result.divergences)
        verdict.fix = Fix(self._output, bool(result), result.levels, changes, mended, left, destination.notes + notes)

    def _first_draft(self, folder: Path, verdict: Verdict, probe: Probe, options: Options) -> VerifiedDraft:
        draft = self._destination.first_draft(folder, probe)
        if self._destination.reads_otherwise:
            verdict = compare(self._reference, draft.artifact, probe, options)
        return VerifiedDraft(draft, verdict)
