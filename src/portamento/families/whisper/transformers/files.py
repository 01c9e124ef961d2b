"""The small files of a transformers folder, for a model of any layout."""

from pathlib import Path

from portamento.families.whisper.source import generation_of, require_ids
from portamento.families.whisper.standard import tokenizer_assumption, tokenizer_of
from portamento.families.whisper.tokenizer_files import COMPANIONS, SETTINGS, WHOLE
from portamento.families.whisper.tokenizer_texts import tokenizer_texts
from portamento.families.whisper.transformers.generation import GENERATION
from portamento.families.whisper.transformers.reading import CONFIG
from portamento.families.whisper.transformers.settings import (
    generation_settings,
    network_settings,
    preprocessor_settings,
)
from portamento.formats.text import json_text
from portamento.model import Model
from portamento.targets.target import Job

PREPROCESSOR = "preprocessor_config.json"

Files = tuple[dict[str, str], dict[str, Path], list[str]]
"""The texts to write and the source's files to copy, each by its name in the folder; and notes."""


def folder_files(job: Job) -> Files:
    """config.json, generation_config.json, preprocessor_config.json and the tokenizer's files, each complete."""
    assert job.model is not None
    config = job.model.config
    generation, notes = generation_file(job)
    texts, copies, tokenizer_notes = tokenizer_files(job.model)
    texts |= generation | {
        CONFIG: json_text(network_settings(config)),
        PREPROCESSOR: json_text(preprocessor_settings(config)),
    }
    return texts, copies, notes + tokenizer_notes


def tokenizer_files(model: Model) -> Files:
    """The source's own where they are whole. There is always a tokenizer.json and a tokenizer_config.json."""
    tokenizer, own = tokenizer_of(model), model.config.tokenizer
    copies = {path.name: path for path in tokenizer.files if path.name in COMPANIONS}
    whole = WHOLE in copies and tokenizer.in_one_file
    if whole and SETTINGS in copies:
        return {}, copies, []
    texts = tokenizer_texts(tokenizer)
    if whole:
        texts = {SETTINGS: texts[SETTINGS]}
    notes = []
    if own is None and not model.assumes("tokenizer"):
        assumed = tokenizer_assumption(model.config)
        notes.append(f"The tokenizer is {assumed.value}: {assumed.reason}. To give another: {assumed.override}.")
    return texts, {name: path for name, path in copies.items() if name not in texts}, notes


def generation_file(job: Job) -> tuple[dict[str, str], list[str]]:
    assert job.model is not None
    generation, notes = generation_of(job)
    settings = generation_settings(job.model.config, require_ids(job), generation)
    return {GENERATION: json_text(settings)}, notes
