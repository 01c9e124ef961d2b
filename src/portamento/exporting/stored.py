"""Who exports a stored model: its family's builder where that takes it, and else its framework's exporter."""

from portamento.backends.modules import ModuleRunner
from portamento.conversion.gather import Gathered, Opened
from portamento.conversion.planning import Request
from portamento.conversion.targets import destinations, exporting_family
from portamento.exporting.companions import with_companions
from portamento.exporting.graph_source import graph_source
from portamento.exporting.pretrained import library_source
from portamento.exporting.source import ExportSource
from portamento.families import LIBRARY
from portamento.families.family import Family
from portamento.families.library.exported import is_class_export
from portamento.formats.coreml.program import CoreMLCheckpoint
from portamento.model import LoadOptions
from portamento.sources.artifacts import with_inferred_config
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
    family = exporting_family(gathered, runtime.name, load_options)
    if family is LIBRARY:
        return library_source(gathered, opened, runtime, load_options, request)
    if family:
        return _family_source(family, gathered, opened, runtime, load_options, probe, request)
    if gathered.whole.format != runtime.format:
        return None
    # The tensors of a plain export keep some of their names, but a Core ML program alone is a family's layout.
    is_layout = isinstance(gathered.whole, CoreMLCheckpoint) and not is_class_export(gathered.whole)
    if is_layout and destinations()[runtime.name].family_for(gathered, load_options):
        return None
    return graph_source(gathered, opened, runtime, load_options, probe, request)


def _family_source(
    family: Family,
    gathered: Gathered,
    opened: list[Opened],
    runtime: Runtime,
    load_options: LoadOptions,
    probe: Probe,
    request: Request,
) -> ExportSource:
    """The network that its family runs it in is exported."""
    model = with_inferred_config(gathered.read(family, load_options), probe)
    ledger = gathered.plan.then(family.canonical(model)).ledger
    reference = family.artifact(model)
    runner = reference.load().runner
    assert isinstance(runner, ModuleRunner)
    source = ExportSource(reference, None, opened, ledger, notes=list(model.notes), forward=runner.harness.forward)
    return with_companions(source, family.beside_a_graph(model), gathered, model, runtime, load_options, request)
