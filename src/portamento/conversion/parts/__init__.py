"""The ledger of all that isn't a tensor: each file, piece of metadata and setting is carried over or named."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from portamento.conversion.parts.files import account_for_files
from portamento.conversion.parts.metadata import account_for_metadata
from portamento.conversion.parts.settings import INERT, account_for_settings
from portamento.errors import some
from portamento.model import LoadOptions, Model
from portamento.recipes.ledger import Entry, SourcePart
from portamento.sources.source import CLASS, Adapted
from portamento.targets.target import Bundle, Target
from portamento.tensors import Checkpoint

_NOUNS = {"file": "Files", "metadata": "Metadata", "setting": "Settings"}
_FEW = 4
_MANY = 40


def account_for_parts(
    sources: Sequence[Checkpoint],
    model: Model | None,
    target: Target,
    bundle: Bundle,
    ledger: Sequence[Entry],
    load_options: LoadOptions,
    own_cards: Sequence[Path] = (),
    adapted: Adapted | None = None,
) -> list[SourcePart]:
    """Adds to `bundle` what any port of its kind carries: the model card, the licence, and safetensors' metadata."""
    stored = [source for source in sources if source.format != CLASS]  # what lies beside code is not the model's
    parts = account_for_files(stored, model, target, bundle, load_options, own_cards, adapted)
    parts += account_for_metadata(sources, model, bundle, ledger)
    parts += account_for_settings(model, bundle) if model else []
    # A file's name need not be Unicode, and JSON must be.
    return [replace(part, name=part.name.encode(errors="backslashreplace").decode()) for part in parts]


def left_out_notes(parts: Sequence[SourcePart]) -> list[str]:
    names = defaultdict(list)
    for part in parts:
        if part.action != "dropped":
            continue
        what, name = _NOUNS[part.kind], part.name
        if part.kind == "setting":
            file, _, path = name.rpartition(":")
            what, name = f"{what} of {file}", path.rpartition(".")[2]
        names[what, part.reason].append(name)
    return [
        f"{what} left out ({reason}): {some(dict.fromkeys(listed), _FEW if reason == INERT else _MANY)}."
        for (what, reason), listed in names.items()
    ]
