"""A model that has an adapter and a head for each language, as MMS does, with those of one language put in."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from portamento.errors import PortamentoError, some, suggest
from portamento.families.companions import optional_settings
from portamento.families.library.family import ADAPTER_WIDTH, LANGUAGE
from portamento.formats import hub
from portamento.formats.reading import read_file
from portamento.formats.reads import note_read
from portamento.formats.text import json_text
from portamento.model import LoadOptions
from portamento.recipes.ledger import Plan
from portamento.sources import overlay
from portamento.sources.source import Adapted, Source
from portamento.tensors import Checkpoint

AnySource = TypeVar("AnySource", bound=Source)

TOKENIZER_CONFIG = "tokenizer_config.json"

_FILE = re.compile(r"adapter\.([\w-]+)\.(safetensors|bin)")
_ENDINGS = ("safetensors", "bin")
_HEAD = "lm_head."
_SHOWN = 12


def _config_of(source: Source, load_options: LoadOptions) -> dict[str, Any]:
    own = source.whole.path.with_name(overlay.MODEL_CONFIG)
    path = load_options.config if load_options.config and not (load_options.gaps_only and own.is_file()) else own
    try:
        return optional_settings(path) if path.suffix == ".json" else {}
    except PortamentoError:  # whoever reads the model says so
        return {}


def with_language(source: AnySource, load_options: LoadOptions) -> AnySource:
    """Any other model is left as it is."""
    if source.composed or not any(".adapter_layer." in name for name in source.plan.tensors):
        return source
    config, folder = _config_of(source, load_options), source.whole.path.absolute().parent
    if not config.get(ADAPTER_WIDTH):
        return source
    stored = {found[1] for path in folder.iterdir() if (found := _FILE.fullmatch(path.name))}
    vocabularies = {key: ids for key, ids in optional_settings(folder / "vocab.json").items() if isinstance(ids, dict)}
    asked = {key.strip().lower(): str(value).strip() for key, value in load_options.settings.items()}.get(LANGUAGE)
    # A model of the Hub has only those adapters here that were asked for before.
    known = stored | set(vocabularies) if hub.is_cached(folder) and len(vocabularies) > 1 else stored
    if not known:  # so the adapter in its checkpoint is the model's only one
        own = optional_settings(folder / TOKENIZER_CONFIG).get("target_lang")
        if load_options.gaps_only or (own and asked == own) or (asked is None and (own or len(vocabularies) <= 1)):
            return source
    language = _chosen(asked, sorted(known or vocabularies))
    adapter = read_file(_file_of(folder, language))
    if vocabularies and language not in vocabularies:
        raise PortamentoError(
            f"vocab.json has no labels for {language}", f"It has them for {some(sorted(vocabularies), _SHOWN)}."
        )
    plan = source.plan.then(_with_adapter(source, adapter))
    if head := plan.tensors.get(f"{_HEAD}weight"):
        config = config | {"vocab_size": head.shape[0]}
    files = {name: path for name, path in overlay.files_in(folder).items() if not _FILE.fullmatch(name)}
    linked = {name: path for name, path in files.items() if not (vocabularies and name == TOKENIZER_CONFIG)}
    merged = overlay.linked_folder(f"{folder.name}+{language}"[-200:], linked, config)
    if vocabularies:
        tokenizer = tokenizer_config_for(folder, language, vocabularies[language])
        (merged / TOKENIZER_CONFIG).write_text(json_text(tokenizer), encoding="utf-8")
    whole = source.whole
    whole = replace(whole, path=merged / whole.path.name, files=(whole.path, *whole.files, adapter.path))
    origins = {merged / name: path for name, path in files.items()}
    note = f"The language is {language}: {len(adapter):,} tensors are those of {adapter.path.name}."
    return replace(source, whole=whole, plan=plan, adapted=Adapted((adapter.path,), origins, True, (note,), language))


def _chosen(asked: str | None, known: list[str]) -> str:
    listed = f"It has {some(known, _SHOWN)}." if known else "Its folder has no adapter.CODE.safetensors."
    if asked is None:
        raise PortamentoError(
            "this model has MMS language adapters, and no language was chosen",
            f"Choose one with --set {LANGUAGE}=CODE.",
            listed,
        )
    found = next((code for code in known if code.lower() == asked.lower()), None)
    if found is None or not _FILE.fullmatch(f"adapter.{found}.bin"):
        raise PortamentoError(f"this model has no adapter for the language {asked}", suggest(asked, known), listed)
    return found


def _file_of(folder: Path, language: str) -> Path:
    names = [f"adapter.{language}.{ending}" for ending in _ENDINGS]
    path = next((folder / name for name in names if (folder / name).is_file()), None) or hub.fetch_into(folder, names)
    if path is None:
        raise PortamentoError(f"{names[0]} is missing from {folder}", "Download it from the model's repository.")
    note_read([path])
    return path


def _with_adapter(source: Source, adapter: Checkpoint) -> Plan:
    """It has to replace every adapter layer and the head, or two languages would mix."""
    base = source.plan.tensors
    replaced = [name for name in base if ".adapter_layer." in name or name.startswith(_HEAD)]
    advice = "Use the adapter that was trained for this model."
    if lacking := [name for name in replaced if name not in adapter]:
        raise PortamentoError(f"{adapter.path.name} lacks {some(lacking)}", advice)
    if strays := [name for name in adapter if name not in replaced]:
        raise PortamentoError(f"{adapter.path.name} has {some(strays)}, for which the model has no place", advice)
    plan = Plan()
    for name, tensor in base.items():
        if name not in adapter:
            plan.put((name,), {name: tensor})
            continue
        labels = int(name.startswith(_HEAD))  # the one axis that may differ
        if adapter[name].shape[labels:] != tensor.shape[labels:]:
            raise PortamentoError(
                f"{name} is {adapter[name].shape} in {adapter.path.name}, and {tensor.shape} in the model", advice
            )
        plan.put((name,), {name: adapter[name]}, f"replaced by that of {adapter.path.name}")
    return plan


def tokenizer_config_for(folder: Path, language: str, ids: dict[str, Any]) -> dict[str, Any]:
    """Its added tokens have their ids of the language that it was saved in, where they would hide other labels."""
    stated = optional_settings(folder / TOKENIZER_CONFIG)
    updated: dict[str, Any] = stated | {"target_lang": language}
    if isinstance(added := stated.get("added_tokens_decoder"), dict):
        updated["added_tokens_decoder"] = {}
        for index, entry in added.items():
            token = str(entry.get("content") if isinstance(entry, dict) else entry)
            if token in ids or str(index) not in map(str, ids.values()):
                updated["added_tokens_decoder"][str(ids.get(token, index))] = entry
    return updated
