"""Account for each setting that a family found, by looking for it in what will be written."""

import json
from typing import Any

from portamento.model import Model, Stated
from portamento.recipes.ledger import Fate, SourcePart
from portamento.targets.target import Bundle

INERT = "they change no result at inference"

_IF_ABSENT: dict[str, Fate] = {
    "read": ("changed", "written in the target's own terms"),
    "surrounding": ("dropped", "the target has no place for them, so its user has to follow them"),
    "inert": ("dropped", INERT),
    "unknown": ("dropped", "unknown to Portamento"),
}


def account_for_settings(model: Model, bundle: Bundle) -> list[SourcePart]:
    written = {name: json.loads(text) for name, text in bundle.texts.items() if name.endswith(".json")}
    copied = {path.name for path in bundle.copies.values()}
    parts = []
    for one in model.stated:
        kept = one.file in copied or one.key in bundle.kept or _is_written(one, written)
        fate: Fate = ("kept", "") if kept else _IF_ABSENT[one.use]
        parts.append(SourcePart("setting", f"{one.file}:{one.key}", *fate))
    return parts


def _is_written(stated: Stated, written: dict[str, Any]) -> bool:
    """In the file of the same name. If the port has none, it may have moved to any."""
    files = [written[stated.file]] if stated.file in written else list(written.values())
    return any(isinstance(file, dict) and file.get(stated.key) == stated.value for file in files)
