"""Recognise and read a Whisper model in CTranslate2's files."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from portamento import extras
from portamento.errors import PortamentoError
from portamento.families.whisper.config import FAMILY, Config, Generation
from portamento.families.whisper.ctranslate2 import network
from portamento.families.whisper.ctranslate2.defects import FOLDER, defects_of, other_network
from portamento.families.whisper.ctranslate2.folder import TOKENIZER, CTranslate2Folder, read_folder
from portamento.families.whisper.ctranslate2.names import to_canonical
from portamento.families.whisper.ctranslate2.stand_in import state_of
from portamento.families.whisper.ids import SpecialIds, ids_by_size
from portamento.families.whisper.layout import Layout
from portamento.families.whisper.standard import is_standard_size, tokenizer_assumption
from portamento.families.whisper.token_names import is_special
from portamento.families.whisper.tokenizer import Tokenizer
from portamento.families.whisper.tokenizer_files import read_tokenizer
from portamento.formats.ctranslate2.reader import FORMAT
from portamento.model import Decoder, Divergence, FrontEnd, LoadOptions, Model, Stated
from portamento.model.facts import typed_choices
from portamento.recipes.ledger import Plan
from portamento.speech.log_mel import LogMel
from portamento.tensors import Checkpoint, Tensors


class CTranslate2Layout(Layout):
    name = "ctranslate2"
    library = "CTranslate2"

    def recognises(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.format == FORMAT and checkpoint.settings.get("spec") == network.SPEC

    def read(self, checkpoint: Checkpoint, load_options: LoadOptions) -> Model:
        """The config is the model's own. Where faster-whisper will take it for another, that is a defect."""
        config = network.network_config(checkpoint)
        folder = read_folder(checkpoint.path.parent, config.vocabulary)
        if not load_options.gaps_only:
            _refuse_as_a_source(checkpoint, config, folder, load_options)
        tokenizer = _own_tokenizer(folder)
        if load_options.vocab and not (tokenizer and load_options.gaps_only):
            tokenizer = read_tokenizer(load_options.vocab)
        ids = _ids(tokenizer, folder, config)
        config = replace(
            config,
            features=_features(folder, config),
            ids=ids,
            tokenizer=tokenizer,
            generation=_generation(folder, ids, as_it_runs=load_options.gaps_only),
            carried={FOLDER: folder},
        )
        in_the_file = (Stated(checkpoint.path.name, key, value, "read") for key, value in checkpoint.settings.items())
        return Model(
            FAMILY,
            self.name,
            checkpoint,
            config,
            FrontEnd(config.features.sample_rate),
            assumptions=(tokenizer_assumption(config),) if ids and tokenizer is None else (),
            notes=_notes(checkpoint.path.parent, folder, tokenizer),
            files=folder.files,
            stated=(*in_the_file, *folder.stated),
        )

    def canonical(self, model: Model) -> Plan:
        return to_canonical(model.checkpoint.tensors, model.config)

    def stand_in_state(self, model: Model) -> Tensors:
        return state_of(model.checkpoint, model.config.tied)

    def defects(self, model: Model) -> list[Divergence]:
        return defects_of(model)

    def runtime(self, model: Model, threads: int) -> Decoder:
        _require_the_runtime()
        from portamento.families.whisper.ctranslate2.runtime import InCTranslate2

        return InCTranslate2(model, threads)

    def native(self, model: Model) -> Any:
        _require_the_runtime()
        from portamento.families.whisper.ctranslate2.starting import started

        return started(model)


def _require_the_runtime() -> None:
    for package in ("ctranslate2", "faster_whisper"):
        extras.require(package, "running a CTranslate2 model")


def _refuse_as_a_source(
    checkpoint: Checkpoint, config: Config, folder: CTranslate2Folder, load_options: LoadOptions
) -> None:
    """In a port these are defects. A source that has one would be taken for a model that it isn't."""
    typed_choices(load_options.settings, {}, "--set", "a CTranslate2 model")
    if load_options.config:
        raise PortamentoError(
            f"--config doesn't apply to {checkpoint.path}, which holds its own sizes", "Leave it out."
        )
    if found := other_network(checkpoint, config, folder):
        raise PortamentoError(
            f"{checkpoint.path} is set up as another network than Whisper's",
            *(defect.evidence[0] for defect in found[:3]),
            "Give the checkpoint that it was converted from.",
        )


def _own_tokenizer(folder: CTranslate2Folder) -> Tokenizer | None:
    """tokenizer.json has the merges too, but it is the model's only if the vocabulary says the same."""
    listed, tokenizer = folder.listed, folder.tokenizer
    if listed is None or tokenizer is None:
        return listed or tokenizer
    ids = folder.ids_in(listed)
    if ids is None or tokenizer.pieces != listed.pieces or folder.ids_in(tokenizer) != ids:
        return listed
    # Older tokenizers leave out the timestamps.
    words = {token: name for token, name in listed.added.items() if is_special(name) or not name.startswith("<|")}
    later = (token for token in words if token >= ids.first_timestamp)
    return tokenizer if all(tokenizer.added.get(token) == words[token] for token in later) else listed


def _ids(tokenizer: Tokenizer | None, folder: CTranslate2Folder, config: Config) -> SpecialIds | None:
    for named in filter(None, (folder.listed, tokenizer)):
        if ids := folder.ids_in(named):
            return ids if ids.no_timestamps < config.vocabulary else None
    by_size = folder.listed is None and is_standard_size(config.vocabulary, config.features.mels)
    return ids_by_size(config.vocabulary) if by_size else None


def _features(folder: CTranslate2Folder, config: Config) -> LogMel:
    stated = folder.features
    window_samples = 2 * config.encoder.positions * stated.hop_length
    return LogMel(config.features.mels, stated.sampling_rate, stated.n_fft, stated.hop_length, window_samples)


def _generation(folder: CTranslate2Folder, ids: SpecialIds | None, as_it_runs: bool) -> Generation:
    """A list that config.json doesn't mention is unknown for a source, and for a port it is empty."""
    decoding = folder.decoding

    def listed(key: str) -> tuple[int, ...] | None:
        return tuple(getattr(decoding, key) or ()) if as_it_runs or key in decoding.model_fields_set else None

    heads = tuple((layer, head) for layer, head in decoding.alignment_heads or ())
    only = [code for code, token in ids.languages.items() if decoding.lang_ids == [token]] if ids else []
    return Generation(listed("suppress_ids"), listed("suppress_ids_begin"), heads or None, only[0] if only else None)


def _notes(path: Path, folder: CTranslate2Folder, tokenizer: Tokenizer | None) -> tuple[str, ...]:
    notes = []
    if folder.tokenizer is None:
        notes.append(f"{path} has no {TOKENIZER}, so faster-whisper downloads whisper-tiny's for it.")
    elif tokenizer is folder.listed:
        notes.append(f"{path / TOKENIZER} differs from the vocabulary beside it, which is taken as the model's.")
    if not folder.decoding.alignment_heads:
        notes.append(f"{path} has no alignment heads, so faster-whisper can't time words with it.")
    return tuple(notes)
