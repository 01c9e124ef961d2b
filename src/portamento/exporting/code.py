"""A live module, or the user's class, as the source of an export."""

from typing import Any

from portamento.conversion.gather import Opened
from portamento.exporting.source import ExportSource, is_live
from portamento.formats.checksums import summed
from portamento.model import LoadOptions
from portamento.recipes.ledger import unchanged
from portamento.sources.adapter_files import AdapterFiles
from portamento.sources.named import Weights, open_model, refuse_idle_settings, with_classes
from portamento.verification.probe import Probe


def code_source(
    given: Any, weights: Weights, load_options: LoadOptions, probe: Probe, adapter: AdapterFiles | None
) -> ExportSource:
    (model,) = with_classes([given], weights, load_options, probe, adapter=adapter)
    reference = open_model(model, load_options, probe, adapter)
    refuse_idle_settings(load_options, reference)
    opened = []
    if not is_live(given):
        checkpoint = model.checkpoint()
        opened.append(Opened("", checkpoint, {name: summed(one) for name, one in checkpoint.items()}, []))
    return ExportSource(reference, None, opened, unchanged(reference.weights()).ledger, notes=list(reference.notes))
