"""Read a folder of transformers, or a bare state dict that has its names."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError
from portamento.families.companions import check_for_adapter, narrowing_notes, optional_settings
from portamento.families.library.family import class_in, library_of
from portamento.families.whisper.config import FAMILY, Config, Generation
from portamento.families.whisper.standard import can_infer_tokenizer, tokenizer_assumption
from portamento.families.whisper.tokenizer import Tokenizer
from portamento.families.whisper.tokenizer_files import NotBytePairs, find_tokenizer, read_tokenizer
from portamento.families.whisper.transformers.features import read_features
from portamento.families.whisper.transformers.generation import GENERATION, generation_in, read_decoding
from portamento.families.whisper.transformers.names import prefix_of, stored_name, to_canonical
from portamento.families.whisper.transformers.network import SETTABLE, config_use, network_config
from portamento.families.whisper.transformers.remarks import Remarks
from portamento.families.whisper.transformers.special_ids import settle_ids
from portamento.formats.text import read_settings
from portamento.model import Divergence, FrontEnd, LoadOptions, Model
from portamento.recipes.conform import conform
from portamento.tensors import Checkpoint, Tensors

LAYOUT, CONFIG = "transformers", "config.json"
CLASS = "WhisperForConditionalGeneration"


@dataclass(frozen=True)
class TransformersParts:
    """What only transformers has a use for. A Config carries it under the layout's name."""

    settings: dict[str, Any] | None
    """config.json, or what --config gave. None for a bare state dict."""
    folder: Path | None
    """The checkpoint's, if the files in it are the model's."""
    states_features: bool
    defects: tuple[Divergence, ...]
    default_ids: bool


def saved_of(config: Config) -> TransformersParts | None:
    saved: TransformersParts | None = config.carried.get(LAYOUT)
    return saved


def config_beside(checkpoint: Checkpoint) -> dict[str, Any]:
    """Empty if there is none that can be read."""
    with suppress(PortamentoError, OSError):
        return optional_settings(checkpoint.path.with_name(CONFIG))
    return {}


def _places(checkpoint: Checkpoint, load_options: LoadOptions) -> tuple[Path | None, Path | None]:
    """The config, and the checkpoint's own folder. Beside a part of a larger model lie that model's files."""
    own, given = checkpoint.path.with_name(CONFIG), load_options.config
    if not own.is_file():
        return given, own.parent if checkpoint.named_by_folder else None
    settings = config_beside(checkpoint) if given else read_settings(own)
    if settings.get("model_type") != "whisper" and class_in(settings) != CLASS:
        if library_of(settings) and checkpoint.named_by_folder and not given and not load_options.take:
            raise PortamentoError(
                f"{own} is of a {class_in(settings) or settings.get('model_type')}, which may compute "
                "something else than Whisper from the same tensors",
                "If it doesn't, give a Whisper model's config.json with --config.",
            )
        return given, None
    return own if given is None or load_options.gaps_only else given, own.parent


def read_model(checkpoint: Checkpoint, load_options: LoadOptions) -> Model:
    remarks = Remarks(check_for_adapter(checkpoint))
    path, folder = _places(checkpoint, load_options)
    tensors = to_canonical(checkpoint, tied=False).tensors
    config = _config(path, folder, tensors, load_options, remarks)
    spell = partial(stored_name, prefix=prefix_of(checkpoint) or "")
    found = to_canonical(checkpoint, config.tied).tensors
    conform(found, config.shapes(), checkpoint.path, "this Whisper model", spell=spell)
    as_saved = path == checkpoint.path.with_name(CONFIG)
    if as_saved:
        remarks.notes += narrowing_notes(config.carried[LAYOUT].settings, checkpoint)
    return Model(
        FAMILY,
        LAYOUT,
        checkpoint,
        config,
        FrontEnd(config.features.sample_rate) if config.hears_speech else None,
        assumptions=tuple(remarks.assumptions),
        notes=tuple(remarks.notes),
        as_saved=as_saved,
        files=tuple(remarks.files),
        stated=tuple(remarks.stated),
    )


def config_in(folder: Path, load_options: LoadOptions) -> tuple[Config, Remarks]:
    """For a folder that has transformers' small files, and its weights in some other form."""
    own, given = folder / CONFIG, load_options.config
    remarks = Remarks()
    path = own if given is None or (load_options.gaps_only and own.is_file()) else given
    return _config(path, folder, None, load_options, remarks), remarks


def _settings(path: Path, decodes: bool, remarks: Remarks) -> dict[str, Any]:
    settings = read_settings(path)
    if library_of(settings) != LAYOUT:
        raise PortamentoError(
            f"{path} names no model class", "A transformers config has `model_type` and `architectures`."
        )
    if settings.get("quantization_config"):
        raise PortamentoError(f"{path} is of a quantised model", "Give the model from before it was quantised.")
    remarks.read(path, settings, partial(config_use, decodes=decodes))
    return settings


def _config(
    path: Path | None, folder: Path | None, tensors: Tensors | None, load_options: LoadOptions, remarks: Remarks
) -> Config:
    # What lies beside a config.json that was given is that model's too.
    home = folder or (path.parent if path and path.name == CONFIG else None)
    has_generation = home is not None and (home / GENERATION).is_file()
    settings = _settings(path, not has_generation, remarks) if path else None
    if load_options.gaps_only:  # --set may be meant for a reference of another kind
        own = {key: value for key, value in load_options.settings.items() if key.strip().lower() in SETTABLE}
        load_options = replace(load_options, settings=own)
    config = network_config(settings, tensors, path.name if path else "", load_options, remarks)
    mels = config.features.mels
    tokenizer = _tokenizer(home, load_options, remarks)
    decoding, file = read_decoding(home, settings or {}, remarks)
    readable = not remarks.obstacles
    ids = settle_ids(decoding, file, tokenizer, config.vocabulary, mels, remarks) if readable else None
    generation = generation_in(decoding, file, ids, remarks) if settings or has_generation else Generation()
    features, states_features = read_features(home, mels, config.encoder.positions, remarks)
    config = replace(
        config,
        features=features,
        ids=ids,
        tokenizer=_within(tokenizer, config.vocabulary, remarks) if tokenizer else None,
        generation=generation,
        carried={
            LAYOUT: TransformersParts(settings, folder, states_features, tuple(remarks.defects), remarks.default_ids)
        },
        obstacles=tuple(remarks.obstacles),
    )
    if tokenizer is None and can_infer_tokenizer(config):
        remarks.assumptions.append(tokenizer_assumption(config))
    return config


def _tokenizer(home: Path | None, load_options: LoadOptions, remarks: Remarks) -> Tokenizer | None:
    tokenizer = None
    if home and (load_options.vocab is None or load_options.gaps_only):
        try:
            tokenizer = find_tokenizer(home)
        except NotBytePairs as error:
            remarks.obstacle(error.problem, *error.advice)
            return None
        except PortamentoError as error:
            problem = error.problem.replace(str(home / "_")[:-1], "")
            remarks.defect("vocabulary", "a damaged tokenizer", problem, "Save the model's tokenizer again.")
            return None
    if tokenizer is None and load_options.vocab:
        tokenizer = read_tokenizer(load_options.vocab)
    # Only on request does transformers use the table of English spellings, and no port has it in another form.
    remarks.files += [path for path in tokenizer.files if path.name != "normalizer.json"] if tokenizer else []
    return tokenizer


def _within(tokenizer: Tokenizer, vocabulary: int, remarks: Remarks) -> Tokenizer:
    """Tokens may be added to a tokenizer, and not to the model."""
    if tokenizer.size <= vocabulary:
        return tokenizer
    remarks.notes.append(
        f"The tokenizer has {tokenizer.size:,} tokens, of which the model can write only the first {vocabulary:,}."
    )
    return replace(tokenizer, added={token: name for token, name in tokenizer.added.items() if token < vocabulary})
