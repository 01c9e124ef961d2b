"""The ledger of all that isn't a tensor: each file, piece of metadata and setting is carried over or named."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from portamento.conversion.parts.files import account_for_files
from portamento.conversion.parts.metadata import account_for_metadata
from portamento.conversion.parts.settings import account_for_settings
from portamento.errors import some
from portamento.model import LoadOptions, Model
from portamento.recipes.ledger import Entry, SourcePart
from portamento.targets.target import Bundle, Target
from portamento.tensors import Checkpoint

_NOUNS = {"file": "Files", "metadata": "Metadata", "setting": "Settings"}
_MOST_NAMED = {"file": 40, "metadata": 12, "setting": 6}


def account_for_parts(
    sources: Sequence[Checkpoint],
    model: Model | None,
    target: Target,
    bundle: Bundle,
    ledger: Sequence[Entry],
    load_options: LoadOptions,
) -> list[SourcePart]:
    """Adds to `bundle` what any port of its kind carries: the model card, the licence, and safetensors' metadata."""
    parts = account_for_files(sources, model, target, bundle, load_options)
    parts += account_for_metadata(sources, model, bundle, ledger)
    parts += account_for_settings(model, bundle) if model else []
    # A file's name need not be Unicode, and JSON must be.
    return [replace(part, name=part.name.encode(errors="backslashreplace").decode()) for part in parts]


def left_out_notes(parts: Sequence[SourcePart]) -> list[str]:
    names = defaultdict(list)
    for part in parts:
        if part.action == "dropped":
            names[part.kind, part.reason].append(part.name)
    return [
        f"{_NOUNS[kind]} left out ({reason}): {some(listed, _MOST_NAMED[kind])}."
        for (kind, reason), listed in names.items()
    ]
