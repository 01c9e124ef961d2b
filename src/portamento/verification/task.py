"""Level 3 for an exact port: would a user get the same from both?"""

from portamento.model import LoadedModel
from portamento.model.task import Answers, Judgement
from portamento.verification.layers import Comparison
from portamento.verification.layout import aligned
from portamento.verification.recording import main_output
from portamento.verification.verdict import Compared


def main_row(comparison: Comparison) -> Compared | None:
    """Of the reference's main output, if the port has one of its shape."""
    name = main_output(comparison.reference_runs[next(iter(comparison.port_runs))].values)
    row = comparison.worst.get(name)
    return row if row and not row.problem else None


def check_task(comparison: Comparison, main: Compared, reference: LoadedModel, port: LoadedModel) -> Judgement:
    """On what the user gave; or if that was a padded batch, on its first item."""
    runs = [run for run in comparison.port_runs.values() if not run.case.items and not run.error]
    answers = []
    for run in [run for run in runs if not run.case.derived] or runs[:1]:
        wanted = comparison.reference_runs[run.case.name].values[main.name].read()
        if (found := aligned(run.values[main.port_name].read(), wanted)) is not None:
            answers.append(Answers(run.case, wanted, found, 2 * main.tolerance))
    return reference.task.judge(main.name, answers, reference.vocabulary, port.vocabulary)
