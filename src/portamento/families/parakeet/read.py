"""From a checkpoint and what lies around it to a model whose every name and shape fits its config."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from portamento.errors import PortamentoError, some
from portamento.families.companions import check_for_adapter, narrowing_notes
from portamento.families.parakeet import nemo_config, transformers_config
from portamento.families.parakeet.config import FAMILY, FILTERS, WINDOW, Config, Head
from portamento.families.parakeet.layouts import MLX, NEMO, TRANSFORMERS, UNDROPPED_JOINT, to_canonical
from portamento.families.parakeet.nemo_config import Depth
from portamento.families.parakeet.sections import Section
from portamento.families.parakeet.tokenizer import MODEL_FILE, Tokenizer
from portamento.formats.nemo import marks
from portamento.formats.sentencepiece import Piece, SentencePieces
from portamento.formats.text import read_bytes, read_settings
from portamento.model import LoadOptions, Model
from portamento.model.facts import typed_choices
from portamento.recipes.conform import conform
from portamento.tensors import Checkpoint, Shape

SETTINGS: dict[str, Any] = {"head": Head, "max_symbols": Depth}
TOKENIZER_KEYS = {"model_path": MODEL_FILE, "vocab_path": "vocab.txt", "spe_tokenizer_vocab": "tokenizer.vocab"}

_FLOAT32_ROUNDING = 1e-5  # of a table's largest value
_BFLOAT16_ROUNDING = 2**-8  # of each value


def config_path(checkpoint: Checkpoint, layout: str, load_options: LoadOptions) -> Path | None:
    """None for the one inside an archive."""
    own = checkpoint.path.with_name(marks.CONFIG if layout == NEMO else transformers_config.CONFIG)
    enclosed = checkpoint.format == NEMO and "encoder" in checkpoint.settings
    has_its_own = enclosed or (checkpoint.format != NEMO and own.is_file())
    if load_options.config and not (load_options.gaps_only and has_its_own):
        return load_options.config
    if not has_its_own:
        raise PortamentoError(
            f"{checkpoint.path.name} has the tensors of a NeMo Conformer, and no {own.name} with them",
            "Give the whole .nemo file or folder, or its config with --config FILE.",
        )
    return None if enclosed else own


def nemo_tree(model: Model) -> Mapping[str, Any]:
    """The config that it was read from, if that was NeMo's."""
    if model.layout == TRANSFORMERS:
        return {}
    return read_settings(model.files[0]) if model.files and _is_config(model.files[0]) else model.checkpoint.settings


def _is_config(path: Path) -> bool:
    return path.suffix.lower() in (".json", ".yaml", ".yml")


def tokenizer_file(section: Section, key: str, among: Mapping[str, Any]) -> str | None:
    """Older archives have it under the last part of the path that it was trained with."""
    stated = section.read(key, str | None, None) or TOKENIZER_KEYS[key]
    name = PurePosixPath(stated.removeprefix("nemo:").replace("\\", "/")).name
    return name if name in among else None


def _listed_pieces(top: Section) -> Tokenizer:
    """parakeet-mlx has no tokenizer, and spells by this list."""
    texts = top.section("joint" if top.has("joint") else "decoder").read("vocabulary", list[str])
    return Tokenizer(SentencePieces(tuple(map(Piece, texts)), "unigram"), len(texts))


def _nemo_tokenizer(
    top: Section, checkpoint: Checkpoint, layout: str, load_options: LoadOptions
) -> tuple[Tokenizer, list[str]]:
    """And the names of its files, inside the archive or beside the weights."""
    section = top.section("tokenizer", optional=True)
    section.only("type", ["bpe"], "other tokenizers than one sentencepiece model")
    section.only("custom_tokenizer", [None], "a tokenizer of its own class")
    section.mark("inert", "dir")
    around: Mapping[str, Callable[[], bytes]] = checkpoint.enclosed
    if checkpoint.format != NEMO:
        around = {path.name: partial(read_bytes, path) for path in checkpoint.path.parent.glob("*")}
    own, *listings = (tokenizer_file(section, key, around) for key in TOKENIZER_KEYS)
    if load_options.vocab and not (own and load_options.gaps_only):
        return Tokenizer.parse(read_bytes(load_options.vocab), str(load_options.vocab)), []
    if layout == MLX:
        return _listed_pieces(top), []
    if own is None:
        raise PortamentoError(
            f"the model's tokenizer is missing: {checkpoint.path} comes with {some(sorted(around)) or 'no other file'}",
            f"Give its sentencepiece model with --vocab {MODEL_FILE}.",
        )
    return Tokenizer.parse(around[own](), f"{own} of {checkpoint.path}"), [own, *filter(None, listings)]


def _from_nemos_config(checkpoint: Checkpoint, layout: str, load_options: LoadOptions) -> Model:
    path = config_path(checkpoint, layout, load_options)
    tree = read_settings(path) if path else checkpoint.settings
    top = Section(str(path or f"the config of {checkpoint.path}"), _as_mlx_reads(tree) if layout == MLX else tree)
    nemo_config.check_class(top)
    tokenizer, names = _nemo_tokenizer(top, checkpoint, layout, load_options)
    found = nemo_config.read_config(top, tokenizer)
    if layout == NEMO and found.config.transducer and found.joint_has_dropout == (UNDROPPED_JOINT in checkpoint):
        raise top.section("joint").section("jointnet").wrong("dropout", "The joint's tensors are numbered otherwise")
    in_archive = checkpoint.format == NEMO
    return Model(
        FAMILY,
        layout,
        checkpoint,
        found.config,
        None,
        assumptions=tuple(found.assumptions),
        notes=tuple(found.notes),
        files=(*filter(None, [path]), *(checkpoint.path.with_name(name) for name in names if not in_archive)),
        enclosed_files=tuple(names) if in_archive else (),
        stated=tuple(top.stated((path or checkpoint.path).name)),
    )


def _as_mlx_reads(tree: dict[str, Any]) -> dict[str, Any]:
    """It doesn't scale its input unless it is told to, where NeMo does."""
    encoder = tree.get("encoder")
    return tree | {"encoder": {"xscaling": False} | encoder} if isinstance(encoder, dict) else tree


def _from_transformers(checkpoint: Checkpoint, load_options: LoadOptions) -> Model:
    path, folder = config_path(checkpoint, TRANSFORMERS, load_options), checkpoint.path.parent
    assert path is not None
    if load_options.vocab and not load_options.gaps_only:
        raise PortamentoError("--vocab is not for a transformers Parakeet", "Put its tokenizer.json in its folder.")
    found = transformers_config.read_config(folder, path)
    return Model(
        FAMILY,
        TRANSFORMERS,
        checkpoint,
        found.config,
        None,
        assumptions=tuple(found.assumptions),
        notes=(*narrowing_notes(read_settings(path), checkpoint), *check_for_adapter(checkpoint)),
        as_saved=path == folder / transformers_config.CONFIG,
        files=tuple(dict.fromkeys(found.files)),
        stated=tuple(found.stated),
    )


def _conform(model: Model) -> None:
    config: Config = model.config
    features = config.features
    plan = to_canonical(dict(model.checkpoint), model.layout, config)
    optional: dict[str, Shape] = dict.fromkeys(config.counters(), ())
    if model.layout == NEMO:
        optional |= {WINDOW: (features.window_samples,), FILTERS: (1, features.mels, features.fft_samples // 2 + 1)}
    conform(
        plan.tensors,
        config.shapes() | optional,
        model.checkpoint.path,
        "the model of its config",
        optional,
        spell=lambda name: next(iter(plan.origin(name)), name),
        blame=lambda name: "The config disagrees with the weights. Is it another model's?",
    )


def _table_notes(model: Model) -> list[str]:
    """NeMo computes its features with the stored tables, and every other runtime with those of the formula."""
    features = model.config.features
    notes = []
    for name, wanted in ((WINDOW, features.window()), (FILTERS, features.filters())):
        if name not in model.checkpoint:
            continue
        beyond_float32 = (
            np.abs(model.checkpoint[name].read().astype(np.float64) - wanted) - _FLOAT32_ROUNDING * wanted.max()
        )
        if not (beyond_float32 <= _BFLOAT16_ROUNDING * wanted).all():
            raise PortamentoError(
                f"{name} is not the table that the config's preprocessor describes",
                "The config disagrees with the weights. Check its window, sample_rate, lowfreq and highfreq.",
            )
        if (beyond_float32 > 0).any():
            notes.append(
                f"{name} was rounded to half precision, which changes NeMo's own features and can change its text. "
                "Portamento and the other runtimes use the exact table."
            )
    return notes


def _with_settings(model: Model, load_options: LoadOptions) -> Model:
    given = typed_choices(load_options.settings, SETTINGS, "--set", f"a {FAMILY} model")
    config: Config = model.config
    if config.transducer and "max_symbols" in given and (model.assumes("max_symbols") or not load_options.gaps_only):
        config = replace(config, transducer=replace(config.transducer, most_symbols=given["max_symbols"]))
        assumptions = tuple(one for one in model.assumptions if one.key != "max_symbols")
        model = replace(model, config=config, assumptions=assumptions, as_saved=False)
    if "head" in given and (len(config.heads) > 1 or not load_options.gaps_only):
        model = replace(model, config=config.with_only(given["head"], "--set"))
    return model


def read(checkpoint: Checkpoint, layout: str, load_options: LoadOptions) -> Model:
    if layout == TRANSFORMERS:
        model = _from_transformers(checkpoint, load_options)
    else:
        model = _from_nemos_config(checkpoint, layout, load_options)
    _conform(model)
    config: Config = model.config
    notes = (*model.notes, *_table_notes(model))
    model = replace(
        model, front_end=config.features.front_end(), vocabulary=config._tokenizer.vocabulary(), notes=notes
    )
    return _with_settings(model, load_options)
