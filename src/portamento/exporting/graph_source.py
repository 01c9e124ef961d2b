"""A source that is already a graph of the target's format, whose precision is all that changes."""

from portamento.conversion.gather import Gathered, Opened
from portamento.conversion.planning import Request
from portamento.exporting.source import ExportSource
from portamento.model import LoadOptions
from portamento.recipes.ledger import unchanged
from portamento.sources.artifacts import open_artifact
from portamento.targets.runtimes import Runtime
from portamento.verification.probe import Probe


def graph_source(
    gathered: Gathered,
    opened: list[Opened],
    runtime: Runtime,
    load_options: LoadOptions,
    probe: Probe,
    request: Request,
) -> ExportSource:
    whole = gathered.whole
    reference = open_artifact(whole.path, load_options, probe)
    return ExportSource(reference, whole.path, opened, unchanged(dict(whole)).ledger)
