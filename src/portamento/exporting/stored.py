"""A stored model that no family's builder takes: a library's folder, or a graph whose precision is to change."""

from portamento.conversion.gather import Gathered, Opened
from portamento.conversion.planning import Request
from portamento.exporting.graph_source import graph_source
from portamento.exporting.source import ExportSource
from portamento.families import LIBRARY
from portamento.families.library.exporters import companions_in
from portamento.formats.coreml.program import CoreMLCheckpoint
from portamento.model import LoadOptions
from portamento.targets.runtimes import Runtime
from portamento.verification.probe import Probe


def stored_source(
    gathered: Gathered,
    opened: list[Opened],
    runtime: Runtime,
    load_options: LoadOptions,
    probe: Probe,
    request: Request,
) -> ExportSource | None:
    """None if a family has a builder for it, or if it is nothing that can be exported."""
    whole = gathered.whole
    # The tensors of a plain export keep some of their names, but a Core ML program alone is a family's layout.
    if whole.format == runtime.format and not isinstance(whole, CoreMLCheckpoint):
        return graph_source(gathered, opened, runtime, load_options, probe, request)
    family = gathered.family(load_options)
    if family and any(target.name == runtime.name for target in family.exporters()):
        return None
    if whole.format == runtime.format:
        return graph_source(gathered, opened, runtime, load_options, probe, request)
    if gathered.family(load_options, [LIBRARY.name]) is not LIBRARY:
        return None
    model = gathered.read(LIBRARY, load_options)
    copies = companions_in(model.config.folder) if model.config.folder and runtime.file else {}
    ledger = gathered.plan.then(LIBRARY.checked(model)).ledger
    return ExportSource(LIBRARY.artifact(model), None, opened, ledger, copies=copies)
