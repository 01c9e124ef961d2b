"""From a Model to another library's tensors and files."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError
from portamento.families.wav2vec2 import torchaudio_files, transformers_files
from portamento.families.wav2vec2.config import MASK_EMBEDDING, Head
from portamento.families.wav2vec2.family import Wav2Vec2Family
from portamento.families.wav2vec2.layouts import naming_for
from portamento.formats.text import json_text
from portamento.model import Model
from portamento.recipes.ledger import Plan
from portamento.tensors import ops

OPTIONS: dict[str, Any] = {"head": str}

_HEADS: dict[Head, tuple[str, ...]] = {
    "ctc": ("ctc", "lm_head"),
    "frames": ("frames", "frame", "classifier", "frame_classifier", "frame_classification"),
}


def with_head(model: Model, wanted: str | None) -> Model:
    """Both heads are one linear layer over each frame; they differ only in name and class."""
    if wanted is None:
        return model
    head = next((head for head, words in _HEADS.items() if wanted.replace("-", "_") in words), None)
    if head is None:
        raise PortamentoError(f"--option head can't be {wanted}", "Choose ctc, or frames for a frame classifier.")
    if not model.config.head:
        raise PortamentoError(f"--option head={wanted} needs a head, and this model has none", "Leave it out.")
    return replace(model, config=replace(model.config, head=head))


def in_layout(model: Model, layout: str) -> Plan:
    plan = Wav2Vec2Family().canonical(model)
    if layout == "torchaudio" and MASK_EMBEDDING in plan.tensors:
        plan = plan.without([MASK_EMBEDDING], "used only in training, and torchaudio has no place for it")
    if layout == "flax" and MASK_EMBEDDING not in plan.tensors:
        zeros = ops.constant((model.config.width,), plan.tensors["encoder.layer_norm.bias"].dtype)
        plan.make(MASK_EMBEDDING, zeros, "zeros: transformers' Flax classes always expect it, and masking is off")
    return plan.then(naming_for(layout, model.config).recipe().inverse().apply(plan.tensors, f"the {layout} recipe"))


def beside_the_weights(model: Model, plan: Plan) -> tuple[dict[str, str], dict[str, Path]]:
    """The texts to write and the files to copy, for PyTorch and for Flax alike."""
    masks = any(name.endswith(MASK_EMBEDDING) and plan.origin(name) for name in plan.tensors)
    dtype = max(plan.tensors.values(), key=lambda tensor: tensor.size).dtype.name
    files = {
        "config.json": transformers_files.describe(model.config, model.vocabulary, masks) | {"dtype": dtype},
        "preprocessor_config.json": transformers_files.describe_audio(model.config, model.audio),
    }
    copies = transformers_files.language_model(model.config)
    if own := transformers_files.own_tokenizer(model.config):
        written, copied = own
        files |= written
        copies |= copied
    elif model.vocabulary:
        files |= transformers_files.describe_tokenizer(model.vocabulary, model.config)
    return {name: json_text(settings) for name, settings in files.items()}, copies


def settings_files(source: Model, port: Model) -> dict[str, dict[str, Any]]:
    """Where the source's files are silent, the port's own value stays: a guess is no reason to change it."""
    guessed = {one.key for one in source.assumptions if one.status != "confirmed"}

    def settled(wanted: Any, own: Any, *kept: str) -> Any:
        return replace(wanted, **{key: value for key, value in vars(own).items() if key in guessed or key in kept})

    config = settled(source.config, port.config, "head", "carried")
    front_end = settled(source.audio, port.audio)
    vocabulary = source.vocabulary if source.vocabulary and "vocabulary" not in guessed else port.vocabulary
    if port.layout == "torchaudio":
        described = replace(source, config=config, front_end=front_end, vocabulary=vocabulary)
        return {torchaudio_files.FILE: torchaudio_files.describe(described)}
    if port.layout not in ("transformers", "flax"):
        return {}
    files = {
        "config.json": transformers_files.describe(config, vocabulary, mask_embedding=True),
        "preprocessor_config.json": transformers_files.describe_audio(config, front_end),
    }
    return files | (transformers_files.describe_tokenizer(vocabulary, config) if vocabulary else {})
