"""Account for what a checkpoint's own file holds besides tensors."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from portamento.model import Model
from portamento.recipes.ledger import Entry, Fate, SourcePart
from portamento.targets.target import Bundle
from portamento.tensors import Checkpoint

_FRAMEWORK = "format"
"""safetensors' key for whose layout the tensors have."""
_OURS = re.compile(r"portamento(\..*)?")
_OF_THE_BYTES = re.compile(r"(modelspec\.hash_.*|sshs_.*hash|sha\d*|md5|checksum|hash)", re.IGNORECASE)


def account_for_metadata(
    sources: Sequence[Checkpoint], model: Model | None, bundle: Bundle, ledger: Sequence[Entry]
) -> list[SourcePart]:
    """Gives the bundle's safetensors files all the metadata that is still true of them."""
    has_place = any(file.container == "safetensors" for file in bundle.weights)
    altered = any(entry.action != "kept" for entry in ledger)
    settings = [one.key for one in model.stated if one.file == sources[0].path.name] if model else []
    carried: dict[str, str] = {}

    def fate_of(key: str, source: Checkpoint) -> Fate:
        text = source.metadata[key]
        if key == _FRAMEWORK and source.format == "safetensors" and (model or not has_place):
            return "changed", "the target's files say whose layout they have"
        if not has_place:
            return "dropped", "only a safetensors file has a place for it"
        stale = altered or source.format != "safetensors"
        if stale and (_OURS.fullmatch(key) or _OF_THE_BYTES.fullmatch(key)):
            return "dropped", "it describes the source's file, and would be untrue of the port"
        if any(other.metadata.get(key, text) != text for other in sources):
            return "dropped", "the sources disagree about it"
        if key == _FRAMEWORK and source.format != "safetensors":
            return "dropped", "safetensors means something else by that key"
        carried[key] = text
        return "kept", ""

    parts = []
    for number, source in enumerate(sources, 1):
        prefix = f"{number}:" if len(sources) > 1 else ""
        fates = {key: fate_of(key, source) for key in source.metadata if key not in settings}
        others = {key: value for key, value in source.settings.items() if key not in source.metadata}
        for key in _beside_settings(others, settings):
            fates[key] = ("dropped", "the port holds only the model" if model else "a container gets tensors alone")
        parts += [SourcePart("metadata", prefix + key, *fate) for key, fate in fates.items()]
    if carried:
        metadata = {_FRAMEWORK: "pt"} | carried
        bundle.weights = [
            replace(file, metadata=metadata) if file.container == "safetensors" else file for file in bundle.weights
        ]
    return parts


def _is_reference(value: Any) -> bool:
    """omegaconf's, to a value in another place."""
    return isinstance(value, str) and value.startswith("${")


def _beside_settings(tree: dict[str, Any], settings: Sequence[str], under: str = "") -> Iterator[str]:
    """The highest keys that hold none of a family's settings. Those are accounted for one by one."""
    for key, value in tree.items():
        name = f"{under}{key}"
        if name in settings or value in (None, {}, []) or _is_reference(value):
            continue
        if isinstance(value, dict) and any(setting.startswith(f"{name}.") for setting in settings):
            yield from _beside_settings(value, settings, f"{name}.")
        else:
            yield name
