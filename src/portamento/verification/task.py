"""Level 3 for an exact port: would a user get the same from both?"""

from portamento.model import LoadedModel
from portamento.model.task import Answers, Judgement
from portamento.verification.layers import Comparison
from portamento.verification.layout import aligned
from portamento.verification.recording import main_output
from portamento.verification.runs import Run
from portamento.verification.verdict import Compared


def main_row(comparison: Comparison) -> Compared | None:
    """Of the reference's main output, if the port has one of its shape."""
    name = main_output(comparison.reference_runs[next(iter(comparison.port_runs))].values)
    row = comparison.worst.get(name)
    return row if row and not row.problem else None


def _is_lone_and_padded(run: Run, comparison: Comparison, output: str) -> bool:
    """As every short clip is for a port of one length. The reference's run on the item shows which frames are real."""
    if len(run.case.items) != 1 or run.error:
        return False
    known = (comparison.reference_runs.get(name) for name in (run.case.name, *run.case.items))
    return all(one is not None and output in one.values for one in known)


def check_task(comparison: Comparison, main: Compared, reference: LoadedModel, port: LoadedModel) -> Judgement:
    """On what the user gave; or if that was a padded batch, on its first item."""
    runs = [run for run in comparison.port_runs.values() if not run.case.items and not run.error]
    lone = [run for run in comparison.port_runs.values() if _is_lone_and_padded(run, comparison, main.name)]
    answers = []
    for run in [run for run in (*runs, *lone) if not run.case.derived] or runs[:1]:
        wanted = comparison.reference_runs[run.case.name].values[main.name].read()
        if (found := aligned(run.values[main.port_name].read(), wanted)) is None:
            continue
        if run.case.items:
            real = tuple(map(slice, comparison.reference_runs[run.case.items[0]].values[main.name].shape))
            wanted, found = wanted[real], found[real]
        answers.append(Answers(run.case, wanted, found, 2 * main.tolerance))
    return reference.task.judge(main.name, answers, reference.vocabulary, port.vocabulary)
