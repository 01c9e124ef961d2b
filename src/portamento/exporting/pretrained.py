"""A library's class as the source of an export: from its folder, or as a live transformers module."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from portamento.backends.structure import library_of
from portamento.conversion.gather import Gathered, Opened
from portamento.conversion.planning import Request
from portamento.errors import PortamentoError
from portamento.exporting.companions import placed, with_companions
from portamento.exporting.source import ExportSource
from portamento.families import LIBRARY
from portamento.families.companions import has_tokenizer, optional_settings
from portamento.families.library.exported import CONFIG, RECORD, ExportRecord, Surrounded, unpacked
from portamento.families.library.exporters import companions_in
from portamento.families.library.family import LibraryArtifact
from portamento.families.library.processors import DECODER_TOKENS
from portamento.families.library.surrounded import LibrarySurroundings, kind_of
from portamento.families.wav2vec2 import tokenizer_files
from portamento.formats import hub
from portamento.formats.reads import note_read
from portamento.formats.text import json_text, read_text
from portamento.model import Artifact, CannotRun, LoadOptions
from portamento.recipes.ledger import SourcePart
from portamento.sources.languages import TOKENIZER_CONFIG, tokenizer_config_for
from portamento.targets.runtimes import Runtime
from portamento.targets.target import Companions
from portamento.tasks import CTC


def library_source(
    gathered: Gathered, opened: list[Opened], runtime: Runtime, load_options: LoadOptions, request: Request
) -> ExportSource:
    model = gathered.read(LIBRARY, load_options)
    reference = LibraryArtifact(LIBRARY, model)
    ledger = gathered.plan.then(LIBRARY.checked(model)).ledger
    folder, notes = model.config.folder, list(model.notes)
    settings = {key: value for key, value in model.config.settings.items() if key != "_name_or_path"}
    texts = {CONFIG: json_text(settings)}
    copies = companions_in(folder) if folder else {}
    language = gathered.adapted.language if gathered.adapted else None
    if language and TOKENIZER_CONFIG in copies:  # it names the language now, so it isn't the source's file
        model = replace(model, files=(*model.files, copies[TOKENIZER_CONFIG]))
        texts[TOKENIZER_CONFIG] = read_text(copies.pop(TOKENIZER_CONFIG))
    if surroundings := reference.surroundings():
        texts |= _described(reference, surroundings, language)
        notes += _what_it_computes(surroundings)
    source = ExportSource(reference, None, opened, ledger, notes=notes)
    return with_companions(source, Companions(texts, copies), gathered, model, runtime, load_options, request)


def is_pretrained(network: Any) -> bool:
    """One of transformers' own classes. What a user's subclass takes and returns isn't known."""
    return library_of(type(network)) == "transformers" and hasattr(network, "main_input_name")


def live_source(source: ExportSource, runtime: Runtime, load_options: LoadOptions) -> ExportSource:
    """Its config is the one that it has now. Its processor's files are those of the folder that it was loaded from."""
    network = source.reference.native()
    settings = json.loads(network.config.to_json_string(use_diff=False)) | {"architectures": [type(network).__name__]}
    settings.pop("_name_or_path", None)
    language = getattr(network, "target_lang", None)
    own = _files_of(network, language)
    texts = own.texts | {CONFIG: json_text(settings)}
    copies = own.copies
    note_read(copies.values())
    folder = unpacked(texts)
    for name, path in copies.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(path.absolute())
    surroundings = LibrarySurroundings(kind_of(network), folder, settings, load_options)
    reference = Surrounded(source.reference, surroundings)
    texts |= _described(reference, surroundings, language)
    parts = [SourcePart("file", name, "kept") for name in copies]
    notes = source.notes + _what_it_computes(surroundings)
    return placed(replace(source, reference=reference, parts=parts, notes=notes), Companions(texts, copies), runtime)


def _files_of(network: Any, language: str | None) -> Companions:
    """Those of the folder that it was loaded from, but for a tokenizer whose labels are no longer its head's."""
    name = str(network.name_or_path)
    home = Path(name) if name and Path(name).is_dir() else hub.cached_folder(name)
    if home is None or not (home / CONFIG).is_file():
        return Companions({}, {})
    copies = companions_in(home)
    labels = getattr(network.config, "vocab_size", None)
    if language and isinstance(ids := optional_settings(home / "vocab.json").get(language), dict):
        copies.pop(TOKENIZER_CONFIG, None)
        return Companions({TOKENIZER_CONFIG: json_text(tokenizer_config_for(home, language, ids))}, copies)
    if language or optional_settings(home / CONFIG).get("vocab_size", labels) != labels:
        copies = {name: path for name, path in copies.items() if name.endswith("processor_config.json")}
    return Companions({}, copies)


def _described(reference: Artifact, surroundings: LibrarySurroundings, language: str | None) -> dict[str, str]:
    """The record, and a tokenizer for the labels of --vocab."""
    framing, files = None, {}
    if surroundings.kind.task == CTC.name:
        with suppress(CannotRun):  # what it can't be run on is told when it is exported
            framing = surroundings.framing(reference.load().runner, exactly=True)
    if surroundings.load_options.vocab:
        vocabulary = surroundings.vocabulary()
        if vocabulary is None or (surroundings.folder and has_tokenizer(surroundings.folder)):
            raise PortamentoError("--vocab is for a CTC model that has no tokenizer of its own", "Leave it out.")
        files = {name: json_text(values) for name, values in tokenizer_files.describe(vocabulary, None).items()}
    return files | {RECORD: ExportRecord(surroundings.kind, framing, language).text()}


def _what_it_computes(surroundings: LibrarySurroundings) -> list[str]:
    kind = surroundings.kind
    if not any(name.startswith("decoder_input") for name in kind.takes):
        return []
    steps = DECODER_TOKENS if DECODER_TOKENS in kind.takes else "the decoder's inputs"
    return [
        f"The graph is one call of {kind.name}.forward: the encoder, and then the decoder on {steps}, which you "
        "supply. `generate` is not in it: it has no loop, no cache and no search, and `transcribe` doesn't take it."
    ]
