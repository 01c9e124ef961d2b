"""A Core ML program as a model of the family: its tensors under the canonical names, and its metadata."""

import json
from collections import Counter
from dataclasses import asdict, replace

import numpy as np
from pydantic import BaseModel, Json, ValidationError

from portamento.errors import DamagedFile, first_line, some
from portamento.families.wav2vec2 import transformers_files
from portamento.families.wav2vec2.config import POSITIONS, Architecture, Head, bucket_table
from portamento.families.wav2vec2.coreml_survey import EMBEDDING, Survey, survey
from portamento.families.wav2vec2.stored import StoredSettings
from portamento.formats.coreml.program import CoreMLCheckpoint
from portamento.model import LoadOptions, Model, Stated, Vocabulary
from portamento.model.vocabulary import TextStyle
from portamento.recipes.ledger import Plan
from portamento.tensors import Array, Checkpoint, Computed, Rounded, Tensor, ops
from portamento.tensors.dtypes import FLOAT16

MARK = "portamento"
_BUCKETS, _REACH = 320, 800  # every released WavLM's


class _Metadata(BaseModel):
    """Core ML keeps only text, so each value is what a Swift program can parse in one call."""

    architecture: Architecture | None = None
    head: Head | None = None
    sample_rate: int | None = None
    do_normalize: bool | None = None
    """Whether the caller has to."""
    vocabulary: Json[tuple[str, ...]] | None = None
    blank: int = 0
    word_delimiter: str | None = None
    lower_case: bool = False
    text_style: Json[TextStyle] | None = None


def describe(model: Model, normalises: bool) -> dict[str, str]:
    config, words = model.config, model.vocabulary
    values = {"architecture": config.architecture, "head": config.head, "sample_rate": model.audio.sample_rate}
    values |= {"do_normalize": model.audio.normalize and not normalises, "hop_samples": config.hop_samples}
    if words:
        values |= {"vocabulary": words.tokens, "blank": words.blank, "word_delimiter": words.delimiter}
        values |= {"lower_case": words.lower_case}
        values |= {"text_style": asdict(words.style)} if words.style != TextStyle() else {}
    stated = {key: value for key, value in values.items() if value is not None}
    return {MARK: "1"} | {k: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for k, v in stated.items()}


def surveyed(checkpoint: Checkpoint) -> Survey:
    found = survey(checkpoint)
    assert found is not None
    return found


def read(checkpoint: Checkpoint, load_options: LoadOptions, labels: int) -> StoredSettings:
    found, stored = surveyed(checkpoint), StoredSettings()
    try:
        said = _Metadata.model_validate(checkpoint.settings if MARK in checkpoint.settings else {})
    except ValidationError as error:
        raise DamagedFile(checkpoint.path, f"has damaged metadata ({first_line(error)})") from error
    if load_options.config:
        stored = transformers_files.read(checkpoint, replace(load_options, gaps_only=False), labels)
    names = " ".join(constant for constant, _ in found.holders.values())
    if "hubert" in names or "feature_projection.layer_norm.bias" not in (*found.holders, *found.neutral):
        stored.values.setdefault("architecture", "hubert")
    if "classifier" in names:
        stored.values.setdefault("head", "frames")
    recorded = {"architecture": said.architecture, "head": said.head, "sample_rate": said.sample_rate}
    recorded["normalize"] = found.normalises is not None or said.do_normalize
    stored.values |= {key: value for key, value in recorded.items() if value is not None} | found.values
    stored.spelled = {key: key for key in stored.values} | stored.spelled
    if said.vocabulary:
        style = said.text_style or TextStyle()
        stored.vocabulary = Vocabulary(said.vocabulary, said.blank, said.word_delimiter, said.lower_case, style=style)
    if MARK in checkpoint.settings:
        own = [key for key in (MARK, "hop_samples", *_Metadata.model_fields) if key in checkpoint.settings]
        stored.stated += [Stated(checkpoint.path.name, key, checkpoint.settings[key], "read") for key in own]
    return stored


def buckets_by_pair(frames: int, buckets: int, reach: int) -> Array:
    """(frames, frames), by query and key."""
    steps = np.arange(frames)
    return np.asarray(bucket_table(frames, buckets, reach)[steps - steps[:, None] + frames - 1])


def _unfolded(bias: Tensor) -> Tensor:
    frames = bias.shape[-1]

    def table() -> Array:
        values = np.zeros((_BUCKETS, bias.size // frames**2), bias.dtype)
        values[buckets_by_pair(frames, _BUCKETS, _REACH)] = bias.read().reshape(-1, frames, frames).transpose(1, 2, 0)
        return values

    return Computed((_BUCKETS, bias.size // frames**2), bias.dtype, table)


def to_canonical(checkpoint: Checkpoint) -> Plan:
    found, plan = surveyed(checkpoint), Plan()
    for name, (constant, shape) in found.holders.items():
        tensor, how = checkpoint[constant], ""
        if name in found.packed:
            tensor, how = ops.split(tensor, 0, 3)[found.packed[name]], "split in three"
        if tensor.shape != shape:
            tensor, how = ops.reshape(tensor, shape), "reshaped"
        if name == f"{POSITIONS}.weight":
            parts = dict(zip((f"{name}_g", f"{name}_v"), ops.unfold_weight_norm(tensor, 2), strict=True))
            plan.put((constant,), parts, "weight norm unfolded")
        else:
            plan.put((constant,), {name: tensor}, how)
    for name, (shape, value) in found.neutral.items():
        dtype = plan.tensors[f"{POSITIONS}.weight_v"].dtype
        plan.make(name, ops.constant(shape, dtype, value), f"all {value:g}, and so left out of the program")
    if found.folded:
        plan.put((found.folded,), {EMBEDDING: _unfolded(checkpoint[found.folded])}, "read back from the folded bias")
    used = {constant for constant, _ in found.holders.values()} | {found.folded}
    for name in (name for name in checkpoint if name not in used):
        plan.drop(name, "a constant of the program's arithmetic, and no weight of the model")
    return plan


def losses(checkpoint: Checkpoint) -> list[str]:
    """What the program no longer has of the model that it was made from."""
    assert isinstance(checkpoint, CoreMLCheckpoint)
    found, notes = surveyed(checkpoint), []
    held = [checkpoint.constants[constant] for constant in {constant for constant, _ in found.holders.values()}]
    schemes = Counter(t.scheme if isinstance(t, Rounded) else "float16" if t.dtype == FLOAT16 else "" for t in held)
    if lossy := [f"{count} as {scheme}" for scheme, count in schemes.most_common() if scheme]:
        how_far = ", each up to 1/254 of its channel's peak off" if "int8" in schemes else ""
        notes.append(
            f"Of its {len(held)} weights the program stores {some(lossy)}. What that quantisation lost can't be "
            f"recovered: these are the rounded values{how_far}."
        )
    if found.folded:
        notes.append(
            f"WavLM's position bias is stored for {checkpoint[found.folded].shape[-1]} frames alone, so the buckets "
            "of greater distances are lost, and read as zeros."
        )
    if any(checkpoint.constants[name].dtype == FLOAT16 for name in found.intended):
        notes.append("The program finds WavLM's buckets in float16, which picks a wrong one at some distances.")
    return notes
